"""A model's card: all that serving needs beside the weights, and nothing of how they were trained."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from detection_assets.errors import UserError
from detection_assets.geometry.boxes import round_up
from detection_assets.geometry.framing import KEEP_SHAPE, Framing, Resize

CARD_FILE = "card.json"
PROVENANCE_FILE = "provenance.json"
METRICS_FILE = "metrics.json"  # in an exported bundle
CARD_FORMAT = 2
PAD_VALUE = 114
STRIDE = 32

TtaPass = Literal["flip", "zoom"]


class Calibration(BaseModel):
    """The part of a card that can change while the weights stay. It is filled in when the model is exported."""

    model_config = ConfigDict(frozen=True)

    score_thresholds: dict[str, float] = {}
    precision_target: float | None = None  # that the thresholds were chosen for; None: the best F1
    given_thresholds: dict[str, float] = {}  # those that the project file set
    class_ids: dict[str, int] = {}  # that results are written under
    attribute_ids: dict[str, int] = {}


class Card(Calibration):
    """What a model predicts."""

    format: int = CARD_FORMAT
    kind: str
    classes: list[str]
    masks: bool = False
    attributes: list[str] = []
    classes_with_attributes: list[str] = []
    max_detections: int = 300

    @property
    def calibration(self) -> Calibration:
        return Calibration(**self.model_dump(include=set(Calibration.model_fields)))

    def result_ids(self) -> dict[str, int]:
        """Each class's id. A model that has not been exported numbers them from 1."""
        return {name: self.class_ids.get(name, place) for place, name in enumerate(self.classes, 1)}

    def write(self, folder: Path) -> None:
        (folder / CARD_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")


class ModelCard(Card):
    """One network."""

    image_size: int
    square_input: bool = False
    resize: Resize = KEEP_SHAPE
    tile: int | None = None
    tile_overlap: float = 0.25
    tta: list[TtaPass] = []
    attribute_thresholds: list[float] = []
    batches_images: bool = True
    boxes_from_masks: bool = False  # each box is replaced by its mask's extent
    int8: bool = False  # its ONNX file is quantised
    pending_nms_iou: float | None = None  # where its ONNX file leaves NMS to the caller
    decoding: dict[str, str] = {}
    network: dict[str, Any] = {}  # the kind's own record of how to build it

    @property
    def framing(self) -> Framing:
        return Framing(self.image_size, self.tile, self.tile_overlap, self.resize)

    def input_shape(self, height: int, width: int) -> tuple[int, int]:
        """The shape to which a resized image is padded, on the right and below, with `PAD_VALUE`."""
        if self.square_input:
            return self.image_size, self.image_size
        if self.resize.multiple:
            return height, width
        return round_up(height, STRIDE), round_up(width, STRIDE)


class EnsembleCard(Card):
    """Each member is a model's folder under `members/`."""

    weights: dict[str, float]


def read_card(folder: Path) -> ModelCard | EnsembleCard:
    path = folder / CARD_FILE
    try:
        values = json.loads(path.read_bytes())
        if values.get("format", 1) > CARD_FORMAT:
            raise UserError(f"{path} is of format {values['format']}. Upgrade detection-assets to read it.")
        if "format" not in values:
            values = _from_format_1(values)
        return EnsembleCard(**values) if "weights" in values else ModelCard(**values)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a model's card: {error}") from None


def read_network_card(folder: Path) -> ModelCard:
    card = read_card(folder)
    assert isinstance(card, ModelCard)
    return card


def read_version(folder: Path) -> str:
    """A bundle of format 1 has it only in its name."""
    try:
        return str(json.loads((folder / PROVENANCE_FILE).read_bytes())["version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return folder.name.rpartition("-")[2]


def network_folders(folder: Path) -> list[Path]:
    """A model's own folder, or its members'."""
    card = read_card(folder)
    return [folder / "members" / name for name in card.weights] if isinstance(card, EnsembleCard) else [folder]


def _from_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held every training setting, and the network's description among them."""
    settings = values["settings"]
    if "weights" in values:
        return values | {"kind": settings["kind"]}
    structural = ("backbone", "pretrained", "channels", "grid_size", "boxes_per_cell")
    network = {name: settings[name] for name in structural if name in settings}
    network |= {name: values[name] for name in ("object_sides", "object_aspects")}
    return values | {
        "kind": settings["kind"],
        "tile": settings["tile"],
        "tile_overlap": settings["tile_overlap"],
        "tta": [name for name in ("flip", "zoom") if settings["tta"] and name in settings["augment"]],
        "network": network | values["architecture"],
    }
