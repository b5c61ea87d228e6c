"""A trained model's folder: a `model` artifact, an export or a release."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import pandas as pd

from detection_assets.inference.predictor import LAST_WEIGHTS_FILE, ONNX_FILE, Predictor
from detection_assets.release import format_1
from detection_assets.settings.card import PROVENANCE_FILE, Calibration, EnsembleCard, ModelCard, read_card
from detection_assets.settings.choice import Choice
from detection_assets.settings.search import SearchResult
from detection_assets.store.seals import MANIFEST, Manifest
from detection_assets.store.stage import FACTS_FILE, Artifact, Facts
from detection_assets.store.tables import read_table, write_table
from detection_assets.training.summary import TrainingSummary

TRAINED_ON_FILE = "trained_on.parquet"


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


class Provenance(Facts):
    """How a model came to be. Serving needs none of it."""

    version: str  # it names these weights, for good
    created_at: datetime
    data_version: str  # of train and val
    seconds: float = 0
    parameters: int = 0
    warm_started: bool = False  # itself, or a member

    # Of a network
    twin_version: str = ""  # of the same weights, with `tta` the other way
    revision: int = 1  # of its kind
    settings: dict[str, Any] = {}
    parent: str | None = None  # the version that it started from
    training: TrainingSummary | None = None
    search: SearchResult | None = None
    choice: Choice | None = None  # under `kind: auto`
    collisions: int = 0
    recall_ceiling: float = 1

    # Of an ensemble
    members: dict[str, str] = {}  # each one's version

    @property
    def asked(self) -> dict[str, Any]:
        """The settings before `auto` chose any."""
        return self.choice.asked if self.choice else self.settings

    def write(self, folder: Path) -> None:
        (folder / PROVENANCE_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")


@dataclass(frozen=True)
class TrainedModel:
    """A model as a stage's input: its weights, without the thresholds and ids that a bundle adds."""

    folder: Path
    card: ModelCard | EnsembleCard  # not calibrated
    provenance: Provenance
    file_hashes: dict[str, str]
    artifact: Artifact | None = None  # that it lies in, unless it is a release
    last_epoch: bool = False

    @classmethod
    def open(cls, folder: Path, manifest: Manifest, artifact: Artifact | None = None) -> Self:
        card = read_card(folder).model_copy(update=dict(Calibration()))
        if (folder / PROVENANCE_FILE).exists():
            provenance = Provenance.model_validate_json((folder / PROVENANCE_FILE).read_bytes())
        else:
            provenance = Provenance(**format_1.provenance_values(folder))
        return cls(folder, card, provenance, manifest.files, artifact)

    @classmethod
    def of(cls, artifact: Artifact) -> Self:
        return cls.open(artifact.folder, artifact.manifest, artifact)

    @property
    def version(self) -> str:
        return self.provenance.version

    def identity(self) -> Any:
        # Format 1 could give one version to two sets of weights, so they count too.
        weights = {name: held for name, held in self.file_hashes.items() if name.endswith(".safetensors")}
        return [self.version, weights, self.last_epoch]

    def at_last_epoch(self) -> Self:
        """With the weights that val had no part in choosing."""
        return replace(self, last_epoch=any(name.endswith(LAST_WEIGHTS_FILE) for name in self.file_hashes))

    def networks(self) -> list["TrainedModel"]:
        """Itself, or an ensemble's members."""
        if isinstance(self.card, ModelCard):
            return [self]
        members = []
        for name in self.card.weights:
            prefix = f"members/{name}/"
            files = {
                path.removeprefix(prefix): held for path, held in self.file_hashes.items() if path.startswith(prefix)
            }
            members.append(TrainedModel.open(self.folder / prefix, Manifest(files=files)))
        return members

    def trained_on(self) -> set[str]:
        """The content hashes of the images that it and its ancestors trained on."""
        return read_trained_on(self.folder)

    @contextmanager
    def predictor(self, device: str, *, boxes_only: bool = False) -> Iterator[Predictor]:
        """Through PyTorch, on a GPU that nothing else holds.

        Callers give `min_score`, since a release's folder has thresholds that are not in a key.
        """
        from detection_assets.inference.devices import choose_hardware, reserved

        device = "auto" if device == "cuda" else device  # not every worker has a GPU
        with reserved(choose_hardware(device)):
            yield Predictor(
                self.folder, engine="torch", device=device, last_epoch=self.last_epoch, boxes_only=boxes_only
            )

    def copy_to(self, folder: Path) -> None:
        """Write the model alone, without what an artifact or a bundle adds to it."""
        ignored = shutil.ignore_patterns(".*", MANIFEST, FACTS_FILE, ONNX_FILE)
        shutil.copytree(self.folder, folder, ignore=ignored, dirs_exist_ok=True, copy_function=shutil.copyfile)
        self.card.write(folder)
        self.provenance.write(folder)


def read_trained_on(folder: Path) -> set[str]:
    return set(read_table(folder / TRAINED_ON_FILE).content_hash.tolist())


def write_trained_on(folder: Path, hashes: set[str]) -> None:
    write_table(folder / TRAINED_ON_FILE, pd.DataFrame({"content_hash": sorted(hashes)}))
