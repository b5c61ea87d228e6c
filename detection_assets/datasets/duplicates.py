"""Knowing a picture again after it is re-encoded, resized, flipped or turned, in time that grows with their number."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageChops

from detection_assets.cores import usable_cores
from detection_assets.datasets.images import ImageFile, UnreadableImage, inspect_image, load_image
from detection_assets.store.memos import in_threads
from detection_assets.store.spilling import Records

_SIDE = 32  # of a signature's grey levels
_COLOUR_SIDE = 4  # JPEG keeps brightness far better than colour, so colour is compared on a coarser grid
_ORIENTATIONS = 8  # four turns, each also mirrored; 0 is as it stands
_BATCH = 256  # of signatures, whose arrays then stay in the processor's cache

# The hash by which near-duplicates are found
_FREQUENCIES = 14  # across and down
_BANDS = 12
_BAND_BITS = 16
_NEIGHBOURS = 6

_QUERIES = 50_000  # of outlines, at once
_OUTLINE_RADIUS = 0.1  # copies' outlines lie well within this
_ENCODING_NOISE = 3  # the grey levels by which re-encoding moves a signature


class Match(NamedTuple):
    """Two positions in a list of signatures."""

    first: int
    second: int
    orientation: int = 0  # in which the second fits the first

    @property
    def exif_orientation(self) -> int:
        return (1, 8, 3, 6, 2, 5, 4, 7)[self.orientation]


class Signatures(NamedTuple):
    """Of the photos that can be decoded."""

    hashes: pd.Series  # of their files' contents
    values: Records


class _Candidate(NamedTuple):
    squared_error: float
    difference: float
    match: Match
    alike: bool


class _Sketches(NamedTuple):
    """What candidates are found by, with a row for each picture."""

    hashes: np.ndarray  # the signs of its low frequencies, in bands
    outlines: np.ndarray


class _Likeness(NamedTuple):
    """Arrays with a value for each pair, in its best orientation."""

    orientation: np.ndarray
    worst_difference: np.ndarray  # in grey levels
    squared_error: np.ndarray
    correlation: np.ndarray
    same_colours: np.ndarray
    same: np.ndarray


def signature(file: ImageFile) -> bytes:
    """The picture's 32×32 grey levels and 4×4 colours, or no bytes if it cannot be decoded."""
    try:
        pixels, _ = load_image(file, 4 * _SIDE)
    except UnreadableImage:
        return b""
    return signature_of(Image.fromarray(pixels))


