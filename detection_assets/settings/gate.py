"""The quality gate's settings."""

from typing import Literal

from pydantic import Field

from detection_assets.settings.base import Location, Settings


class Floor(Settings):
    """The least that a row of the `metrics` view may be."""

    min: float = Field(ge=0, le=1)
    metric: str = "coco_box_ap"
    iou: float | None = None
    class_name: str | None = None
    split: Literal["val", "test"] = "val"


class Gate(Settings):
    floors: list[Floor] = []
    baseline: Location | None = None
    max_drop: float = Field(0.02, ge=0, le=1)
    models: list[str] | None = None  # all of the dataset's, if unset
