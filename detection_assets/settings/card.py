"""All that is needed, beside its weights, to rebuild and use a model."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, field_validator

from detection_assets.geometry.boxes import round_up
from detection_assets.geometry.framing import Framing
from detection_assets.settings.models import EnsembleSettings, NetworkSettings

PAD_VALUE = 114
STRIDE = 32


class Card(BaseModel):
    """What a model predicts."""

    classes: list[str]
    masks: bool = False
    attributes: list[str] = []
    classes_with_attributes: list[str] = []
    score_thresholds: dict[str, float] = {}  # filled in when the model is exported
    class_ids: dict[str, int] = {}  # likewise: the ids that the labels use
    attribute_ids: dict[str, int] = {}
    max_detections: int = 300

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / "card.json").read_bytes())

    def write(self, folder: Path) -> None:
        (folder / "card.json").write_text(self.model_dump_json(indent=1), encoding="utf-8")


class ModelCard(Card):
    """One network."""

    settings: NetworkSettings = Field(discriminator="kind")
    image_size: int
    square_input: bool = False
    attribute_thresholds: list[float] = []
    object_sides: list[float] = [16, 256]  # the training objects' range, in input pixels
    object_aspects: list[float] = [0.5, 1, 2]  # height / width
    decoding: dict[str, Any] = {}
    architecture: dict[str, Any] = {}  # of a network that came from a checkpoint

    @field_validator("settings")
    @classmethod
    def _concrete(cls, settings: NetworkSettings) -> NetworkSettings:
        return settings.sized(gpu=False)

    @property
    def framing(self) -> Framing:
        return Framing(self.image_size, self.settings.tile, self.settings.tile_overlap)

    def input_shape(self, height: int, width: int) -> tuple[int, int]:
        """The shape to which a resized image is padded, on the right and below, with `PAD_VALUE`."""
        if self.square_input:
            return self.image_size, self.image_size
        return round_up(height, STRIDE), round_up(width, STRIDE)


class EnsembleCard(Card):
    """Each member is a model's folder under `members/`."""

    settings: EnsembleSettings
    weights: dict[str, float]


def read_card(folder: Path) -> ModelCard | EnsembleCard:
    values = json.loads((folder / "card.json").read_bytes())
    return EnsembleCard(**values) if values["settings"]["kind"] == "ensemble" else ModelCard(**values)


def network_folders(folder: Path) -> list[Path]:
    """A model's own folder, or its members'."""
    card = read_card(folder)
    return [folder / "members" / name for name in card.weights] if isinstance(card, EnsembleCard) else [folder]
