"""Run-length masks, handled on their runs so that no full-size mask is ever drawn.

A mask is COCO's compressed `counts` string: column-major run lengths that start with background.
Its size is its image's. Malformed input raises ValueError with the likely cause.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask


def as_coco(rle: str, height: int, width: int) -> dict[str, Any]:
    return {"size": [height, width], "counts": rle}


def from_counts(counts: np.ndarray, height: int, width: int) -> str:
    """Compress run lengths. They are checked here, because the native code trusts them."""
    if counts.sum() != height * width or counts.min() < 0 or counts.max() > height * width:
        raise ValueError(f"its RLE counts sum to {counts.sum()}, not to height {height} × width {width}")
    return _compress(counts, height, width)


def to_counts(rle: str) -> np.ndarray:
    """Expand a compressed string: base-32 digits, least significant first, with a continuation bit."""
    digits = np.frombuffer(rle.encode(), np.uint8).astype(np.int64) - 48
    if not digits.size or digits.min() < 0 or digits.max() > 63 or digits[-1] & 32:
        raise ValueError("its RLE counts are not a compressed COCO string")
    last = np.flatnonzero(digits < 32)
    first = np.concatenate([[0], last[:-1] + 1])
    lengths = last - first + 1
    places = np.arange(digits.size) - np.repeat(first, lengths)
    counts = np.add.reduceat((digits & 31) << (5 * places), first)
    sign_bits = (digits[last] >> 4) & 1  # the top bit of the last digit
    counts -= sign_bits << (5 * lengths)
    # From the fourth on, each count is stored as its difference from the one two before.
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def parse_runs(text: str, pixels: int) -> tuple[np.ndarray, np.ndarray]:
    """Kaggle's 1-based `start length …` pairs, as 0-based half-open starts and ends."""
    try:
        numbers = np.fromstring(text, dtype=np.int64, sep=" ")
    except ValueError:
        numbers = np.zeros(0, np.int64)
    if not numbers.size:
        raise ValueError(f"{text[:20]!r} is not pairs of whole numbers; is it a compressed COCO string?")
    if numbers.size % 2:
        raise ValueError(f"it has an odd count of numbers ({numbers.size}); was the cell cut short?")
    if numbers.min() < 1:
        if numbers.min() < 0:
            raise ValueError("it holds a negative number")
        if numbers[::2].min() == 0:
            raise ValueError("a run starts at 0, but pixels are numbered from 1; is the file 0-based?")
    starts = numbers[::2] - 1
    ends = starts + numbers[1::2]
    if numbers.max() > pixels or ends.max() > pixels:  # the first test holds where the sum overflows
        raise ValueError(f"a run passes the last of the image's {pixels} pixels; was the image resized?")
    return starts, ends


def from_runs(starts: np.ndarray, ends: np.ndarray, height: int, width: int) -> str:
    """The mask of 0-based, half-open, column-major runs, which may be unsorted, touching or overlapping."""
    counts = _run_counts(starts, ends, height * width)
    if counts.size > 2 and counts[1:-1].min() < 1:
        order = np.argsort(starts, kind="stable")
        order = order[ends[order] > starts[order]]
        starts = starts[order]
        ends = np.maximum.accumulate(ends[order])
        apart = np.ones(starts.size + 1, bool)
        apart[1:-1] = starts[1:] > ends[:-1]
        counts = _run_counts(starts[apart[:-1]], ends[apart[1:]], height * width)
    return _compress(counts if counts[-1] else counts[:-1], height, width)


def from_row_major_runs(starts: np.ndarray, ends: np.ndarray, height: int, width: int) -> str:
    """As `from_runs`, for runs that go along the rows: they are the transposed mask's column-major runs."""
    crop, top, left = to_crop(from_runs(starts, ends, width, height), width, height)
    return from_crop(crop.T, left, top, height, width)


def format_runs(rle: str) -> str:
    """The mask as Kaggle's 1-based, column-major `start length …` text."""
    counts = to_counts(rle)
    lengths = counts[1::2]
    starts = counts.cumsum()[::2][: lengths.size] + 1
    return " ".join(map(str, np.stack([starts, lengths], axis=1)[lengths > 0].ravel().tolist()))


def from_crop(crop: np.ndarray, left: int, top: int, height: int, width: int) -> str:
    """The mask that is the boolean `crop` at (left, top), and empty elsewhere."""
    framed = np.zeros((crop.shape[1], crop.shape[0] + 2), bool)
    framed[:, 1:-1] = crop.T
    columns, rows = np.nonzero(framed[:, 1:] != framed[:, :-1])
    edges = (columns + left) * height + rows + top
    return from_runs(edges[::2], edges[1::2], height, width)


