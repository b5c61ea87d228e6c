"""The table of detectors, and sizing one to a dataset."""

import numpy as np

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import DECODING
from detection_assets.datasets.profile import framing_for, object_sides
from detection_assets.geometry.boxes import round_up
from detection_assets.models.base import Detector
from detection_assets.models.grid.detector import Grid
from detection_assets.models.huggingface.detector import HuggingFace
from detection_assets.models.mask_rcnn.detector import MaskRcnn
from detection_assets.models.yolo_v1.detector import YoloV1
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import NetworkSettings

KINDS: dict[str, type[Detector]] = {"grid": Grid, "yolo_v1": YoloV1, "mask_rcnn": MaskRcnn, "huggingface": HuggingFace}


def design_card(settings: NetworkSettings, train: Dataset) -> ModelCard:
    """The model that `settings` ask for, with the classes, outputs and sizes that the training split calls for."""
    objects = train.objects_with_images()
    objects = objects[~objects.is_crowd]
    image_size = framing_for(settings, train).image_size
    instances = KINDS[settings.kind].predicts_instances
    described = objects[(objects.attributes.map(len) > 0) & (instances and settings.attributes)]
    classes, attributes = set(objects.class_name), set(described.attributes.explode())
    flat, usual, tall = np.quantile((objects.y2 - objects.y1) / (objects.x2 - objects.x1), [0.1, 0.5, 0.9])
    return ModelCard(
        settings=settings,
        image_size=image_size,
        classes=[name for name in train.classes if name in classes],
        masks=instances and settings.masks and train.has_masks,
        attributes=[name for name in train.attribute_ids if name in attributes],
        classes_with_attributes=sorted(set(described.class_name)),
        max_detections=max(100, round_up(2 * objects.image_id.value_counts().max(), 100)),
        object_sides=np.quantile(object_sides(objects, settings.tile) * image_size, [0.05, 0.98]).round(1).tolist(),
        object_aspects=[round(float(aspect), 2) for aspect in (min(flat, usual / 1.5), usual, max(tall, usual * 1.5))],
        decoding=DECODING,
        **KINDS[settings.kind].design(settings.sized(gpu=False)),
    )
