"""From resized images to rows of detections in original pixels, whichever engine runs the network."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.images import ImageFile, load_views
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.geometry.framing import Framing, Window
from detection_assets.inference.fusion import stitch
from detection_assets.models.detections import Detections
from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.store.memos import in_threads

Engine = Callable[[np.ndarray], Detections[np.ndarray]]  # takes (batch, height, width, 3) uint8 images

_BATCH_PIXELS = 1 << 20


class Picture(NamedTuple):
    image_id: str
    pixels: np.ndarray  # resized for the model
    size: tuple[int, int]  # the original width and height
    window: Window  # the part of the original that the pixels show


def load_pictures(ids: Sequence[str], files: Sequence[ImageFile], framing: Framing) -> Iterator[list[Picture]]:
    """Every view of the images, a few dozen images at a time, decoded on every core."""
    step = 4 if framing.tile else 64
    for start in range(0, len(files), step):
        loaded = in_threads(lambda file: load_views(file, framing), files[start : start + step])
        yield [
            Picture(image_id, pixels, size, window)
            for image_id, (views, size) in zip(ids[start : start + step], loaded, strict=True)
            for pixels, window in views
        ]


def detect(
    card: ModelCard, engine: Engine, pictures: Sequence[Picture], thresholds: Mapping[str, float] | None = None
) -> pd.DataFrame:
    """Detections with the columns of the `predictions` view, and `attribute_scores` where the model has attributes.

    Only images of one shape share a batch, so that padding never makes a result depend on its neighbours.
    """
    by_shape = defaultdict(list)
    for position, picture in enumerate(pictures):
        by_shape[card.input_shape(*picture.pixels.shape[:2])].append(position)
    floors = np.array([(thresholds or {}).get(name, 0.0) for name in card.classes])
    tables = []
    sources = []  # each row's place in `pictures`
    for shape, positions in by_shape.items():
        batch_size = max(1, _BATCH_PIXELS // (shape[0] * shape[1])) if card.batches_images else 1
        for start in range(0, len(positions), batch_size):
            batch_positions = np.array(positions[start : start + batch_size])
            batch = [pictures[position] for position in batch_positions]
            detections, cut = _in_original_pixels(card, engine(_padded(batch, shape)), batch, floors)
            table = _table(card, detections, batch)
            tables.append(table.assign(cut=cut) if card.tile else table)
            sources.append(batch_positions[detections.image])
    source = np.concatenate(sources)
    table = tables[0]
    if len(tables) > 1:
        order = np.argsort(source, kind="stable")
        table = pd.concat(tables, ignore_index=True).take(order).reset_index(drop=True)
        source = source[order]
    return stitch(table.assign(source=source), card.max_detections) if card.tile else table


def _padded(pictures: Sequence[Picture], shape: tuple[int, int]) -> np.ndarray:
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


def _table(card: ModelCard, detections: Detections[np.ndarray], pictures: Sequence[Picture]) -> pd.DataFrame:
    count = len(detections.image)
    masks: list[str | None] = [None] * count
    if detections.mask is not None and detections.mask_window is not None:
        places = zip(detections.mask, detections.mask_window.tolist(), detections.image.tolist(), strict=True)
        masks = [rle.paste(mask, window, *pictures[image].size[::-1]) for mask, window, image in places]
    columns = {
        "image_id": pd.array([picture.image_id for picture in pictures], dtype=str).take(detections.image),
        "class_name": pd.array(card.classes, dtype=str).take(detections.label),
        "score": detections.score.astype(float),
        **dict(zip(XYXY, detections.box.T, strict=True)),
        "attributes": np.fromiter([[]] * count, object),
        "rle": pd.array(masks, dtype=str),
    }
    if detections.attributes is not None:
        has_attributes = np.isin(card.classes, card.classes_with_attributes)[detections.label, None]
        scores = np.where(has_attributes, detections.attributes, 0)
        present = scores >= (card.attribute_thresholds or 0.5)
        names = np.array(card.attributes, dtype=object)
        columns["attributes"] = np.fromiter((names[row].tolist() for row in present), object)
        columns["attribute_scores"] = np.fromiter(scores, object)
    table = pd.DataFrame(columns, copy=False)
    if card.boxes_from_masks and detections.mask is not None:
        return fit_boxes_to_masks(table, np.array([picture.size for picture in pictures])[detections.image])
    return table


def fit_boxes_to_masks(detections: pd.DataFrame, sizes: np.ndarray) -> pd.DataFrame:
    """Each box becomes its mask's extent, unless that is empty. `sizes` holds each row's image's width and height."""
    masks = zip(detections.rle, sizes.tolist(), strict=True)
    extents, areas = rle.measure([rle.as_coco(mask, height, width) for mask, (width, height) in masks])
    boxes = np.where(areas[:, None] > 0, extents, detections[XYXY].to_numpy(float))
    return detections.assign(**dict(zip(XYXY, boxes.T, strict=True)))