def to_crop(rle: str, height: int, width: int) -> tuple[np.ndarray, int, int]:
    """The pixels inside the mask's box, and the box's left and top."""
    x1, y1, x2, y2 = _box(rle, height, width).astype(int).tolist()
    return sample(rle, height, np.arange(x1, x2), np.arange(y1, y2)), x1, y1


def from_polygons(rings: Sequence[np.ndarray], height: int, width: int) -> str:
    """The union of polygons, each an (n, 2) array of pixel coordinates, rasterised as COCO does."""
    if not all((np.abs(ring) <= 4 * max(height, width)).all() for ring in rings):
        raise ValueError("its polygon lies far outside the image")
    pieces = coco_mask.frPyObjects([ring.ravel().tolist() for ring in rings], height, width)
    return _text(coco_mask.merge(pieces))


def union(masks: Sequence[str], height: int, width: int) -> str:
    return _text(coco_mask.merge([as_coco(mask, height, width) for mask in masks]))


def without(mask: str, hole: str, height: int, width: int) -> str:
    crop, left, top = to_crop(mask, height, width)
    covered = sample(hole, height, left + np.arange(crop.shape[1]), top + np.arange(crop.shape[0]))
    return from_crop(crop & ~covered, left, top, height, width)


def measure(masks: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """The (n, 4) xyxy boxes and (n,) pixel counts of masks in COCO's form."""
    boxes = np.array(coco_mask.toBbox(masks), dtype=float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes, np.array(coco_mask.area(masks), dtype=float)


def sample(rle: str, height: int, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The mask's pixels at every pair of the given rows and columns, as a (rows, columns) boolean array."""
    # Column by column, the positions rise, which is the order that binary search likes best.
    positions = columns[:, None] * height + rows[None, :]
    run_idxs = np.searchsorted(to_counts(rle).cumsum(), positions, side="right")
    return (run_idxs & 1).astype(bool).T  # odd runs are foreground


def sample_window(rle: str, height: int, xyxy: Sequence[float], shape: tuple[int, int]) -> np.ndarray:
    """The part of the mask inside `xyxy`, resized to (rows, columns) by nearest pixel centre."""
    x1, y1, x2, y2 = xyxy
    rows = y1 + (np.arange(shape[0]) + 0.5) * (y2 - y1) / shape[0]
    columns = x1 + (np.arange(shape[1]) + 0.5) * (x2 - x1) / shape[1]
    return sample(rle, height, columns.astype(np.int64), rows.astype(np.int64))


def resize(rle: str, height: int, width: int, new_height: int, new_width: int) -> str:
    """The mask on an image of another size, by nearest pixel centre."""
    x1, y1, x2, y2 = _box(rle, height, width)
    rows = ((np.arange(new_height) + 0.5) * height / new_height).astype(np.int64)
    columns = ((np.arange(new_width) + 0.5) * width / new_width).astype(np.int64)
    top, bottom = np.searchsorted(rows, [y1, y2])
    left, right = np.searchsorted(columns, [x1, x2])
    return from_crop(sample(rle, height, columns[left:right], rows[top:bottom]), left, top, new_height, new_width)


def paste(probabilities: np.ndarray, xyxy: Sequence[float], height: int, width: int) -> str:
    """The mask where a small (rows, columns) map, stretched bilinearly over `xyxy`, is above one half."""

    def weights(start: float, end: float, cells: int, limit: int) -> tuple[np.ndarray, int]:
        """Along one axis: the (pixels, cells) interpolation weights, and the first of those pixels."""
        first = min(max(int(start), 0), limit)
        centres = np.arange(first, min(math.ceil(end), limit), dtype=np.float32) + 0.5
        positions = (centres - start) * (cells / max(end - start, 1e-6)) - 0.5
        return (1 - np.abs(positions[:, None] - np.arange(cells, dtype=np.float32))).clip(min=0), first

    rows, top = weights(xyxy[1], xyxy[3], probabilities.shape[0], height)
    columns, left = weights(xyxy[0], xyxy[2], probabilities.shape[1], width)
    return from_crop((columns @ probabilities.T @ rows.T > 0.5).T, left, top, height, width)


def _box(rle: str, height: int, width: int) -> np.ndarray:
    boxes, _ = measure([as_coco(rle, height, width)])
    return boxes[0]


def _run_counts(starts: np.ndarray, ends: np.ndarray, pixels: int) -> np.ndarray:
    edges = np.empty(2 * starts.size + 2, np.int64)
    edges[0] = 0
    edges[1:-1:2] = starts
    edges[2:-1:2] = ends
    edges[-1] = pixels
    return edges[1:] - edges[:-1]


def _compress(counts: np.ndarray, height: int, width: int) -> str:
    return _text(coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width))


def _text(mask: Any) -> str:
    return str(mask["counts"], "ascii")
