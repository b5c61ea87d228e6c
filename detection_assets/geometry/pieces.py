"""A mask's connected pieces. Pixels that touch at a corner are connected."""

import numpy as np

from detection_assets.geometry import rle


def pieces(mask: str, height: int, width: int, limit: int) -> list[str]:
    """Raises ValueError if there are more than `limit`."""
    from scipy import ndimage

    numbers, left, top = _numbered(mask, height, width)
    if numbers.max(initial=0) > limit:
        raise ValueError(f"it has over {limit:,} separate pieces")
    return [
        rle.from_crop(numbers[rows, columns] == number, left + columns.start, top + rows.start, height, width)
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbers), 1)
    ]


def piece_areas(mask: str, height: int, width: int) -> np.ndarray:
    return np.bincount(_numbered(mask, height, width)[0].ravel())[1:]


def _numbered(mask: str, height: int, width: int) -> tuple[np.ndarray, int, int]:
    """The mask's box with each piece's number, from 1; and the box's left and top."""
    from scipy import ndimage

    crop, left, top = rle.to_crop(mask, height, width)
    return ndimage.label(crop, structure=np.ones((3, 3)))[0], left, top
