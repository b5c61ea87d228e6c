"""Finding the same picture twice, even re-encoded, in time that grows with the number of images."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageChops

from detection_assets.datasets.images import UnreadableImage, inspect_image, load_image

Pairs = list[tuple[int, int]]

_SIDE = 32
_BANDS, _BAND_BITS, _NEIGHBOURS = 12, 16, 6


def thumbnail(path: str) -> bytes:
    """The picture as 32×32 RGB bytes, or none if it cannot be decoded."""
    try:
        pixels, _ = load_image(path, 3 * _SIDE)
    except UnreadableImage:
        return b""
    return Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BOX).tobytes()


def similar_pairs(thumbnails: Sequence[bytes]) -> tuple[Pairs, Pairs]:
    """Pairs of positions whose thumbnails match, and pairs that are nearly the same."""
    same: Pairs = []
    near: Pairs = []
    pairs = _candidates(thumbnails)
    for start in range(0, len(pairs), 2048):
        batch = pairs[start : start + 2048]
        first, second = (_pixels([thumbnails[row] for row in side]) for side in batch.T)
        # JPEG keeps brightness far better than colour, so colour is compared on a coarser grid.
        difference = first - second
        colour = difference.reshape(-1, 4, _SIDE // 4, 4, _SIDE // 4, 3).mean(axis=(2, 4))
        close = (np.abs(_grey(difference)).max(axis=1) <= 10) & (np.abs(_grey(difference)).mean(axis=1) <= 2)
        close &= np.abs(colour).max(axis=(1, 2, 3)) <= 8
        correlation = (_standardised(_grey(first)) * _standardised(_grey(second))).mean(axis=1)
        is_same = close & (correlation > 0.99)
        same += map(tuple, batch[is_same].tolist())
        near += map(tuple, batch[~is_same & (correlation > 0.97)].tolist())
    return same, near


def same_in_detail(paths: Sequence[str], pairs: Pairs) -> list[bool]:
    """A closer look at pairs whose thumbnails match: a fixed camera's frames differ only in a small object."""

    @lru_cache(maxsize=1024)
    def grey(row: int, longest: int) -> Image.Image:
        return Image.fromarray(load_image(paths[row], longest)[0]).convert("L")

    def agree(first: int, second: int) -> bool:
        sizes = [inspect_image(paths[row]) for row in (first, second)]
        # At least 3×3 pixels go into each one that is compared, which averages JPEG's noise away.
        longest = max(1, min(320, *(max(size["width"], size["height"]) // 3 for size in sizes)))
        one, other = grey(first, longest), grey(second, longest)
        return np.asarray(ImageChops.difference(one, other.resize(one.size))).max() <= 24

    return [agree(*pair) for pair in pairs]


def _candidates(thumbnails: Sequence[bytes]) -> np.ndarray:
    """Pairs that share a band of their hashes and most other bits. A hash is the signs of low frequencies."""
    cosines = np.cos(np.pi * np.outer(np.arange(14), np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
    chosen = np.random.default_rng(0).permutation(np.arange(1, 14 * 14))[: _BANDS * _BAND_BITS]
    hashes = np.zeros((len(thumbnails), _BANDS), np.uint16)
    for start in range(0, len(thumbnails), 2048):
        grey = _grey(_pixels(thumbnails[start : start + 2048])).reshape(-1, _SIDE, _SIDE)
        signs = (cosines @ grey @ cosines.T).reshape(len(grey), -1)[:, chosen] > 0
        hashes[start : start + 2048] = np.packbits(np.ascontiguousarray(signs), axis=1).view(np.uint16)
    found = [np.zeros((0, 2), np.int64)]
    for band in range(_BANDS):
        order = np.lexsort((hashes[:, band - 1], hashes[:, band]))
        for gap in range(1, _NEIGHBOURS + 1):
            first, second = order[:-gap], order[gap:]
            alike = hashes[first, band] == hashes[second, band]
            first, second = first[alike], second[alike]
            alike = np.bitwise_count(hashes[first] ^ hashes[second]).sum(axis=1) <= _BANDS * _BAND_BITS // 4
            found.append(np.stack([first[alike], second[alike]], axis=1))
    return np.unique(np.sort(np.concatenate(found), axis=1), axis=0)


def _pixels(thumbnails: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, _SIDE * _SIDE, 3).astype(np.float32)


def _grey(pixels: np.ndarray) -> np.ndarray:
    return pixels @ np.array([0.299, 0.587, 0.114], np.float32)


def _standardised(grey: np.ndarray) -> np.ndarray:
    return (grey - grey.mean(axis=1, keepdims=True)) / (grey.std(axis=1, keepdims=True) + 1e-3)
