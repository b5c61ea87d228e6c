"""The cell-grid targets of a training split, as they are stored. Reading them needs no PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from detection_assets.store.tables import read_table


@dataclass(frozen=True)
class CellGrid:
    """What each cell is taught before augmentation. The arrays are memory-mapped, with a row for each of `views`."""

    views: pd.DataFrame  # each image or tile: its `content_hash`, its window, and its number of `objects`
    values: np.ndarray  # (views, …), in the kind's own encoding
    owners: np.ndarray  # (views, cells): the object that each cell learns, as a row of `boxes(view)`, or -1
    cell_boxes: np.ndarray  # (cells, 4) xyxy, in input pixels
    all_boxes: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """From a `targets` folder. None for a kind that has no grid."""
        if not (folder / "cells.npy").exists():
            return None
        return cls(
            views=read_table(folder / "views.parquet"),
            values=np.load(folder / "cells.npy", mmap_mode="r"),
            owners=np.load(folder / "cell_owners.npy", mmap_mode="r"),
            cell_boxes=np.load(folder / "cell_boxes.npy"),
            all_boxes=np.load(folder / "boxes.npy", mmap_mode="r"),
        )

    def boxes(self, view: int) -> np.ndarray:
        """One view's objects: (objects, 4) xyxy, in input pixels."""
        start = self.views.objects[:view].sum()
        return self.all_boxes[start : start + self.views.objects[view]]
