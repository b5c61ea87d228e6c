"""A mask as polygons, for pages and for formats that hold nothing else."""

from collections import defaultdict

import numpy as np

from detection_assets.geometry import rle

Point = tuple[int, int]  # x, y

# A pixel's sides, clockwise, as offsets from it: (the neighbour beyond, start corner, end corner).
_SIDES = (
    ((0, -1), (0, 0), (1, 0)),  # top
    ((1, 0), (1, 0), (1, 1)),  # right
    ((0, 1), (1, 1), (0, 1)),  # bottom
    ((-1, 0), (0, 1), (0, 0)),  # left
)


def outline(mask: str, height: int, width: int) -> np.ndarray:
    """(n, 2) corners along the pixels' edges, which fill to exactly the mask by the even-odd rule.

    Holes and separate pieces are joined by bridges that are walked there and back, and so enclose nothing.
    """
    crop, left, top = rle.to_crop(mask, height, width)
    borders = _rings(np.pad(crop, 1))
    points: list[Point] = []
    for ring in borders:
        home = borders[0][0]
        elbow = (ring[0][0], home[1])  # bridges follow the pixel grid, where rasterisers do not round
        points += [elbow, *ring, ring[0], elbow, home] if points else [*ring, home]
    return np.array(points[:-1] if len(borders) == 1 else points) + np.array([left - 1, top - 1])


def rings(mask: str, height: int, width: int) -> list[np.ndarray]:
    """The (n, 2) corners of each piece and hole."""
    crop, left, top = rle.to_crop(mask, height, width)
    return [np.add(ring, [left - 1, top - 1]) for ring in _rings(np.pad(crop, 1))]


def _rings(pixels: np.ndarray) -> list[list[Point]]:
    """The closed borders of a padded mask, by their corners."""
    onward: dict[Point, list[Point]] = defaultdict(list)
    for (dx, dy), start, end in _SIDES:  # a side is part of a border where it faces background
        rows, columns = np.nonzero(pixels & ~np.roll(pixels, (-dy, -dx), axis=(0, 1)))
        for x, y in zip(columns.tolist(), rows.tolist(), strict=True):
            onward[x + start[0], y + start[1]].append((x + end[0], y + end[1]))
    found = []
    for first in list(onward):
        path = [first]
        while onward[path[-1]]:
            path.append(onward[path[-1]].pop())
        if len(path) > 1:
            steps = np.diff(path, axis=0)
            turns = (steps != np.roll(steps, 1, axis=0)).any(axis=1)
            found.append([point for point, turn in zip(path, turns, strict=False) if turn])
    return found
