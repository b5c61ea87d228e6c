"""From resized images to rows of detections in original pixels, whichever engine runs the network."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.bars import bar
from detection_assets.datasets.images import ImageFile, load_views
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.geometry.framing import Framing, Window
from detection_assets.inference.fusion import stitch
from detection_assets.models.detections import Detections
from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.store.memos import in_threads

# It takes (batch, height, width, 3) uint8 images, and for each class the score below which a detection is not wanted.
Engine = Callable[[np.ndarray, np.ndarray | None], Detections[np.ndarray]]

# A table as plain arrays. For one image, building a data frame costs a fifth as much as a small network does.
Columns = dict[str, np.ndarray]

BATCH_PIXELS = 1 << 20

_TEXT_COLUMNS = ("image_id", "class_name", "rle", "path")
_TEXT = pd.api.types.pandas_dtype("str")


class Picture(NamedTuple):
    image_id: str
    pixels: np.ndarray  # resized for the model
    size: tuple[int, int]  # the original width and height
    window: Window  # the part of the original that the pixels show


def load_pictures(ids: Sequence[str], files: Sequence[ImageFile], framing: Framing) -> Iterator[list[Picture]]:
    """Every view of the images, a few dozen images at a time, decoded on every core."""
    step = 4 if framing.tile else 64
    with bar("Resizing images", len(files)) as update:
        for start in range(0, len(files), step):
            loaded = in_threads(lambda file: load_views(file, framing), files[start : start + step])
            update(start + len(loaded))
            yield [
                Picture(image_id, pixels, size, window)
                for image_id, (views, size) in zip(ids[start : start + step], loaded, strict=True)
                for pixels, window in views
            ]


def detect(
    card: ModelCard, engine: Engine, pictures: Sequence[Picture], thresholds: Mapping[str, float] | None = None
) -> pd.DataFrame:
    """Detections with the columns of the `predictions` view, and `attribute_scores` where the model has attributes."""
    return as_table(detect_columns(card, engine, pictures, thresholds or {}, BATCH_PIXELS))


def detect_columns(
    card: ModelCard, engine: Engine, pictures: Sequence[Picture], thresholds: Mapping[str, float], batch_pixels: int
) -> Columns:
    """Only images of one shape share a batch, so that padding never makes a result depend on its neighbours."""
    by_shape = defaultdict(list)
    for position, picture in enumerate(pictures):
        by_shape[card.input_shape(*picture.pixels.shape[:2])].append(position)
    floors = np.array([thresholds.get(name, 0.0) for name in card.classes])
    min_scores = np.nextafter(floors.astype(np.float32), 0)  # so that rounding loses nothing
    parts = []
    for shape, positions in by_shape.items():
        batch_size = max(1, batch_pixels // (shape[0] * shape[1])) if card.batches_images else 1
        for start in range(0, len(positions), batch_size):
            batch_positions = np.array(positions[start : start + batch_size])
            batch = [pictures[position] for position in batch_positions]
            detections, cut = _in_original_pixels(card, engine(padded(batch, shape), min_scores), batch, floors)
            parts.append(_columns(card, detections, batch) | {"cut": cut, "source": batch_positions[detections.image]})
    columns = joined(parts)
    if len(by_shape) > 1:
        order = np.argsort(columns["source"], kind="stable")
        columns = {name: values[order] for name, values in columns.items()}
    if card.tile:
        return as_columns(stitch(as_table(columns), card.max_detections))
    del columns["cut"], columns["source"]
    return columns


def no_detections() -> Columns:
    names = ["image_id", "class_name", "score", *XYXY, "attributes", "rle"]
    return {name: np.zeros(0, float if name in ("score", *XYXY) else object) for name in names}


def joined(parts: Sequence[Columns]) -> Columns:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def as_table(columns: Columns) -> pd.DataFrame:
    texts = {name: pd.array(columns[name], _TEXT) for name in _TEXT_COLUMNS if name in columns}
    return pd.DataFrame(columns | texts, copy=False)


def as_columns(table: pd.DataFrame) -> Columns:
    return {
        name: column.to_numpy(object, na_value=None) if name in _TEXT_COLUMNS else column.to_numpy()
        for name, column in table.items()
    }


def padded(pictures: Sequence[Picture], shape: tuple[int, int]) -> np.ndarray:
    batch = np.full((len(pictures), *shape, 3), PAD_VALUE, np.uint8)
    for canvas, picture in zip(batch, pictures, strict=True):
        canvas[: picture.pixels.shape[0], : picture.pixels.shape[1]] = picture.pixels
    return batch


def _in_original_pixels(
    card: ModelCard, detections: Detections[np.ndarray], pictures: Sequence[Picture], floors: np.ndarray
) -> tuple[Detections[np.ndarray], np.ndarray]:
    """A batch's detections that lie in their image and reach their class's floor; and which a tile's edge cuts.

    Each image's best come first.
    """
    windows = np.array([picture.window for picture in pictures])[detections.image]
    shown_sizes = np.array([picture.pixels.shape[1::-1] for picture in pictures])[detections.image]
    start = np.tile(windows[:, :2], 2)
    end = np.tile(windows[:, 2:], 2)
    scales = (end - start) / np.tile(shown_sizes, 2)
    boxes = (detections.box * scales + start).clip(start, end)
    scores = detections.score
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    cut = np.zeros(len(boxes), bool)
    if card.tile:
        sizes = np.array([picture.size for picture in pictures])[detections.image]
        cut, seen_better = card.framing.cut_by_tile_edge(boxes, windows, sizes)
        scores = np.where(cut, scores / 2, scores)
        kept &= ~seen_better
    kept &= scores >= floors[detections.label]
    mask_windows = None if detections.mask_window is None else detections.mask_window * scales + start
    order = np.lexsort((-detections.score, detections.image))  # a segmenter changes scores after NMS
    rows = order[kept[order]]
    return replace(detections, box=boxes, score=scores, mask_window=mask_windows)[rows], cut[rows]


def _columns(card: ModelCard, detections: Detections[np.ndarray], pictures: Sequence[Picture]) -> Columns:
    count = len(detections.image)
    boxes = detections.box
    masks = np.full(count, None)
    if detections.mask is not None and detections.mask_window is not None:
        sizes = np.array([picture.size for picture in pictures])[detections.image]
        places = zip(detections.mask, detections.mask_window.tolist(), sizes.tolist(), strict=True)
        masks = np.array([rle.paste(mask, window, height, width) for mask, window, (width, height) in places], object)
        boxes = boxes_around(masks, sizes, boxes) if card.boxes_from_masks else boxes
    columns = {
        "image_id": np.array([picture.image_id for picture in pictures], object)[detections.image],
        "class_name": np.array(card.classes, object)[detections.label],
        "score": detections.score.astype(float),
        **dict(zip(XYXY, boxes.T, strict=True)),
        "attributes": np.fromiter([[]] * count, object),
        "rle": masks,
    }
    if detections.attributes is not None:
        has_attributes = np.isin(card.classes, card.classes_with_attributes)[detections.label, None]
        scores = np.where(has_attributes, detections.attributes, 0)
        present = scores >= (card.attribute_thresholds or 0.5)
        names = np.array(card.attributes, dtype=object)
        columns["attributes"] = np.fromiter((names[row].tolist() for row in present), object)
        columns["attribute_scores"] = np.fromiter(scores, object)
    return columns


def boxes_around(masks: Iterable[str], sizes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Each mask's extent, or its row of `boxes` if it is empty. `sizes` holds each one's image's width and height."""
    sized = zip(masks, sizes.tolist(), strict=True)
    extents, areas = rle.measure([rle.as_coco(mask, height, width) for mask, (width, height) in sized])
    return np.where(areas[:, None] > 0, extents, boxes)
