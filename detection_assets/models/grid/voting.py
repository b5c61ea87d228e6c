"""Box voting (Gidaris and Komodakis, 2015) among neighbouring cells, whose errors partly cancel.

It comes before NMS and takes no score threshold, so a box is the same whatever is kept beside it.
"""

import torch
from torch import Tensor

SAME_OBJECT_IOU = 0.7


def vote(boxes: Tensor, scores: Tensor, row_lengths: Tensor, cells: Tensor) -> Tensor:
    """A box for each of (batch, n) `cells`: the mean, by score, of those in its 3×3 cells that show the same object.

    `boxes` are (batch, cells, 4) xyxy, and `scores` are (batch, cells). `row_lengths` has that of each cell's level.
    """
    batch, count = scores.shape
    steps = torch.arange(-1, 2, device=boxes.device)[:, None]
    rows = cells[:, None] + steps * row_lengths[cells][:, None]
    # Past a level's edge lies an unrelated cell, whose box seldom overlaps enough to count.
    neighbours = (rows[:, :, None] + steps).clamp(0, count - 1).flatten(1)

    # With the coordinates last, as `paired_iou` has them, ONNX Runtime takes several times as long.
    voters = boxes.transpose(1, 2).gather(2, neighbours[:, None].expand(-1, 4, -1)).reshape(batch, 4, 9, -1)
    own = voters[:, :, 4:5]
    overlap = _area(torch.maximum(own[:, :2], voters[:, :2]), torch.minimum(own[:, 2:], voters[:, 2:]))
    areas = _area(voters[:, :2], voters[:, 2:])
    same_object = overlap > SAME_OBJECT_IOU * (areas[:, 4:5] + areas - overlap)
    weights = (scores.gather(1, neighbours).reshape(batch, 9, -1) * same_object)[:, None]
    shift = (weights * (voters - own)).sum(dim=2) / weights.sum(dim=2).clamp(min=1e-12)
    return (own[:, :, 0] + shift).transpose(1, 2)


def _area(start: Tensor, end: Tensor) -> Tensor:
    sides = (end - start).clamp(min=0)
    return sides[:, 0] * sides[:, 1]
