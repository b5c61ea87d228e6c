"""From an image as it is stored to the same image upright, by its EXIF orientation, 1 to 8."""

import numpy as np

from detection_assets.geometry import rle

_MIRRORS_X = (2, 3, 7, 8)
_MIRRORS_Y = (3, 4, 6, 7)
FIRST_TRANSPOSING = 5  # these also swap the axes, after any mirroring
UNDONE_BY = {1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 8, 7: 7, 8: 6}


def turn_box(xyxy: np.ndarray, orientation: int, height: int, width: int) -> np.ndarray:
    """`height` and `width` are the stored image's."""
    x1, y1, x2, y2 = xyxy
    if orientation in _MIRRORS_X:
        x1, x2 = width - x2, width - x1
    if orientation in _MIRRORS_Y:
        y1, y2 = height - y2, height - y1
    return np.array([y1, x1, y2, x2] if orientation >= FIRST_TRANSPOSING else [x1, y1, x2, y2])


def turn_mask(mask: str, orientation: int, height: int, width: int) -> str:
    crop, left, top = rle.to_crop(mask, height, width)
    window = np.array([left, top, left + crop.shape[1], top + crop.shape[0]])
    left, top, _, _ = turn_box(window, orientation, height, width)
    if orientation in _MIRRORS_X:
        crop = crop[:, ::-1]
    if orientation in _MIRRORS_Y:
        crop = crop[::-1]
    if orientation >= FIRST_TRANSPOSING:
        return rle.from_crop(crop.T, left, top, width, height)
    return rle.from_crop(crop, left, top, height, width)
