"""Using a trained model from Python."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from detection_assets.datasets.photos import list_images
from detection_assets.errors import UserError
from detection_assets.evaluation.thresholds import above
from detection_assets.inference import tta
from detection_assets.inference.detections import Engine, detect, load_pictures
from detection_assets.inference.fusion import cluster, fuse
from detection_assets.settings.card import Card, EnsembleCard, ModelCard, network_folders, read_card

ONNX_FILE = "model.onnx"

EngineName = Literal["auto", "onnx", "torch"]
Finder = Callable[[list[str], list[str], dict[str, float]], pd.DataFrame]  # takes image ids, paths and thresholds


class Predictor:
    """A model's folder, ready to predict: a champion, an export or a model artifact.

    With `engine="auto"`, an export runs through ONNX Runtime, which needs no PyTorch, unless `device` names a GPU.
    `last_epoch` takes a model artifact's final weights in place of its best.
    """

    def __init__(
        self, folder: str | Path, *, engine: EngineName = "auto", device: str = "auto", last_epoch: bool = False
    ) -> None:
        folder = Path(folder).resolve()  # once, so that a promotion cannot mix two models' files
        if not (folder / "card.json").is_file():
            raise UserError(f"{folder} is not a model's folder: it has no card.json.")
        self.card, finders = read_card(folder), []
        for network in network_folders(folder):
            card = ModelCard.read(network)
            passes = tta.passes(card, _engine(card, network, engine, device, last_epoch))
            finders.append(_fused(card, [partial(_find, *each) for each in passes], [1.0] * len(passes)))
        weights = list(self.card.weights.values()) if isinstance(self.card, EnsembleCard) else [1.0]
        self._find = _fused(self.card, finders, weights)

    def predict(self, images: str | Path | Iterable[str | Path], *, min_score: float | None = None) -> pd.DataFrame:
        """Detections in image files and folders, above `min_score` or else each class's own threshold."""
        places = [images] if isinstance(images, str | Path) else images
        return self.predict_listed(list_images(map(Path, places)), min_score=min_score)

    def predict_listed(
        self,
        images: pd.DataFrame,
        *,
        min_score: float | None = None,
        advance: Callable[[int], None] = lambda done: None,
    ) -> pd.DataFrame:
        """The same for rows of `image_id` and `path`. `advance` hears how many more images are done."""
        thresholds = self.card.score_thresholds if min_score is None else dict.fromkeys(self.card.classes, min_score)
        ids, paths, tables = images.image_id.tolist(), images.path.tolist(), []
        for start in range(0, len(ids), 64):
            tables.append(self._find(ids[start : start + 64], paths[start : start + 64], thresholds))
            advance(len(ids[start : start + 64]))
        return _joined(tables)


def _find(
    card: ModelCard, engine: Engine, ids: list[str], paths: list[str], thresholds: dict[str, float]
) -> pd.DataFrame:
    found = _joined([detect(card, engine, each, thresholds) for each in load_pictures(ids, paths, card.framing)])
    return found.drop(columns="attribute_scores") if card.attributes else found


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return tables[0] if len(tables) == 1 else pd.concat(tables, ignore_index=True)


def _fused(card: Card, finders: Sequence[Finder], weights: Sequence[float]) -> Finder:
    def find(ids: list[str], paths: list[str], thresholds: dict[str, float]) -> pd.DataFrame:
        found = fuse(cluster([finder(ids, paths, {}) for finder in finders]), weights, card.max_detections)
        # An ensemble gives only what all of its members give.
        if not card.masks:
            found["rle"] = pd.array([None] * len(found), dtype=str)
        if not card.attributes:
            found["attributes"] = np.fromiter([[]] * len(found), object)
        return found[above(found, thresholds)].reset_index(drop=True) if thresholds else found

    return find if len(finders) > 1 else finders[0]


def _engine(card: ModelCard, folder: Path, name: EngineName, device: str, last_epoch: bool) -> Engine:
    exported = (folder / ONNX_FILE).exists()
    if name == "onnx" and not exported:
        raise UserError(f"{folder} has no {ONNX_FILE}; this model is served through PyTorch.")
    if name == "onnx" or (name == "auto" and exported and device in ("auto", "cpu")):
        return onnx_engine(folder / ONNX_FILE)
    from detection_assets.inference.devices import choose_hardware
    from detection_assets.inference.torch_engine import load_detector, torch_engine
    from detection_assets.models.folding import fold_norms

    last = folder / "last.safetensors"
    detector = load_detector(card, last if last_epoch and last.exists() else folder / "weights.safetensors")
    fold_norms(detector)
    return torch_engine(detector, choose_hardware(device, "float32"))  # so that results do not depend on the machine


def onnx_engine(path: Path) -> Engine:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # Spinning threads would starve the decoders and the post-processing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(None, {"images": images}), strict=True))

    return run
