"""Embeddings of photos and of objects, each computed once."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detection_assets.datasets.images import image_file
from detection_assets.geometry.boxes import XYXY
from detection_assets.store.memos import Memo

_MARGIN = 0.1  # of a box's sides, around it


def of_objects(objects: pd.DataFrame, memo: Path) -> np.ndarray:
    """A vector for each row, which has a box and its image's columns."""
    boxes = objects[XYXY].to_numpy(float) / objects[["width", "height"] * 2].to_numpy(float)
    margins = _MARGIN * (boxes[:, 2:] - boxes[:, :2])
    return _embedded(objects, boxes + np.hstack([-margins, margins]), memo, side=96, photo_size=1024)


def of_photos(images: pd.DataFrame, memo: Path) -> np.ndarray:
    return _embedded(images, np.tile([0.0, 0, 1, 1], (len(images), 1)), memo, side=160, photo_size=320)


def _embedded(rows: pd.DataFrame, windows: np.ndarray, memo: Path, side: int, photo_size: int) -> np.ndarray:
    """Centred and of length 1, so that a product of two is their cosine."""

    def compute(new: list[int]) -> list[bytes]:
        from detection_assets.inference import embedding

        by_photo: dict[Any, list[int]] = {}
        for position, row in zip(new, rows.iloc[new].itertuples(), strict=True):
            by_photo.setdefault(image_file(row), []).append(position)
        vectors = embedding.embed([(file, windows[own]) for file, own in by_photo.items()], side, photo_size)
        by_position = dict(zip((position for own in by_photo.values() for position in own), vectors, strict=True))
        return [by_position[position].tobytes() for position in new]

    keys = [f"{photo} {window}" for photo, window in zip(rows.content_hash, windows.tolist(), strict=True)]
    held = Memo(memo, bytes).map_batch(compute, {key: position for position, key in enumerate(keys)})
    vectors = np.stack([np.frombuffer(held[key], np.float16) for key in keys]).astype(np.float32)
    vectors -= vectors.mean(axis=0)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)
