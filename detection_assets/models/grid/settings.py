"""The grid detector's settings."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from detection_assets.models.backbone_settings import BackboneSettings

if TYPE_CHECKING:
    from detection_assets.models.base import Detector


class GridSettings(BackboneSettings):
    predicts_instances = True

    kind: Literal["grid"] = "grid"
    channels: int | None = Field(None, ge=16, le=512, multiple_of=8, description="The width of the neck and head.")

    @staticmethod
    def detector() -> "type[Detector]":
        from detection_assets.models.grid.detector import Grid

        return Grid
