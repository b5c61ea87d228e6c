"""The grid detector's settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from detection_assets.models.backbone_settings import (
    PRESETS,
    BackboneSettings,
    Checkpoint,
    Preset,
    SegmenterSize,
    checkpoint_files,
)

if TYPE_CHECKING:
    from detection_assets.models.base import Detector

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
ENCODER_PRESETS = {
    "medium": PRESETS["small"]._replace(encoder=DINOV2_SMALL),
    "large": PRESETS["small"]._replace(channels=96, encoder="vit_base_patch14_dinov2.lvd142m"),
}


class GridSettings(BackboneSettings):
    predicts_instances = True

    kind: Literal["grid"] = "grid"
    channels: int | None = Field(None, ge=16, le=512, multiple_of=8, description="The width of the neck and head.")
    encoder: str | None = Field(None, description="A frozen timm vision transformer. Unset: that of `size`.")
    freeze_backbone: bool = Field(False, description="Train only what follows it, in two thirds of the time.")
    segmenter: Checkpoint | None = Field(None, description="A SAM 2 model that makes the masks, in place of a head.")
    segmenter_size: SegmenterSize = 512

    @staticmethod
    def detector() -> "type[Detector]":
        from detection_assets.models.grid.detector import Grid

        return Grid

    def local_files(self) -> dict[str, list[Path]]:
        return super().local_files() | checkpoint_files(segmenter=self.segmenter)

    def _preset(self, size: str) -> Preset:
        """Whoever says what the backbone starts from gets no encoder unasked: they may have no network."""
        own_start = self.backbone != "auto" or self.weights or not self.pretrained
        return (PRESETS if own_start else PRESETS | ENCODER_PRESETS)[size]

    @model_validator(mode="after")
    def _freezes_what_has_learnt(self) -> Self:
        if self.freeze_backbone and not self.pretrained:
            raise ValueError("`freeze_backbone` contradicts `pretrained: false`")
        return self
