"""Rows of the `metrics` table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class MetricRow(NamedTuple):
    metric: str
    class_name: str | None  # None: the mean over classes
    iou: float | None  # None: the mean over thresholds
    value: float


def tabulate(metric: str, values: np.ndarray, ious: Sequence[float], classes: Sequence[str]) -> Iterator[MetricRow]:
    """An (IoU, class) array with its means. A class that is NaN was not measured, and gives no rows."""
    measured = ~np.isnan(values).any(axis=0)
    if not measured.any():
        return
    columns = [(name, column) for name, column, kept in zip(classes, values.T, measured, strict=True) if kept]
    class_mean = values[:, measured].mean(axis=1)
    for name, column in [(None, class_mean), *columns]:
        yield MetricRow(metric, name, None, float(column.mean()))
        for iou, value in zip(ious, column, strict=True):
            yield MetricRow(metric, name, iou, float(value))
