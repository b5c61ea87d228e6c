"""Mask R-CNN's settings."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from detection_assets.models.backbone_settings import BackboneSettings

if TYPE_CHECKING:
    from detection_assets.models.base import Detector


class MaskRcnnSettings(BackboneSettings):
    predicts_instances = True

    kind: Literal["mask_rcnn"] = "mask_rcnn"
    backbone: str = Field("auto", description="A timm model's name, or `coco`: torchvision's trained model.")
    learning_rate: float = Field(5e-3, gt=0, description="The peak rate of the layers that start untrained.")
    channels: int | None = Field(None, ge=16, le=512, multiple_of=8, description="The pyramid's width.")
    anchors: Literal["auto", "data", "coco"] = Field(
        "auto", description="`auto`: those that COCO weights were trained with, and else fitted to the data."
    )

    @staticmethod
    def detector() -> "type[Detector]":
        from detection_assets.models.mask_rcnn.detector import MaskRcnn

        return MaskRcnn

    def sized(self, *, gpu: bool) -> Self:
        settings = super().sized(gpu=gpu)
        inherits_anchors = self.anchors == "auto" and self.backbone == "coco" and self.pretrained
        return settings.model_copy(update={"anchors": "coco"}) if inherits_anchors else settings
