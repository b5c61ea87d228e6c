"""Sizing a model to its training data."""

from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import decoding
from detection_assets.datasets.profile import framing_for, object_sides
from detection_assets.geometry.boxes import round_up
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import ModelSettings


class ObjectShapes(BaseModel):
    """The training objects' shapes, for a kind that has anchors."""

    sides: list[float] = [16, 256]  # of the small and the large ones, in input pixels
    aspects: list[float] = [0.5, 1, 2]  # of the flat, the usual and the tall ones: height / width

    @classmethod
    def of(cls, objects: pd.DataFrame, image_size: int, tile: int | None) -> Self:
        sides = np.quantile(object_sides(objects, tile) * image_size, [0.05, 0.98])
        flat, usual, tall = np.quantile((objects.y2 - objects.y1) / (objects.x2 - objects.x1), [0.1, 0.5, 0.9])
        aspects = [min(flat, usual / 1.5), usual, max(tall, usual * 1.5)]
        return cls(sides=sides.round(1).tolist(), aspects=[round(float(aspect), 2) for aspect in aspects])


def design_card(settings: ModelSettings, train: Dataset) -> tuple[ModelCard, ObjectShapes]:
    """The model that sized `settings` ask for, with the classes, outputs and sizes that `train` calls for."""
    objects = train.objects_with_images()
    objects = objects[~objects.is_crowd]
    image_size = framing_for(settings, train).image_size
    learns_attributes = settings.predicts_instances and settings.attributes
    with_attributes = objects[objects.attributes.map(len) > 0] if learns_attributes else objects[:0]
    classes = set(objects.class_name)
    attributes = set(with_attributes.attributes.explode())
    card = ModelCard(
        kind=settings.kind,
        image_size=image_size,
        tile=settings.tile,
        tile_overlap=settings.tile_overlap,
        classes=[name for name in train.classes if name in classes],
        masks=settings.predicts_instances and settings.masks and train.has_masks,
        attributes=[name for name in train.attribute_ids if name in attributes],
        classes_with_attributes=sorted(set(with_attributes.class_name)),
        max_detections=max(100, round_up(2 * objects.image_id.value_counts().max(), 100)),
    )
    shapes = ObjectShapes.of(objects, image_size, settings.tile)
    return with_network(card, settings, shapes), shapes


def with_network(card: ModelCard, settings: ModelSettings, shapes: ObjectShapes) -> ModelCard:
    """The card, with the network that sized `settings` describe."""
    design = settings.detector().design(settings.model_copy(update={"masks": card.masks}), shapes)
    changes = {name: value for name, value in vars(design).items() if value is not None}
    return card.model_copy(update=changes | {"decoding": decoding(design.resize)})
