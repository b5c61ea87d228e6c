"""Boxes are `x1, y1, x2, y2`: 0-based, half-open pixels."""

import math

import numpy as np

XYXY = ["x1", "y1", "x2", "y2"]
COCO_IOUS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95)


def box_area(xyxy: np.ndarray) -> np.ndarray:
    """The areas of (…, 4) boxes, which must have x1 ≤ x2 and y1 ≤ y2."""
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def box_iou(first: np.ndarray, second: np.ndarray, of_first: np.ndarray | bool = False) -> np.ndarray:
    """IoU of (…, 4) boxes that broadcast, 0 for empty ones.

    Where `of_first`, the overlap is a share of `first` alone, as COCO measures a detection against a crowd.
    """
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    overlap = sides.clip(min=0).prod(axis=-1)
    union = np.where(of_first, box_area(first), box_area(first) + box_area(second) - overlap)
    return np.divide(overlap, union, out=np.zeros(union.shape), where=union > 0)


def to_xywh(xyxy: np.ndarray) -> np.ndarray:
    """(…, 4) boxes as COCO's left, top, width and height."""
    return np.concatenate([xyxy[..., :2], xyxy[..., 2:] - xyxy[..., :2]], axis=-1)


def fit_size(width: int, height: int, longest: int) -> tuple[int, int]:
    """The (width, height) of an image scaled, up or down, until its longer side is `longest`."""
    scale = longest / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
