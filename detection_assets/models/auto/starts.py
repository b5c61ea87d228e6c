"""The published models that `auto` tries."""

from detection_assets.geometry.boxes import round_up
from detection_assets.models.auto.survey import TrainStatistics
from detection_assets.models.grid.settings import DINOV2_SMALL
from detection_assets.models.huggingface.settings import HuggingFaceSettings
from detection_assets.settings.models import SAM_TINY

DETECTOR = "facebook/detr-resnet-50"
ENCODER = DINOV2_SMALL
SEGMENTER = SAM_TINY
MAX_OBJECTS = 50  # in a crowded image; DETR and SAM give at most 100 detections, and some of those are false

_DETECTOR_OBJECT_SIDE = 48  # its features have a stride of 32


def detector_size(statistics: TrainStatistics) -> int:
    return round_up(min(max(_DETECTOR_OBJECT_SIDE / statistics.small_object, 640), 960), 32)


def probed_detector(statistics: TrainStatistics) -> HuggingFaceSettings:
    size = detector_size(statistics)
    return HuggingFaceSettings(checkpoint=DETECTOR, image_size=size, masks=False, attributes=False).sized(gpu=False)
