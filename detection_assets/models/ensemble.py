"""The kind that trains nothing: it fuses other models' detections."""

from typing import Literal

from pydantic import Field

from detection_assets.settings.base import Settings
from detection_assets.settings.models import Device

ENSEMBLE = "ensemble"


class EnsembleSettings(Settings):
    kind: Literal["ensemble"] = "ensemble"
    members: list[str] = Field(min_length=2)
    device: Device = "auto"
