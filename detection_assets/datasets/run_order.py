"""Telling row-major runs from column-major ones, which no RLE file states."""

import contextlib
from collections.abc import Iterable

import numpy as np

from detection_assets.geometry import rle


def plainly_row_major(masks: Iterable[tuple[str, int, int]]) -> bool:
    """Whether (runs, height, width) masks hold together when read by rows, and fall apart by columns.

    Square images give no evidence, since a transposed mask is as solid as the true one.
    """
    by_columns = by_rows = runs = 0
    for text, height, width in masks:
        with contextlib.suppress(ValueError):
            starts, ends = map(np.sort, rle.parse_runs(text, height * width))
            if height != width and starts.size > 2:
                by_columns += _continued(starts, ends, height)
                by_rows += _continued(starts, ends, width)
                runs += starts.size - 1
    return runs >= 8 and by_rows > 0.8 * runs and by_columns < 0.5 * runs


def _continued(starts: np.ndarray, ends: np.ndarray, line_length: int) -> int:
    """How many runs have their middle covered by another in the next line. `starts` and `ends` must be sorted."""
    beside = (starts + ends - 1) // 2 + line_length
    covering = np.searchsorted(starts, beside, side="right") - 1
    return int((ends[covering] > beside).sum())
