"""From resized images to rows of detections in original pixels, whichever engine runs the network."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.images import load_views
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.geometry.framing import Framing, Window
from detection_assets.inference.fusion import stitch
from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.store.cache import in_threads

Found = dict[str, np.ndarray]  # what `Detector.forward` gives
Engine = Callable[[np.ndarray], Found]  # takes (batch, height, width, 3) uint8 images

_BATCH_PIXELS = 1 << 20


class Picture(NamedTuple):
    image_id: str
    pixels: np.ndarray  # resized for the model
    size: tuple[int, int]  # the original width and height
    window: Window  # the part of the original that the pixels show


def load_pictures(ids: Sequence[str], paths: Sequence[str], framing: Framing) -> Iterator[list[Picture]]:
    """Every view of the images, a few dozen images at a time, decoded on every core."""
    step = 4 if framing.tile else 64
    for start in range(0, len(paths), step):
        loaded = in_threads(lambda path: load_views(path, framing), paths[start : start + step])
        yield [
            Picture(image_id, pixels, size, window)
            for image_id, (views, size) in zip(ids[start : start + step], loaded, strict=True)
            for pixels, window in views
        ]


def detect(
    card: ModelCard, engine: Engine, pictures: Sequence[Picture], thresholds: dict[str, float] | None = None
) -> pd.DataFrame:
    """Detections with the columns of the `predictions` view, and `attribute_scores` where the model has attributes.

    Only images of one shape share a batch, so that padding never makes a result depend on its neighbours.
    """
    by_shape = defaultdict(list)
    for position, picture in enumerate(pictures):
        by_shape[card.input_shape(*picture.pixels.shape[:2])].append(position)
    floors = np.array([(thresholds or {}).get(name, 0.0) for name in card.classes])
    parts = []
    for shape, positions in by_shape.items():
        step = max(1, _BATCH_PIXELS // (shape[0] * shape[1]))
        for start in range(0, len(positions), step):
            own = np.array(positions[start : start + step])
            batch = np.full((len(own), *shape, 3), PAD_VALUE, np.uint8)
            for canvas, position in zip(batch, own, strict=True):
                pixels = pictures[position].pixels
                canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
            found = _placed(card, engine(batch), [pictures[position] for position in own], floors)
            parts.append(found | {"image": own[found["image"]]})
    found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    found = _where(found, np.argsort(found["image"], kind="stable"))
    table = _table(card, found, [picture.image_id for picture in pictures])
    if card.settings.tile:
        return stitch(table.assign(source=found["image"], cut=found["cut"]), card.max_detections)
    return table


def _where(found: Found, rows: np.ndarray) -> Found:
    return {name: values[rows] for name, values in found.items()}


def _placed(card: ModelCard, found: Found, pictures: list[Picture], floors: np.ndarray) -> Found:
    """A batch's detections that lie in their image and reach their class's floor, in original pixels."""
    image = found["image"]
    windows = np.array([picture.window for picture in pictures])[image]
    sizes = np.array([picture.size for picture in pictures])[image]
    shown = np.array([picture.pixels.shape[1::-1] for picture in pictures])[image]
    start, end = np.tile(windows[:, :2], 2), np.tile(windows[:, 2:], 2)
    scales = (end - start) / np.tile(shown, 2)
    found["box"] = boxes = (found["box"] * scales + start).clip(start, end)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    if card.settings.tile:
        found["cut"], seen_better = card.framing.cut_by_tile_edge(boxes, windows, sizes)
        found["score"], kept = np.where(found["cut"], found["score"] / 2, found["score"]), kept & ~seen_better
    kept &= found["score"] >= floors[found["label"]]
    found = _where(found, kept)
    if "mask" in found:
        frames = found.pop("mask_window") * scales[kept] + start[kept]
        places = zip(found.pop("mask"), frames.tolist(), sizes[kept].tolist(), strict=True)
        found["rle"] = np.array([rle.paste(mask, frame, *size[::-1]) for mask, frame, size in places], dtype=object)
    return found


def _table(card: ModelCard, found: Found, image_ids: list[str]) -> pd.DataFrame:
    count = len(found["image"])
    columns = {
        "image_id": pd.array(image_ids, dtype=str).take(found["image"]),
        "class_name": pd.array(card.classes, dtype=str).take(found["label"]),
        "score": found["score"].astype(float),
        **dict(zip(XYXY, found["box"].T, strict=True)),
        "attributes": np.fromiter([[]] * count, object),
        "rle": pd.array(found.get("rle", [None] * count), dtype=str),
    }
    if "attributes" in found:
        scores = found["attributes"] * np.isin(card.classes, card.classes_with_attributes)[found["label"], None]
        present, names = scores >= (card.attribute_thresholds or 0.5), np.array(card.attributes, dtype=object)
        columns["attributes"] = np.fromiter((names[row].tolist() for row in present), object)
        columns["attribute_scores"] = np.fromiter(scores, object)
    return pd.DataFrame(columns, copy=False)
