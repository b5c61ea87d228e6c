"""The S×S×(C + 5B) tensor. A cell holds C class scores, then B times (confidence, x, y, w, h).

x and y are the centre's place in the cell; w and h are shares of the input's side.
"""

import torch
from torch import Tensor
from torch.nn import functional

from detection_assets.models.base import Targets


def encode(targets: Targets, side: int, grid_size: int, boxes_per_cell: int, classes: int) -> tuple[Tensor, Tensor]:
    """The (batch, S, S, C + 5B) target tensor, and (batch, S × S) indices: the object that each cell holds, or -1.

    `side` is the square input's, in pixels. Of the objects that share a cell, the largest is kept.
    """
    batch, max_objects = targets.valid.shape
    gt_boxes = targets.boxes / side
    device = gt_boxes.device
    centres = (gt_boxes[..., :2] + gt_boxes[..., 2:]) / 2 * grid_size  # in cells
    sizes = gt_boxes[..., 2:] - gt_boxes[..., :2]
    corners = centres.floor().clamp(0, grid_size - 1)
    cell_idxs = (corners[..., 1] * grid_size + corners[..., 0]).long()

    # One integer holds the area and the object's index, so that a single maximum settles each cell without ties.
    claims = (sizes[..., 0] * sizes[..., 1] * 2**24).long() * max_objects + torch.arange(max_objects, device=device)
    claims = torch.where(targets.valid, claims, -1)
    winners = claims.new_full((batch, grid_size**2), -1).scatter_reduce(1, cell_idxs, claims, "amax")
    matched_idxs = winners.clamp(min=0) % max_objects
    occupied = winners >= 0

    box = torch.cat([torch.ones_like(sizes[..., :1]), centres - corners, sizes], dim=-1)
    one_hot = targets.classes[..., None] == torch.arange(classes, device=device)
    rows = torch.cat([one_hot, box.repeat(1, 1, boxes_per_cell)], dim=-1)  # (batch, objects, C + 5B)
    grid = rows.gather(1, matched_idxs[..., None].expand(-1, -1, rows.shape[2])) * occupied[..., None]
    return grid.unflatten(1, (grid_size, grid_size)), torch.where(occupied, matched_idxs, -1)


def split(grid: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The class scores (batch, S, S, C) and the boxes (batch, S, S, B, 5)."""
    return grid[..., :classes], grid[..., classes:].unflatten(-1, (-1, 5))


def to_xyxy(boxes: Tensor) -> Tensor:
    """(batch, S, S, B, 5) boxes as corners, in shares of the input's side."""
    steps = torch.arange(boxes.shape[1], device=boxes.device)
    corners = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)[:, :, None]
    centres = (boxes[..., 1:3] + corners) / boxes.shape[1]
    return torch.cat([centres - boxes[..., 3:] / 2, centres + boxes[..., 3:] / 2], dim=-1)


def squared(boxes: Tensor) -> Tensor:
    """Predicted boxes with w and h in place of the square roots that the network gives."""
    return torch.cat([boxes[..., :3], functional.relu(boxes[..., 3:]) ** 2], dim=-1)
