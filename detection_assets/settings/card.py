"""All that is needed, beside its weights, to rebuild and use a model."""

from typing import Any

from pydantic import BaseModel

from detection_assets.geometry.boxes import round_up
from detection_assets.settings.models import AnyModelSettings

PAD_VALUE = 114
STRIDE = 32


class ModelCard(BaseModel):
    settings: AnyModelSettings
    image_size: int
    square_input: bool = False
    classes: list[str]
    masks: bool = False
    attributes: list[str] = []
    classes_with_attributes: list[str] = []
    attribute_thresholds: list[float] = []
    score_thresholds: dict[str, float] = {}  # filled in when the model is exported
    max_detections: int = 300
    object_sides: list[float] = [16, 256]  # the training objects' range, in input pixels
    object_aspects: list[float] = [0.5, 1, 2]  # height / width
    decoding: dict[str, Any] = {}

    def input_shape(self, height: int, width: int) -> tuple[int, int]:
        """The shape to which a resized image is padded, on the right and below, with `PAD_VALUE`."""
        if self.square_input:
            return self.image_size, self.image_size
        return round_up(height, STRIDE), round_up(width, STRIDE)
