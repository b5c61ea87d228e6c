"""A model's folder, ready to predict."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from detection_assets.bars import bar
from detection_assets.cores import usable_cores
from detection_assets.datasets.images import image_files, views_of
from detection_assets.errors import UserError
from detection_assets.evaluation.thresholds import above
from detection_assets.geometry.framing import Framing
from detection_assets.inference import tta
from detection_assets.inference.detections import (
    BATCH_PIXELS,
    Columns,
    Engine,
    Picture,
    as_columns,
    as_table,
    detect_columns,
    no_detections,
)
from detection_assets.inference.fusion import cluster, fuse, with_nms
from detection_assets.inference.onnx_engine import OnnxEngine
from detection_assets.inference.results import Outcome, Results
from detection_assets.inference.sources import Inputs, Source, sources, sources_as_they_come
from detection_assets.settings.card import (
    CARD_FILE,
    Calibration,
    Card,
    EnsembleCard,
    ModelCard,
    network_folders,
    read_card,
    read_network_card,
)
from detection_assets.store.memos import in_threads
from detection_assets.store.seals import verify_present

logger = logging.getLogger(__name__)

ONNX_FILE = "model.onnx"
WEIGHTS_FILE = "weights.safetensors"
LAST_WEIGHTS_FILE = "last.safetensors"  # only where the best epoch was not the last

EngineName = Literal["auto", "onnx", "torch"]
Thresholds = Mapping[str, float]
Pictures = Mapping[Framing, list[Picture]]  # the same images, as each pass sees them
Finder = Callable[[Pictures, Thresholds], Columns]

_IMAGES_A_PASS = 8
_ONNX_BATCH_PIXELS = 1 << 17  # on a CPU, a larger batch only falls out of the cache


class Predictor:
    """A model's folder, ready to predict: a champion, an export or a model artifact.

    With `engine="auto"`, an export runs through ONNX Runtime, which needs no PyTorch, unless `device` names a GPU.
    `last_epoch` takes a model's final weights in place of its best, and `calibration` replaces its card's.
    `boxes_only` spares PyTorch the masks and attributes.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        engine: EngineName = "auto",
        device: str = "auto",
        last_epoch: bool = False,
        boxes_only: bool = False,
        calibration: Calibration | None = None,
    ) -> None:
        self.folder = Path(folder).expanduser().resolve()  # once, so that a promotion cannot mix two models' files
        if not (self.folder / CARD_FILE).is_file():
            raise UserError(f"{self.folder} is not a model's folder: it has no {CARD_FILE}.")
        self.card = read_card(self.folder).model_copy(update=dict(calibration or {}))
        verify_present(self.folder, (ONNX_FILE, WEIGHTS_FILE))
        self._networks = []
        for network in network_folders(self.folder):
            card = read_network_card(network)
            self._networks.append((card, load_engine(card, network, engine, device, last_epoch, boxes_only)))
        self._framings = {each.framing for network in self._networks for each, _ in tta.passes(*network)}
        self.lanes = min(map(_lanes, *zip(*self._networks, strict=True)))  # the passes worth making at once

    def predict(self, images: Inputs, *, min_score: float | None = None, every: int = 1) -> pd.DataFrame:
        """Detect objects, and return a row for each.

        Args:
            images: A file, a folder, a video, a PIL image, an RGB array or an encoded image's bytes; or several.
            min_score: In place of each class's own threshold, which was chosen on val.
            every: Of a video's frames, or of images in memory, take only every n-th.

        Returns:
            The columns `image_id`, `class_name`, `score`, `x1`, `y1`, `x2`, `y2`, `attributes`, `rle`, `class_id`,
            `path`, `image_width` and `image_height`; for videos, also `frame` and `seconds`. Boxes are in the
            image's own pixels. An image that cannot be read is logged, and has its cause under its id in
            `attrs["not_processed"]`. Any other image without a row holds nothing.

        Raises:
            UserError: No image can be read.
        """
        results = Results.joined(
            [part.without_pixels() for part in self.process_all(sources(images, every), min_score)]
        )
        errors = [outcome.error for outcome in results.outcomes if outcome.error]
        if errors and len(errors) == len(results.outcomes):
            raise errors[0]
        for error in errors:
            logger.warning(error)
        return results.table(self.card)

    def stream(self, images: Inputs, *, min_score: float | None = None, every: int = 1) -> Iterator[pd.DataFrame]:
        """Yield a table like `predict`'s for each frame or image, and read the next only when it is asked for.

        A table may be empty, so its `attrs` also give its `image_id`, `path`, `frame` and `seconds`.
        """
        for source in sources_as_they_come(images, every):
            results = self.process([source], min_score)
            if error := results.outcomes[0].error:
                logger.warning(error)
            table = results.table(self.card)
            table.attrs |= {name: getattr(source, name) for name in ("image_id", "path", "frame", "seconds")}
            yield table

    def predict_listed(self, images: pd.DataFrame, *, min_score: float | Thresholds | None = None) -> pd.DataFrame:
        """Detections for rows of `image_id` and `path`, whose files are checked if they have a `content_hash`.

        An image that cannot be read raises its error. `min_score` may be given by class.
        """
        parts: list[Results] = []
        with bar("Predicting images", len(images)) as update:
            for part in self.process_all(map(Source, images.image_id.tolist(), image_files(images)), min_score):
                for error in filter(None, (outcome.error for outcome in part.outcomes)):
                    raise error
                parts.append(part)
                update(min(len(parts) * _IMAGES_A_PASS, len(images)))
        return as_table(Results.joined(parts).detections)

    def process_all(self, given: Iterable[Source], min_score: float | Thresholds | None) -> Iterator[Results]:
        """The results of a few images at a time, in order. Only a few passes are ever read ahead."""
        remaining = iter(given)
        passes = iter(lambda: list(itertools.islice(remaining, _IMAGES_A_PASS)), [])
        first = list(itertools.islice(passes, 2))
        if self.lanes == 1 or len(first) < 2:
            yield from (self.process(images, min_score) for images in itertools.chain(first, passes))
            return
        pending: deque[Future[Results]] = deque()
        with ThreadPoolExecutor(self.lanes) as pool:
            for images in itertools.chain(first, passes):
                pending.append(pool.submit(self.process, images, min_score, in_a_lane=True))
                if len(pending) > self.lanes:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def process(
        self, images: Sequence[Source], min_score: float | Thresholds | None, *, in_a_lane: bool = False
    ) -> Results:
        """One pass. `in_a_lane` says that up to `lanes` threads are making one each."""
        loaded = list(map(self._load, images)) if in_a_lane else in_threads(self._load, images)
        outcomes = [outcome for outcome, _ in loaded]
        if all(outcome.error for outcome in outcomes):
            return Results(outcomes, no_detections())
        pictures = {framing: [view for _, own in loaded for view in own.get(framing, ())] for framing in self._framings}
        return Results(outcomes, self._finder(in_a_lane)(pictures, self._thresholds(min_score)))

    def _load(self, source: Source) -> tuple[Outcome, Pictures]:
        try:
            image = source.load()
        except UserError as error:
            return Outcome(source, error=error), {}
        pictures = {
            framing: [
                Picture(source.image_id, pixels, image.size, window) for pixels, window in views_of(image, framing)
            ]
            for framing in self._framings
        }
        return Outcome(source, image.size), pictures

    def _thresholds(self, min_score: float | Thresholds | None) -> Thresholds:
        if min_score is None:
            return self.card.score_thresholds
        if isinstance(min_score, Mapping):
            return min_score
        if not 0 <= min_score <= 1:
            raise UserError(f"`min_score` is from 0 to 1, and not {min_score}.")
        return dict.fromkeys(self.card.classes, min_score)

    def _finder(self, in_a_lane: bool) -> Finder:
        finders = []
        for card, engine in self._networks:
            batch_pixels = BATCH_PIXELS
            if isinstance(engine, OnnxEngine):
                batch_pixels = _ONNX_BATCH_PIXELS
                engine = with_nms(card, engine.shared if in_a_lane and self.lanes > 1 else engine)
            passes = [partial(_find, *one_pass, batch_pixels) for one_pass in tta.passes(card, engine)]
            finders.append(_fused(card, passes, [1.0] * len(passes)))
        weights = list(self.card.weights.values()) if isinstance(self.card, EnsembleCard) else [1.0]
        return _fused(self.card, finders, weights)


