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
        centres, strides = [], []
        for stride in STRIDES:
            ys, xs = (torch.arange(side // stride, device=device, dtype=torch.float32) for side in (height, width))
            points = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).flatten(0, 1)
            centres.append((points + 0.5) * stride)
            strides.append(torch.full_like(points[:, :1], stride))
        return cls(torch.cat(centres), torch.cat(strides))

    def decode(self, raw: Tensor) -> Tensor:
        """Boxes from raw distances. Zeros give a box of four strides; a side may lie behind the cell's centre."""
        distances = (2 + 2 * raw) * self.strides
        start, end = self.centres - distances[..., :2], self.centres + distances[..., 2:]
        return torch.cat([torch.minimum(start, end), torch.maximum(start, end)], dim=-1)

    def encode(self, boxes: Tensor) -> Tensor:
        """The raw distances that decode to one box a cell."""
        return torch.cat([self.centres - boxes[..., :2], boxes[..., 2:] - self.centres], dim=-1) / self.strides / 2 - 1


def assign(
    cells: Cells, shape: tuple[int, int], boxes: Tensor, scores: Tensor, targets: Targets
) -> tuple[Tensor, Tensor]:
    """Each cell's object slot, and the score that it should give: 0 for background, at best its box's IoU.

    An object takes the candidates whose present boxes and scores suit it best. A cell wanted twice goes to the
    object that its box overlaps more.
    """
    batch, slots = targets.valid.shape
    candidates = _candidates(targets.boxes, shape)  # (batch, slots, candidates)
    flat, images = candidates.flatten(1), torch.arange(batch, device=boxes.device)[:, None, None]
    wanted = targets.boxes[:, :, None]
    iou = paired_iou(boxes[images, candidates], wanted)
    # Even an object smaller than a cell must contain a centre.
    reach = ((wanted[..., 2:] - wanted[..., :2]) / 2).clamp(min=STRIDES[0] * 0.75)
    inside = ((cells.centres[candidates] - (wanted[..., :2] + wanted[..., 2:]) / 2).abs() <= reach).all(dim=-1)
    score = scores[images, candidates, targets.classes[..., None]]
    fit = (score**SCORE_POWER * iou**IOU_POWER + 1e-12) * (inside & targets.valid[..., None])
    chosen = (fit >= fit.topk(min(TOP_CELLS, fit.shape[2]), dim=2).values[..., -1:]) & (fit > 0)

    # One integer holds the IoU and the slot, so that a single maximum settles each cell without ties.
    slot = torch.arange(slots, device=boxes.device)[:, None]
    claims = torch.where(chosen, (iou * 2**20).long() * slots + slot, -1).flatten(1)
    winners = claims.new_full(boxes.shape[:2], -1).scatter_reduce(1, flat, claims, "amax")
    won = chosen & (winners.gather(1, flat) == claims).view_as(chosen)
    fit = fit * won
    quality = (
        fit / fit.amax(dim=2, keepdim=True).clamp(min=1e-20) * (iou * won).amax(dim=2, keepdim=True).clamp(min=0.05)
    )
    return winners.clamp(min=0) % slots, boxes.new_zeros(boxes.shape[:2]).scatter_reduce(
        1, flat, quality.flatten(1), "amax"
    )


def _candidates(boxes: Tensor, shape: tuple[int, int]) -> Tensor:
    centres, found, offset = (boxes[..., :2] + boxes[..., 2:]) / 2, [], 0
    for stride in STRIDES:
        rows, columns = shape[0] // stride, shape[1] // stride
        ys, xs = _nearest(centres[..., 1] / stride, rows), _nearest(centres[..., 0] / stride, columns)
        found.append((offset + ys[..., :, None] * columns + xs[..., None, :]).flatten(-2))
        offset += rows * columns
    return torch.cat(found, dim=-1)


def _nearest(positions: Tensor, count: int) -> Tensor:
    window = min(WINDOW, count)
    first = (positions - window / 2).round().long().clamp(0, count - window)
    return first[..., None] + torch.arange(window, device=positions.device)
