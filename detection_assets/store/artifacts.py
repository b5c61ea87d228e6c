"""The store: immutable folders named by the fingerprint of what made them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from detection_assets.errors import UserError
from detection_assets.store.atomic import DRAFT_PREFIX, discard, publishing, write_text
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.tables import read_table

FORMAT_VERSION = 1
MARKER = "detection-store.json"

Facts = dict[str, Any]


@dataclass(frozen=True)
class Artifact:
    """One version of one asset: its tables and files, and a few facts about them."""

    folder: Path
    reused: bool = True

    @property
    def version(self) -> str:
        return self.folder.name

    @cached_property
    def facts(self) -> Facts:
        return json.loads((self.folder / "facts.json").read_bytes())

    def table(self, name: str, columns: list[str] | None = None) -> pd.DataFrame:
        return read_table(self.folder / f"{name}.parquet", columns)


class Store:
    """An output folder. Keys are asset keys, such as `cells/fast/model`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        marker = root / MARKER
        if marker.exists() and (found := json.loads(marker.read_bytes())["format"]) != FORMAT_VERSION:
            raise UserError(
                f"{root} is a store of format {found}, and this release reads format {FORMAT_VERSION}. "
                "Upgrade detection-assets, or choose another `output`."
            )

    def claim(self) -> None:
        """Mark the folder as a store, which also keeps it from being scanned as a dataset."""
        if not (self.root / MARKER).exists():
            try:
                write_text(self.root / MARKER, json.dumps({"format": FORMAT_VERSION}))
            except OSError as error:
                raise UserError(f"Cannot write to the `output` folder {self.root}: {error.strerror}.") from None

    def home(self, key: str) -> Path:
        return self.root / "artifacts" / key

    def build(self, key: str, inputs: Any, make: Callable[[Path], Facts], *, force: bool = False) -> Artifact:
        """Make the artifact for `inputs` current, calling `make` to fill a folder unless one exists.

        `force` makes another, named `<fingerprint>-<attempt>`, which later runs then reuse.
        """
        self.claim()
        home, name = self.home(key), fingerprint(inputs)
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".lock"):
            for abandoned in home.glob(f"{DRAFT_PREFIX}*"):
                discard(abandoned)
            earlier = self.built(key, inputs)
            reused, folder = bool(earlier) and not force, earlier.folder if earlier else home / name
            if earlier and force:
                folder = home / f"{name}-{int(folder.name.partition('-')[2] or 0) + 1:04}"
            if not reused:
                with publishing(folder) as draft:
                    draft.mkdir()
                    (draft / "facts.json").write_text(json.dumps(make(draft), indent=1), encoding="utf-8")
            write_text(home / "CURRENT", folder.name)
        return Artifact(folder, reused)

    def built(self, key: str, inputs: Any) -> Artifact | None:
        """The latest attempt at these inputs, whether or not it is current."""
        attempts = sorted(self.home(key).glob(f"{fingerprint(inputs)}*"))
        return Artifact(attempts[-1]) if attempts else None

    def find(self, key: str) -> Artifact | None:
        pointer = self.home(key) / "CURRENT"
        folder = pointer.with_name(pointer.read_text()) if pointer.exists() else None
        return Artifact(folder) if folder and folder.is_dir() else None

    def current(self, key: str) -> Artifact:
        if artifact := self.find(key):
            return artifact
        raise UserError(f"{key} has not been materialised in {self.root}. Select it with its parents: '*{key}'.")
