"""From scored cells to final detections, by class-aware non-maximum suppression."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from detection_assets.models.detections import Detections

MIN_SCORE = 0.01  # what lies below adds almost nothing to AP
NMS_IOU = 0.6


def select(boxes: Tensor, scores: Tensor, limit: int) -> tuple[Detections[Tensor], Tensor]:
    """Up to `limit` detections an image from (batch, cells, 4) boxes and (batch, cells, classes) scores.

    Also returns the cell that each came from.
    """
    classes = scores.shape[2]
    flat = scores.flatten(1)
    scores, places = flat.topk(torch.sym_min(5 * limit, flat.shape[1]), dim=1)
    cells = places // classes
    labels = places % classes
    boxes = boxes.gather(1, cells[..., None].expand(-1, -1, 4))
    image, kept = (_suppress_in_onnx if torch.onnx.is_in_onnx_export() else _suppress)(boxes, scores, labels, limit)
    return Detections(image, boxes[image, kept], scores[image, kept], labels[image, kept]), cells[image, kept]


def _suppress(boxes: Tensor, scores: Tensor, labels: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    counts = (scores > MIN_SCORE).sum(dim=1).tolist()  # the scores are sorted
    kept = [
        batched_nms(boxes[image, :count], scores[image, :count], labels[image, :count], NMS_IOU)[:limit]
        for image, count in enumerate(counts)
    ]
    return torch.cat([torch.full_like(rows, image) for image, rows in enumerate(kept)]), torch.cat(kept)


def _suppress_in_onnx(boxes: Tensor, scores: Tensor, labels: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """ONNX's operator takes a whole batch. Classes are moved apart so that they never suppress each other."""
    apart = boxes + (labels * (boxes.max() - boxes.min() + 1))[..., None]
    options = torch.tensor([limit]), torch.tensor([NMS_IOU]), torch.tensor([MIN_SCORE])
    count = rows_where(scores > MIN_SCORE).shape[0]  # a size that the exporter knows to depend on the data
    chosen = torch.onnx.ops.symbolic(
        "NonMaxSuppression", (apart, scores[:, None], *options), dtype=torch.int64, shape=(count, 3)
    )
    return chosen[:, 0], chosen[:, 2]


def rows_where(condition: Tensor) -> Tensor:
    """`nonzero`, in a form that can be exported."""
    rows = condition.nonzero()
    if torch.onnx.is_in_onnx_export():
        torch._check(rows.shape[0] > 1)  # spares the tracer PyTorch's special cases for 0 and 1; the graph handles both
    return rows
