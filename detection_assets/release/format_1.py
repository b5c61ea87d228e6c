"""Reading a model's folder of format 1, which had no manifest and no provenance."""

import json
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from detection_assets.errors import DamagedError, UserError
from detection_assets.inference.onnx_engine import OnnxEngine
from detection_assets.inference.predictor import ONNX_FILE, WEIGHTS_FILE
from detection_assets.settings.card import CARD_FILE, network_folders
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.stage import FACTS_FILE
from detection_assets.store.tables import read_table

_FACTS = ("created_at", "data_version", "seconds", "parameters", "search", "collisions", "recall_ceiling")


def is_format_1(folder: Path) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return "settings" in json.loads((folder / CARD_FILE).read_bytes())
    return False


def check_files(folder: Path) -> None:
    """Raise `DamagedError` unless every file opens. Without a manifest, nothing more can be known."""
    try:
        json.loads((folder / FACTS_FILE).read_bytes())
        read_table(folder / "trained_on.parquet")
        for network in network_folders(folder):
            safe_open(network / WEIGHTS_FILE, "numpy")
            if (network / ONNX_FILE).exists():
                OnnxEngine(network / ONNX_FILE)
    except (FileNotFoundError, ValueError, SafetensorError, UserError) as error:
        raise DamagedError(f"a file in {folder} is missing or damaged ({error})") from None


def provenance_values(folder: Path) -> dict[str, Any]:
    """The settings were in the card, and the rest in a `model` artifact's facts. Releases had only the version."""
    facts = json.loads((folder / FACTS_FILE).read_bytes()) if (folder / FACTS_FILE).exists() else {}
    version = facts.get("model", folder.name)
    parent = re.search(r"[0-9a-f]{16}(-\d{4})?$", facts.get("parent") or "")  # the version, in its release's name
    values = {"created_at": datetime.min, "data_version": ""} | {name: facts[name] for name in _FACTS if name in facts}
    return values | {
        "version": version,
        "twin_version": fingerprint(version, "twin"),
        "settings": json.loads((folder / CARD_FILE).read_bytes()).get("settings", {}),
        "parent": parent[0] if parent else None,
        "warm_started": bool(parent),
        "training": facts if "epochs" in facts else None,
        "members": facts.get("members", {}),
    }