def signature_of(picture: Image.Image) -> bytes:
    # Not the box filter: Pillow's is lopsided unless it shrinks by a whole number, so a flipped copy would differ.
    thumbnail = picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return thumbnail.convert("L").tobytes() + thumbnail.reduce(_SIDE // _COLOUR_SIDE).tobytes()


def similar_pairs(signatures: Sequence[bytes]) -> tuple[list[Match], list[Match]]:
    """The pairs whose signatures match, and those that are nearly the same."""
    hashes, outlines = _sketches(signatures)
    candidates = np.concatenate([_hash_neighbours(hashes), _outline_neighbours(outlines, outlines, count=4)])
    candidates = np.unique(np.sort(candidates[candidates[:, 0] != candidates[:, 1]], axis=1), axis=0)
    same: list[Match] = []
    near: list[Match] = []
    for pairs, likeness in _compared(signatures, signatures, candidates):
        matches = np.column_stack([pairs, likeness.orientation])
        same += map(Match._make, matches[likeness.same].tolist())
        near += map(Match._make, matches[~likeness.same & (likeness.correlation > 0.97)].tolist())
    return same, near


def same_in_detail(files: Sequence[ImageFile] | Mapping[int, ImageFile], matches: Sequence[Match]) -> list[bool]:
    """A closer look at pairs whose signatures match: a fixed camera's frames differ only in a small object."""

    @lru_cache(maxsize=1024)
    def longer_side(row: int) -> int:
        header = inspect_image(files[row])
        return max(header.width, header.height)

    @lru_cache(maxsize=1024)
    def pixels(row: int, longest: int) -> np.ndarray:
        return load_image(files[row], longest)[0]

    def agree(match: Match) -> bool:
        # At least 3×3 pixels go into each one that is compared, which averages JPEG's noise away.
        longest = max(1, min(320, longer_side(match.first) // 3, longer_side(match.second) // 3))
        first = Image.fromarray(pixels(match.first, longest))
        second = Image.fromarray(_oriented(pixels(match.second, longest)[None], match.orientation)[0]).resize(
            first.size
        )
        return (
            _worst_difference(first.convert("L"), second.convert("L")) <= 24
            and _worst_difference(first.reduce(2), second.reduce(2)) <= 40
        )

    return in_threads(agree, matches)


def closest_matches(new: Sequence[bytes], old: Sequence[bytes], pictures: Sequence[Hashable] = ()) -> list[Match]:
    """Pairs of a position in `new` and the one in `old` that holds its picture. No picture is matched twice.

    A match must be as close as re-encoding leaves it, or else much closer than any other picture. `pictures` says
    which of `old` are one picture; by default none are.
    """
    pictures = pictures or range(len(old))
    candidates = defaultdict(list)
    for pairs, likeness in _compared(
        new, old, _outline_neighbours(_sketches(new).outlines, _sketches(old).outlines, count=32)
    ):
        # In a nearly blank picture, such as a calm sea, rounding alone spoils the correlation.
        faintly_alike = likeness.same_colours & (likeness.worst_difference <= _ENCODING_NOISE)
        alike = likeness.same | faintly_alike | (likeness.correlation > 0.98)
        matches = map(Match._make, np.column_stack([pairs, likeness.orientation]).tolist())
        errors = likeness.squared_error.tolist()
        for candidate in map(_Candidate, errors, likeness.worst_difference.tolist(), matches, alike.tolist()):
            candidates[candidate.match.first].append(candidate)
    clear = []
    for ranked in map(sorted, candidates.values()):
        best = ranked[0]
        rivals = (other.difference for other in ranked if pictures[other.match.second] != pictures[best.match.second])
        if best.alike and best.difference <= max(_ENCODING_NOISE, min(rivals, default=np.inf) / 2):
            clear.append(best)
    by_picture: dict[Hashable, Match] = {}
    for candidate in sorted(clear):
        by_picture.setdefault(pictures[candidate.match.second], candidate.match)
    return sorted(by_picture.values())


def _worst_difference(first: Image.Image, second: Image.Image) -> int:
    return int(np.asarray(ImageChops.difference(first, second)).max())


def _compared(
    firsts: Sequence[bytes], seconds: Sequence[bytes], pairs: np.ndarray
) -> Iterator[tuple[np.ndarray, _Likeness]]:
    """Each batch of (position in `firsts`, position in `seconds`) pairs, with its likeness."""
    for start in range(0, len(pairs), _BATCH):
        batch = pairs[start : start + _BATCH]
        first_grey, first_colour = _unpacked([firsts[row] for row in batch[:, 0]])
        second_grey, second_colour = _unpacked([seconds[row] for row in batch[:, 1]])
        first_unit = _standardised(first_grey)
        second_unit = _standardised(second_grey)
        correlations = np.stack(
            [np.einsum("nyx,nyx->n", first_unit, _oriented(second_unit, turn)) for turn in range(_ORIENTATIONS)]
        )
        orientation = correlations.argmax(axis=0)
        for turn in range(1, _ORIENTATIONS):
            turned = orientation == turn
            second_grey[turned] = _oriented(second_grey[turned], turn)
            second_colour[turned] = _oriented(second_colour[turned], turn)
        correlation = correlations.max(axis=0) / _SIDE**2
        difference = np.abs(first_grey - second_grey)
        worst = difference.max(axis=(1, 2))
        squared_error = (first_grey - second_grey).var(axis=(1, 2))  # JPEG can shift a plain area as a whole
        same_colours = np.abs(first_colour - second_colour).max(axis=(1, 2, 3)) <= 8
        same = same_colours & (worst <= 10) & (difference.mean(axis=(1, 2)) <= 2) & (correlation > 0.99)
        yield batch, _Likeness(orientation, worst, squared_error, correlation, same_colours, same)


def _sketches(signatures: Sequence[bytes]) -> _Sketches:
    cosines = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    chosen = np.random.default_rng(0).permutation(np.arange(1, _FREQUENCIES**2))[: _BANDS * _BAND_BITS]
    sketches = _Sketches(np.empty((len(signatures), _BANDS), np.uint16), np.empty((len(signatures), 6 * 6 + 3)))
    for start in range(0, len(signatures), _BATCH):
        rows = slice(start, start + _BATCH)
        grey, colour = _unpacked(signatures[rows])
        # The start of each standardised picture's cosine transform, of length 1 at most
        frequencies = cosines @ _standardised(grey, _ENCODING_NOISE) @ cosines.T / _SIDE
        signs = frequencies.reshape(len(grey), -1).take(chosen, axis=1) > 0
        sketches.hashes[rows] = np.packbits(signs, axis=1).view(np.uint16)
        sketches.outlines[rows] = _outlines(frequencies[:, :6, :6], colour)
    return sketches


def _outlines(frequencies: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """A short vector for each picture that no flip or turn changes: its coarsest shapes, and its mean colour.

    A flip changes only the signs of frequencies, and a turn swaps those across with those down.
    """
    strengths = np.abs(frequencies)
    swapped = strengths.transpose(0, 2, 1)
    outlines = np.where(np.tri(6, dtype=bool), np.maximum(strengths, swapped), np.minimum(strengths, swapped))
    # Nearly blank pictures have little else to tell them apart.
    return np.hstack([outlines.reshape(len(colour), -1), colour.mean(axis=(1, 2)) / 128])


def _hash_neighbours(hashes: np.ndarray) -> np.ndarray:
    """Pairs that share a band of their hashes and most other bits."""
    pairs = [np.zeros((0, 2), np.int64)]
    for band in range(_BANDS):
        order = np.lexsort((hashes[:, band - 1], hashes[:, band]))
        ordered = hashes[order]
        words = np.ascontiguousarray(ordered.view(np.uint64).T)
        for gap in range(1, _NEIGHBOURS + 1):
            differing_bits = np.bitwise_count(words[:, :-gap] ^ words[:, gap:]).sum(axis=0, dtype=np.uint8)
            close = np.flatnonzero(differing_bits <= _BANDS * _BAND_BITS // 4)
            close = close[ordered[close, band] == ordered[close + gap, band]]
            pairs.append(np.stack([order[close], order[close + gap]], axis=1))
    return np.concatenate(pairs)


def _outline_neighbours(queries: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    """Pairs of each query and up to `count` outlines that are nearly its own."""
    from scipy.spatial import KDTree

    tree = KDTree(among)
    order = tree.indices if queries is among else np.arange(len(queries))  # neighbours in turn share the cache
    pairs = [np.zeros((0, 2), np.int64)]
    for start in range(0, len(order), _QUERIES):
        own = order[start : start + _QUERIES]
        # The search is approximate. It is sure to find what lies within a third of the radius, as copies do.
        distances, nearest = tree.query(
            queries[own], count, eps=2, distance_upper_bound=_OUTLINE_RADIUS, workers=usable_cores()
        )
        rows, ranks = np.nonzero(np.isfinite(distances))
        pairs.append(np.stack([own[rows], nearest[rows, ranks]], axis=1))
    return np.concatenate(pairs)


def _unpacked(signatures: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Grey levels (n, 32, 32), and colours (n, 4, 4, 3)."""
    values = np.frombuffer(b"".join(signatures), np.uint8).reshape(len(signatures), -1).astype(np.float32)
    grey = values[:, : _SIDE**2].reshape(-1, _SIDE, _SIDE)
    colour = values[:, _SIDE**2 :].reshape(-1, _COLOUR_SIDE, _COLOUR_SIDE, 3)
    return grey, colour


def _oriented(pictures: np.ndarray, orientation: int) -> np.ndarray:
    """(n, rows, columns, …) pictures in one of the eight orientations."""
    mirrored, turns = divmod(orientation, 4)
    return np.rot90(pictures[:, :, ::-1] if mirrored else pictures, turns, axes=(1, 2))


def _standardised(grey: np.ndarray, least_contrast: float = 1e-3) -> np.ndarray:
    centred = grey - grey.mean(axis=(1, 2), keepdims=True)
    contrast = np.sqrt(np.einsum("nyx,nyx->n", centred, centred)) / _SIDE  # `std` would copy them twice more
    centred /= np.maximum(contrast, least_contrast)[:, None, None]
    return centred