def load_engine(
    card: ModelCard, folder: Path, name: EngineName, device: str, last_epoch: bool, boxes_only: bool
) -> Engine:
    exported = (folder / ONNX_FILE).exists()
    if name == "onnx" and not exported:
        raise UserError(f"{folder} has no {ONNX_FILE}; this model is served through PyTorch.")
    if name == "onnx" or (name == "auto" and exported and device in ("auto", "cpu")):
        return OnnxEngine(folder / ONNX_FILE)
    if not find_spec("torch"):
        raise UserError(f"{folder} has no {ONNX_FILE}, or a GPU was asked for, and PyTorch is not installed.")
    from detection_assets.inference.devices import choose_hardware
    from detection_assets.inference.torch_engine import load_detector, place, torch_engine
    from detection_assets.models.folding import fold_norms

    last = folder / LAST_WEIGHTS_FILE
    detector = load_detector(card, last if last_epoch and last.exists() else folder / WEIGHTS_FILE)
    fold_norms(detector)
    hardware = choose_hardware(device, "float32")  # so that results do not depend on the machine
    return torch_engine(place(detector, hardware.device), hardware, boxes_only=boxes_only)


def _lanes(card: ModelCard, engine: Engine) -> int:
    """A light network goes faster with an image to each core, as far as a batch's worth of memory allows."""
    if not (isinstance(engine, OnnxEngine) and engine.is_light and card.batches_images):
        return 1
    return min(usable_cores(), max(2, BATCH_PIXELS // card.image_size**2))


def _find(card: ModelCard, engine: Engine, batch_pixels: int, pictures: Pictures, thresholds: Thresholds) -> Columns:
    detections = detect_columns(card, engine, pictures[card.framing], thresholds, batch_pixels)
    detections.pop("attribute_scores", None)
    return detections


def _fused(card: Card, finders: Sequence[Finder], weights: Sequence[float]) -> Finder:
    def find(pictures: Pictures, thresholds: Thresholds) -> Columns:
        fused = fuse(cluster([as_table(finder(pictures, {})) for finder in finders]), weights, card.max_detections)
        detections = as_columns(fused[above(fused, thresholds)] if thresholds else fused)
        count = len(detections["score"])
        # An ensemble gives only what all of its members give.
        if not card.masks:
            detections["rle"] = np.full(count, None)
        if not card.attributes:
            detections["attributes"] = np.fromiter([[]] * count, object)
        return detections

    return find if len(finders) > 1 else finders[0]
