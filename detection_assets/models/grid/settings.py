"""The grid detector's settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from detection_assets.models.backbone_settings import BackboneSettings, Checkpoint, SegmenterSize, checkpoint_files

if TYPE_CHECKING:
    from detection_assets.models.base import Detector


class GridSettings(BackboneSettings):
    predicts_instances = True

    kind: Literal["grid"] = "grid"
    channels: int | None = Field(None, ge=16, le=512, multiple_of=8, description="The width of the neck and head.")
    encoder: str | None = Field(None, description="A timm vision transformer, frozen, beside the backbone.")
    segmenter: Checkpoint | None = Field(None, description="A SAM 2 model that makes the masks, in place of a head.")
    segmenter_size: SegmenterSize = 512

    @staticmethod
    def detector() -> "type[Detector]":
        from detection_assets.models.grid.detector import Grid

        return Grid

    def local_files(self) -> dict[str, list[Path]]:
        return super().local_files() | checkpoint_files(segmenter=self.segmenter)
