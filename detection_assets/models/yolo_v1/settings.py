"""YOLOv1's settings."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from detection_assets.models.backbone_settings import BackboneSettings
from detection_assets.settings.models import Augmentations

if TYPE_CHECKING:
    from detection_assets.models.base import Detector


class YoloV1Settings(BackboneSettings):
    target_fields = ("grid_size", "boxes_per_cell")  # its input is square on any backbone

    kind: Literal["yolo_v1"] = "yolo_v1"
    backbone: str = Field("auto", description="A timm model's name, or `darknet`: the paper's network.")
    image_size: int | None = Field(448, ge=32, le=4096, multiple_of=32, description="The input's side in pixels.")
    learning_rate: float = Field(2e-3, gt=0, description="The peak rate of the layers that start untrained.")
    augment: Augmentations = ["zoom", "flip", "colour"]
    grid_size: int = Field(7, ge=1, le=64, description="S: cells along each side.")
    boxes_per_cell: int = Field(2, ge=1, le=16, description="B: boxes that each cell predicts.")

    @staticmethod
    def detector() -> "type[Detector]":
        from detection_assets.models.yolo_v1.detector import YoloV1

        return YoloV1

    @model_validator(mode="before")
    @classmethod
    def _darknet_starts_untrained(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("backbone") == "darknet":
            if values.get("pretrained") or values.get("weights"):
                raise ValueError("`darknet` has no published weights here: set `pretrained: false`")
            return values | {"pretrained": False}
        return values
