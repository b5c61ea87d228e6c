"""From scored cells to final detections, by class-aware non-maximum suppression."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from detection_assets.models.detections import Detections

MIN_SCORE = 0.01  # what lies below adds almost nothing to AP
NMS_IOU = 0.6


def select(
    boxes: Tensor,
    scores: Tensor,
    limit: int,
    min_scores: Tensor | None = None,
    iou: float = NMS_IOU,
    *,
    refine: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Detections[Tensor], Tensor]:
    """Up to `limit` detections an image from (batch, cells, classes) scores, of those over their class's `min_scores`.

    `boxes` are (batch, cells, 4), or (batch, cells, classes, 4). Also returns the cell that each came from.
    `refine` gives better boxes for the (batch, n) cells that NMS will choose among.
    """
    classes = scores.shape[2]
    flat = (scores if min_scores is None else scores * (scores > min_scores)).flatten(1)
    scores, places = flat.topk(_at_most(flat.shape[1], 5 * limit), dim=1)
    cells = places // classes
    labels = places % classes
    rows = cells if boxes.dim() == 3 else places
    boxes = refine(cells) if refine else boxes.flatten(1, -2).gather(1, rows[..., None].expand(-1, -1, 4))
    image, kept = suppress(boxes, scores, labels, limit, iou, MIN_SCORE)
    return Detections(image, boxes[image, kept], scores[image, kept], labels[image, kept]), cells[image, kept]


def suppress(
    boxes: Tensor, scores: Tensor, groups: Tensor, limit: int, iou: float, min_score: float
) -> tuple[Tensor, Tensor]:
    """The image and the place of each of (batch, n, 4) boxes that NMS keeps within its group. Scores are sorted."""
    if torch.onnx.is_in_onnx_export():
        # ONNX's operator takes a whole batch. Groups are moved apart so that they never suppress each other.
        apart = boxes + (groups * (boxes.max() - boxes.min() + 1))[..., None]
        options = torch.tensor([limit]), torch.tensor([iou]), torch.tensor([min_score])
        if torch.jit.is_tracing():
            chosen = _RecordedNms.apply(apart, scores[:, None], *options)
            return chosen[:, 0], chosen[:, 2]
        count = rows_where(scores > min_score).shape[0]  # a size that the exporter knows to depend on the data
        chosen = torch.onnx.ops.symbolic(
            "NonMaxSuppression", (apart, scores[:, None], *options), dtype=torch.int64, shape=(count, 3)
        )
        chosen = chosen[rows_where(chosen[:, 0] >= 0)[:, 0]]  # all of them, since the graph takes `count` at its word
        return chosen[:, 0], chosen[:, 2]
    kept = [
        batched_nms(boxes[image, :count], scores[image, :count], groups[image, :count], iou)
        for image, count in enumerate((scores > min_score).sum(dim=1).tolist())
    ]
    kept = [rows.sort().values[:limit] for rows in kept]  # torchvision orders equal scores differently on each device
    return torch.cat([torch.full_like(rows, image) for image, rows in enumerate(kept)]), torch.cat(kept)


def rows_where(condition: Tensor) -> Tensor:
    """`nonzero`, in a form that can be exported."""
    rows = condition.nonzero()
    if torch.onnx.is_in_onnx_export():
        torch._check(rows.shape[0] > 1)  # spares the tracer PyTorch's special cases for 0 and 1; the graph handles both
    return rows


def _at_most(size: Any, limit: int) -> Any:
    """A size is a tensor while a run is recorded, and a symbol while it is exported."""
    return size.clamp(max=limit) if isinstance(size, Tensor) else torch.sym_min(size, limit)


class _RecordedNms(torch.autograd.Function):
    """ONNX's operator, in a run that is recorded. That run's own result is not used."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        return torch.zeros(3, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)
