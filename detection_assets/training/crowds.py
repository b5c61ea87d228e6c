"""Hiding crowds from training, so that the objects in them are not learnt as background.

A crowd is painted in the padding's grey. That works for every kind's loss, and follows any augmentation.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.settings.card import PAD_VALUE
from detection_assets.store.tables import read_table, write_table

_FILE = "crowds.parquet"


def crowd_masks(views: pd.DataFrame, instances: pd.DataFrame) -> list[str | None]:
    """For each view: an RLE of the pixels to hide, if its image has crowds."""
    crowded = instances[instances.image_id.isin(instances.image_id[instances.is_crowd])]
    by_image = dict(list(crowded.groupby("image_id")))
    return [
        rle.from_crop(_hidden(view, by_image[view.image_id]), 0, 0, view.rows, view.columns)
        if view.image_id in by_image
        else None
        for view in views.itertuples()
    ]


def write_crowds(masks: pd.Series, folder: Path) -> None:
    write_table(folder / _FILE, pd.DataFrame({"view": range(len(masks)), "rle": masks.array}).dropna())


def read_crowds(folder: Path) -> dict[int, str]:
    return dict(read_table(folder / _FILE).itertuples(index=False))


def paint_over(pixels: np.ndarray, mask: str) -> None:
    """In place. `pixels` are a view's, (rows, columns, 3)."""
    crop, left, top = rle.to_crop(mask, *pixels.shape[:2])
    pixels[top : top + crop.shape[0], left : left + crop.shape[1]][crop] = PAD_VALUE


def _hidden(view: Any, instances: pd.DataFrame) -> np.ndarray:
    """(rows, columns): the crowds' masks or boxes, less the boxes of the objects that are labelled among them."""
    window = (view.left, view.top, view.right, view.bottom)
    hidden = np.zeros((view.rows, view.columns), bool)
    for crowd in instances[instances.is_crowd].itertuples():
        if isinstance(crowd.rle, str):
            hidden |= rle.sample_window(crowd.rle, view.height, window, (view.rows, view.columns))
        else:
            hidden[_covered([getattr(crowd, name) for name in XYXY], view)] = True
    for box in instances.loc[~instances.is_crowd, XYXY].to_numpy().tolist():
        hidden[_covered(box, view)] = False
    return hidden


def _covered(xyxy: list[float], view: Any) -> tuple[slice, slice]:
    """The view's rows and columns that a box in the image touches."""

    def span(low: float, high: float, start: int, end: int, pixels: int) -> slice:
        scale = pixels / (end - start)
        return slice(max(math.floor((low - start) * scale), 0), max(math.ceil((high - start) * scale), 0))

    x1, y1, x2, y2 = xyxy
    return span(y1, y2, view.top, view.bottom, view.rows), span(x1, x2, view.left, view.right, view.columns)
