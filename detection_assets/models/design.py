"""Sizing a model to its training data."""

from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from detection_assets.datasets.images import decoding
from detection_assets.datasets.object_sizes import framing_for, longer_sides, measure_objects
from detection_assets.datasets.streaming import AnyDataset
from detection_assets.geometry.boxes import round_up
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import ModelSettings


class ObjectShapes(BaseModel):
    """The training objects' shapes, for a kind that has anchors."""

    sides: list[float] = [16, 256]  # of the small and the large ones, in input pixels
    aspects: list[float] = [0.5, 1, 2]  # of the flat, the usual and the tall ones: height / width

    @classmethod
    def of(cls, sides: pd.Series, aspects: pd.Series) -> Self:
        small_and_large = np.quantile(sides, [0.05, 0.98])
        flat, usual, tall = np.quantile(aspects, [0.1, 0.5, 0.9])
        spread = [min(flat, usual / 1.5), usual, max(tall, usual * 1.5)]
        return cls(sides=small_and_large.round(1).tolist(), aspects=[round(float(aspect), 2) for aspect in spread])


def design_card(settings: ModelSettings, train: AnyDataset) -> tuple[ModelCard, ObjectShapes]:
    """The model that sized `settings` ask for, with the classes, outputs and sizes that `train` calls for."""
    measured = measure_objects(train)
    objects = measured[~measured.is_crowd]
    image_size = framing_for(settings, measured, train.images).image_size
    classes = set(objects.class_name.unique())
    learns_attributes = settings.predicts_instances and settings.attributes
    attributes, classes_with_attributes = _used_attributes(train) if learns_attributes else ([], [])
    card = ModelCard(
        kind=settings.kind,
        image_size=image_size,
        tile=settings.tile,
        tile_overlap=settings.tile_overlap,
        classes=[name for name in train.classes if name in classes],
        masks=settings.predicts_instances and settings.masks and bool(measured.has_mask.any()),
        attributes=attributes,
        classes_with_attributes=classes_with_attributes,
        max_detections=max(100, round_up(2 * objects.image.value_counts().max(), 100)),
    )
    zoom = longer_sides(train.images)[objects.image] / settings.tile if settings.tile else 1
    shapes = ObjectShapes.of(objects.side * zoom * image_size, objects.aspect)
    return with_network(card, settings, shapes), shapes


def _used_attributes(train: AnyDataset) -> tuple[list[str], list[str]]:
    """And the classes that have any."""
    attributes: set[str] = set()
    classes: set[str] = set()
    for part in train.parts() if train.attribute_ids else ():
        pairs = (
            part.instances.loc[~part.instances.is_crowd, ["class_name", "attributes"]].explode("attributes").dropna()
        )
        attributes.update(pairs.attributes.unique())
        classes.update(pairs.class_name.unique())
    return [name for name in train.attribute_ids if name in attributes], sorted(classes)


def with_network(card: ModelCard, settings: ModelSettings, shapes: ObjectShapes) -> ModelCard:
    """The card, with the network that sized `settings` describe."""
    design = settings.detector().design(settings.model_copy(update={"masks": card.masks}), shapes)
    changes = {name: value for name, value in vars(design).items() if value is not None}
    return card.model_copy(update=changes | {"decoding": decoding(design.resize)})
