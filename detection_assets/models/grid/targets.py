"""Which cell learns which object. Shapes do not depend on the data, so nothing waits on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from detection_assets.models.base import Targets
from detection_assets.models.layers import paired_iou

STRIDES = (8, 16, 32)
WINDOW = 4  # an object's candidates are the WINDOW × WINDOW cells around its centre, on every level
TOP_CELLS = 10
IOU_POWER = 2.0  # at 5, a short training on aquarium lost 0.04 AP: few early boxes are good
SCORE_POWER = 0.5


class Cells(NamedTuple):
    """The cells of all levels, in the network's order."""

    centres: Tensor  # (cells, 2) pixels
    strides: Tensor  # (cells, 1)

    @classmethod
    def of(cls, height: int, width: int, device: torch.device) -> "Cells":
        centres = []
        strides = []
        for stride in STRIDES:
            ys = torch.arange(height // stride, device=device, dtype=torch.float32)
            xs = torch.arange(width // stride, device=device, dtype=torch.float32)
            points = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).flatten(0, 1)
            centres.append((points + 0.5) * stride)
            strides.append(torch.full_like(points[:, :1], stride))
        return cls(torch.cat(centres), torch.cat(strides))

    def decode(self, raw: Tensor) -> Tensor:
        """xyxy boxes in pixels, from (…, cells, 4) raw distances.

        Zeros give a box of four strides; a side may lie behind the cell's centre.
        """
        distances = (2 + 2 * raw) * self.strides
        start = self.centres - distances[..., :2]
        end = self.centres + distances[..., 2:]
        return torch.cat([torch.minimum(start, end), torch.maximum(start, end)], dim=-1)

    def encode(self, boxes: Tensor) -> Tensor:
        """The raw distances that decode to one box a cell."""
        return torch.cat([self.centres - boxes[..., :2], boxes[..., 2:] - self.centres], dim=-1) / self.strides / 2 - 1


def assign(
    cells: Cells, shape: tuple[int, int], boxes: Tensor, scores: Tensor, targets: Targets
) -> tuple[Tensor, Tensor]:
    """Each cell's object, by its index in `targets`, and its target score: 0 for background, at best its box's IoU.

    `shape` is the input's (height, width). The predicted `boxes` are (batch, cells, 4) xyxy pixels, and `scores` are
    (batch, cells, classes) probabilities. Both results are (batch, cells).

    An object takes the candidates whose present boxes and scores suit it best. A cell chosen twice goes to the
    object that its box overlaps more.
    """
    batch, max_objects = targets.valid.shape
    candidates = _candidates(targets.boxes, shape)  # (batch, objects, candidates)
    cell_idxs = candidates.flatten(1)
    image_idxs = torch.arange(batch, device=boxes.device)[:, None, None]
    gt_boxes = targets.boxes[:, :, None]
    iou = paired_iou(boxes[image_idxs, candidates], gt_boxes)
    # Even an object smaller than a cell must contain a centre.
    reach = ((gt_boxes[..., 2:] - gt_boxes[..., :2]) / 2).clamp(min=STRIDES[0] * 0.75)
    gt_centres = (gt_boxes[..., :2] + gt_boxes[..., 2:]) / 2
    inside = ((cells.centres[candidates] - gt_centres).abs() <= reach).all(dim=-1)
    score = scores[image_idxs, candidates, targets.classes[..., None]]
    # The products with masks here and below keep shapes fixed, where indexing would wait on the device.
    alignment = (score**SCORE_POWER * iou**IOU_POWER + 1e-12) * (inside & targets.valid[..., None])
    cutoff = alignment.topk(min(TOP_CELLS, alignment.shape[2]), dim=2).values[..., -1:]
    chosen = (alignment >= cutoff) & (alignment > 0)

    # One integer holds the IoU and the object's index, so that a single maximum settles each cell without ties.
    gt_idxs = torch.arange(max_objects, device=boxes.device)[:, None]
    claims = torch.where(chosen, (iou * 2**20).long() * max_objects + gt_idxs, -1).flatten(1)
    winners = claims.new_full(boxes.shape[:2], -1).scatter_reduce(1, cell_idxs, claims, "amax")
    won = chosen & (winners.gather(1, cell_idxs) == claims).view_as(chosen)
    matched_idxs = winners.clamp(min=0) % max_objects

    alignment = alignment * won
    best_alignment = alignment.amax(dim=2, keepdim=True).clamp(min=1e-20)
    best_iou = (iou * won).amax(dim=2, keepdim=True).clamp(min=0.05)
    quality = alignment / best_alignment * best_iou
    target_scores = boxes.new_zeros(boxes.shape[:2]).scatter_reduce(1, cell_idxs, quality.flatten(1), "amax")
    return matched_idxs, target_scores


def _candidates(gt_boxes: Tensor, shape: tuple[int, int]) -> Tensor:
    """The indices in `Cells` of the cells around the centres of (…, 4) boxes, as (…, candidates)."""
    height, width = shape
    centres = (gt_boxes[..., :2] + gt_boxes[..., 2:]) / 2
    by_level = []
    offset = 0
    for stride in STRIDES:
        rows = height // stride
        columns = width // stride
        ys = _nearest(centres[..., 1] / stride, rows)
        xs = _nearest(centres[..., 0] / stride, columns)
        by_level.append((offset + ys[..., :, None] * columns + xs[..., None, :]).flatten(-2))
        offset += rows * columns
    return torch.cat(by_level, dim=-1)


def _nearest(positions: Tensor, count: int) -> Tensor:
    """Along an axis of `count` cells, the window of cells around each position, which is measured in cells."""
    window = min(WINDOW, count)
    first = (positions - window / 2).round().long().clamp(0, count - window)
    return first[..., None] + torch.arange(window, device=positions.device)
