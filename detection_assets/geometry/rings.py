"""Drawn shapes as rings: (n, 2) arrays of x and y. Angles are in degrees, clockwise on the screen."""

import math
from collections.abc import Sequence

import numpy as np

Box = tuple[float, float, float, float]  # xyxy


def rotated(ring: np.ndarray, degrees: float, pivot: Sequence[float]) -> np.ndarray:
    cos = round(math.cos(math.radians(degrees)), 12)  # so that a quarter turn is exact
    sin = round(math.sin(math.radians(degrees)), 12)
    return (ring - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot


def envelope(ring: np.ndarray) -> Box:
    xs, ys = ring.T.tolist()  # for a box's few points, several times as fast as NumPy's own
    return min(xs), min(ys), max(xs), max(ys)


def rectangle(xyxy: Sequence[float]) -> np.ndarray:
    x1, y1, x2, y2 = xyxy
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], float)


def are_convex(rings: np.ndarray) -> np.ndarray:
    """For (rings, n, 2): whether each turns the same way at every corner."""
    sides = np.roll(rings, -1, axis=1) - rings
    following = np.roll(sides, -1, axis=1)
    turns = sides[..., 0] * following[..., 1] - sides[..., 1] * following[..., 0]
    return (turns >= 0).all(axis=1) | (turns <= 0).all(axis=1)


def rotated_envelope(xyxy: Sequence[float], degrees: float, pivot: Sequence[float] | None = None) -> Box:
    """Of a box that is turned about `pivot`, by default its centre."""
    x1, y1, x2, y2 = xyxy
    corners = rectangle(xyxy)
    return envelope(rotated(corners, degrees, pivot or ((x1 + x2) / 2, (y1 + y2) / 2)) if degrees else corners)


def ellipse(centre: Sequence[float], radii: Sequence[float], degrees: float = 0) -> np.ndarray:
    """Its sides stray less than half a pixel from the curve, up to a radius of 1,500."""
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return rotated(np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii + centre, degrees, centre)
