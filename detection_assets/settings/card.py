"""All that is needed, beside its weights, to rebuild and use a model."""

from pathlib import Path
from typing import Any, Self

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
    class_ids: dict[str, int] = {}  # likewise: the ids that the labels use
    attribute_ids: dict[str, int] = {}
    max_detections: int = 300
    object_sides: list[float] = [16, 256]  # the training objects' range, in input pixels
    object_aspects: list[float] = [0.5, 1, 2]  # height / width
    decoding: dict[str, Any] = {}

    def input_shape(self, height: int, width: int) -> tuple[int, int]:
        """The shape to which a resized image is padded, on the right and below, with `PAD_VALUE`."""
        if self.square_input:
            return self.image_size, self.image_size
        return round_up(height, STRIDE), round_up(width, STRIDE)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / "card.json").read_bytes())

    def write(self, folder: Path) -> None:
        (folder / "card.json").write_text(self.model_dump_json(indent=1), encoding="utf-8")
