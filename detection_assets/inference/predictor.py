"""Using a trained model from Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from detection_assets.datasets.images import ImageFile, image_files
from detection_assets.datasets.photos import list_images
from detection_assets.errors import DamagedError, UserError
from detection_assets.evaluation.thresholds import above
from detection_assets.inference import tta
from detection_assets.inference.detections import Engine, detect, load_pictures
from detection_assets.inference.fusion import cluster, fuse
from detection_assets.models.detections import Detections
from detection_assets.settings.card import (
    CARD_FILE,
    Card,
    EnsembleCard,
    ModelCard,
    network_folders,
    read_card,
    read_network_card,
)

ONNX_FILE = "model.onnx"
WEIGHTS_FILE = "weights.safetensors"
LAST_WEIGHTS_FILE = "last.safetensors"  # only where the best epoch was not the last

EngineName = Literal["auto", "onnx", "torch"]
Thresholds = Mapping[str, float]
Finder = Callable[[list[str], list[ImageFile], Thresholds], pd.DataFrame]  # takes image ids and their files

_IMAGES_A_PASS = 64


class Predictor:
    """A model's folder, ready to predict: a champion, an export or a model artifact.

    With `engine="auto"`, an export runs through ONNX Runtime, which needs no PyTorch, unless `device` names a GPU.
    `last_epoch` takes a model's final weights in place of its best.
    """

    def __init__(
        self, folder: str | Path, *, engine: EngineName = "auto", device: str = "auto", last_epoch: bool = False
    ) -> None:
        folder = Path(folder).resolve()  # once, so that a promotion cannot mix two models' files
        if not (folder / CARD_FILE).is_file():
            raise UserError(f"{folder} is not a model's folder: it has no {CARD_FILE}.")
        self.card = read_card(folder)
        finders = []
        for network in network_folders(folder):
            card = read_network_card(network)
            passes = tta.passes(card, load_engine(card, network, engine, device, last_epoch))
            finders.append(_fused(card, [partial(_find, *one_pass) for one_pass in passes], [1.0] * len(passes)))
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
        min_score: float | Thresholds | None = None,
        advance: Callable[[int], None] = lambda done: None,
    ) -> pd.DataFrame:
        """The same for rows of `image_id` and `path`, whose files are checked if they have a `content_hash`.

        `min_score` may be given by class. `advance` hears how many more images are done.
        """
        thresholds = self.card.score_thresholds if min_score is None else min_score
        if not isinstance(thresholds, Mapping):
            thresholds = dict.fromkeys(self.card.classes, thresholds)
        ids = images.image_id.tolist()
        files = image_files(images)
        tables = []
        for start in range(0, len(ids), _IMAGES_A_PASS):
            rows = slice(start, start + _IMAGES_A_PASS)
            tables.append(self._find(ids[rows], files[rows], thresholds))
            advance(len(ids[rows]))
        return _joined(tables)


def load_engine(card: ModelCard, folder: Path, name: EngineName, device: str, last_epoch: bool) -> Engine:
    exported = (folder / ONNX_FILE).exists()
    if name == "onnx" and not exported:
        raise UserError(f"{folder} has no {ONNX_FILE}; this model is served through PyTorch.")
    if name == "onnx" or (name == "auto" and exported and device in ("auto", "cpu")):
        return onnx_engine(folder / ONNX_FILE)
    from detection_assets.inference.devices import choose_hardware
    from detection_assets.inference.torch_engine import load_detector, place, torch_engine
    from detection_assets.models.folding import fold_norms

    last = folder / LAST_WEIGHTS_FILE
    detector = load_detector(card, last if last_epoch and last.exists() else folder / WEIGHTS_FILE)
    fold_norms(detector)
    hardware = choose_hardware(device, "float32")  # so that results do not depend on the machine
    return torch_engine(place(detector, hardware.device), hardware)


def onnx_engine(path: Path) -> Engine:
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidProtobuf

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors; its warnings are about its own optimisations
    # Spinning threads would starve the decoders and the post-processing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except (Fail, InvalidArgument, InvalidProtobuf) as error:
        raise DamagedError(f"{path} cannot be loaded: {error}") from None
    names = [output.name for output in session.get_outputs()]

    def run(images: np.ndarray) -> Detections[np.ndarray]:
        return Detections(**dict(zip(names, session.run(None, {"images": images}), strict=True)))

    return run


def _find(
    card: ModelCard, engine: Engine, ids: list[str], files: list[ImageFile], thresholds: Thresholds
) -> pd.DataFrame:
    batches = load_pictures(ids, files, card.framing)
    detections = _joined([detect(card, engine, pictures, thresholds) for pictures in batches])
    return detections.drop(columns="attribute_scores") if card.attributes else detections


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return tables[0] if len(tables) == 1 else pd.concat(tables, ignore_index=True)


def _fused(card: Card, finders: Sequence[Finder], weights: Sequence[float]) -> Finder:
    def find(ids: list[str], files: list[ImageFile], thresholds: Thresholds) -> pd.DataFrame:
        detections = fuse(cluster([finder(ids, files, {}) for finder in finders]), weights, card.max_detections)
        # An ensemble gives only what all of its members give.
        if not card.masks:
            detections["rle"] = pd.array([None] * len(detections), dtype=str)
        if not card.attributes:
            detections["attributes"] = np.fromiter([[]] * len(detections), object)
        return detections[above(detections, thresholds)].reset_index(drop=True) if thresholds else detections

    return find if len(finders) > 1 else finders[0]
