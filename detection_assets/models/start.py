"""`start_from`: a model takes its kind and its network from the bundle that it starts from."""

import json
from pathlib import Path
from typing import Any

from detection_assets.errors import UserError
from detection_assets.settings.card import CARD_FILE, PROVENANCE_FILE, ModelCard, read_card
from detection_assets.settings.models import ModelSettings

# A kind's settings that may differ from the bundle's, since they change no tensor that it has learnt
_ADJUSTABLE = {"size", "freeze_backbone", "fine_tune", "segmenter", "segmenter_size", "anchors", "weights"}


def inherited(folder: Path) -> dict[str, Any]:
    """The bundle's kind and input size, and the settings that are its kind's own."""
    if not (folder / CARD_FILE).is_file():
        raise UserError(f"`start_from` names {folder}, which is not a bundle: it has no {CARD_FILE}.")
    card = read_card(folder)
    if not isinstance(card, ModelCard):
        raise UserError(f"`start_from` names an ensemble, {folder}. Name one of the folders under its `members`.")
    record = folder / PROVENANCE_FILE if (folder / PROVENANCE_FILE).exists() else folder / CARD_FILE  # in format 1
    try:
        recorded = dict(json.loads(record.read_bytes())["settings"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / PROVENANCE_FILE} is missing or damaged, and `start_from` needs it.") from None
    own = {
        name: value
        for name, value in recorded.items()
        if name not in ModelSettings.model_fields and not str(value).startswith("local files ")
    }
    framing = {"image_size": card.image_size, "tile": card.tile, "tile_overlap": card.tile_overlap}
    return own | framing | {"kind": card.kind}


def check_start(settings: ModelSettings) -> None:
    """Another network would start partly at random, without a word."""
    assert settings.start_from
    ours = settings.model_dump(mode="json")
    for name, value in inherited(settings.start_from).items():
        is_fixed = name == "kind" or not (name in _ADJUSTABLE or name in ModelSettings.model_fields)
        if is_fixed and ours.get(name) != value and not Path(str(ours.get(name))).is_absolute():
            raise UserError(
                f"`{name}` is {ours.get(name)}, but the bundle in `start_from` has {value}. "
                f"Set `start_from` in the project file, and leave `{name}` out."
            )
