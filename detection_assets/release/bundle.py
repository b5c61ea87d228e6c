"""What is served: a model's weights, with its thresholds, ids and preprocessing, and ONNX where it has that form."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from detection_assets.inference.predictor import ONNX_FILE
from detection_assets.release.model import TrainedModel
from detection_assets.settings.card import CARD_FILE, Calibration, Card, read_card
from detection_assets.store.seals import MANIFEST, Manifest
from detection_assets.store.stage import FACTS_FILE


@dataclass(frozen=True)
class Bundle:
    model: TrainedModel
    calibration: Calibration

    @classmethod
    def open(cls, folder: Path, manifest: Manifest) -> Self:
        return cls(TrainedModel.open(folder, manifest), read_card(folder).calibration)

    @property
    def folder(self) -> Path:
        return self.model.folder

    def identity(self) -> Any:
        served = {name: held for name, held in self.model.file_hashes.items() if name.endswith((CARD_FILE, ONNX_FILE))}
        return [self.model.identity(), served, self.calibration.score_thresholds]

    def copy_to(self, folder: Path, calibration: Calibration) -> None:
        ignored = shutil.ignore_patterns(".*", MANIFEST, FACTS_FILE)
        shutil.copytree(self.folder, folder, ignore=ignored, copy_function=shutil.copyfile)
        self.model.provenance.write(folder)
        if calibration != self.calibration:
            calibrate(folder, calibration)


def calibrate(folder: Path, calibration: Calibration) -> None:
    write_card(folder, read_card(folder).model_copy(update=dict(calibration)))


def write_card(folder: Path, card: Card) -> None:
    """Replace a model's card, and the copy of it that its ONNX file carries."""
    card.write(folder)
    if (folder / ONNX_FILE).exists():
        import onnx

        graph = onnx.load(folder / ONNX_FILE)
        onnx.helper.set_model_props(graph, {"card": card.model_dump_json()})
        (folder / ONNX_FILE).write_bytes(graph.SerializeToString())
