"""torchvision's steps of prediction, on whole batches. Its own loop over the images, which a traced graph cannot."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_area, roi_align

from detection_assets.models import nms
from detection_assets.models.detections import Detections
from detection_assets.models.layers import extent_of
from detection_assets.models.mask_rcnn.network import STRIDES


def propose(rpn: Any, maps: list[Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, proposals, 4) xyxy boxes, and which of them are real."""
    count = rpn.pre_nms_top_n()
    by_level = []
    levels = zip(maps, *rpn.head(maps), rpn.anchor_generator.cell_anchors, strict=True)
    for level, (level_map, logits, offsets, cell_anchors) in enumerate(levels):
        logits = logits.permute(0, 2, 3, 1).flatten(1)
        offsets = offsets.permute(0, 2, 3, 1).reshape(logits.shape[0], -1, 4)
        # Padded with scores of 0, so that every level gives as many, whatever the images' size.
        logits, best = _top(functional.pad(logits, (0, count), value=-torch.inf), count)
        best = best * (logits > -torch.inf)
        anchors = _anchors(cell_anchors.to(images.device), level_map, images)[best]
        boxes = _decoded(rpn.box_coder, offsets.gather(1, best[..., None].expand(-1, -1, 4)), anchors, images)
        scores = logits.sigmoid()[..., None] * _is_sized(boxes, rpn.min_size)
        by_level.append(torch.cat([boxes[:, :, 0], scores, torch.full_like(scores, level)], dim=2))
    candidates = torch.cat(by_level, dim=1)  # a box, its score and its level
    candidates = _best(candidates, candidates[..., 4], candidates.shape[1])
    scores = candidates[..., 4]
    limit = rpn.post_nms_top_n()
    kept = nms.suppress(candidates[..., :4], scores, candidates[..., 5].long(), limit, rpn.nms_thresh, 0.0)
    scores = torch.zeros_like(scores).index_put(kept, scores[kept])
    proposals = _best(torch.cat([candidates[..., :4], scores[..., None]], dim=2), scores, limit)
    return proposals[..., :4], proposals[..., 4] > 0


def detect(
    heads: Any, maps: list[Tensor], images: Tensor, proposals: Tensor, real: Tensor, min_scores: Tensor | None
) -> Detections[Tensor]:
    batch, count = real.shape
    image = torch.arange(batch, device=images.device)[:, None].expand(-1, count).flatten()
    features = heads.box_head(pool(heads.box_roi_pool, maps, image, proposals.flatten(0, 1)))
    logits, offsets = (output.float().unflatten(0, (batch, count)) for output in heads.box_predictor(features))
    boxes = _decoded(heads.box_coder, offsets, proposals, images)[:, :, 1:]  # class 0 is background
    scores = logits.softmax(dim=2)[..., 1:] * real[..., None] * _is_sized(boxes, 1e-2)
    return nms.select(boxes, scores, heads.detections_per_img, min_scores, heads.nms_thresh)[0]


def pool(pooler: Any, maps: list[Tensor], image: Tensor, boxes: Tensor) -> Tensor:
    """What a `MultiScaleRoIAlign` gives for (n, 4) boxes, each of which lies in its `image` of the batch."""
    regions = torch.cat([image[:, None].float(), boxes], dim=1)
    levels = torch.floor(pooler.canonical_level + torch.log2(box_area(boxes).sqrt() / pooler.canonical_scale) + 1e-6)
    strides = (2**levels).clamp(STRIDES[0], STRIDES[-1])
    pooled = boxes.new_zeros(boxes.shape[0], maps[0].shape[1], *pooler.output_size)
    for stride, level_map in zip(STRIDES, maps, strict=False):  # COCO's pyramid has one more, for proposals alone
        rows = nms.rows_where((strides - stride).abs() < 1)[:, 0]
        aligned = roi_align(level_map, regions[rows], pooler.output_size, 1 / stride, pooler.sampling_ratio)
        pooled = pooled.index_put((rows,), aligned.float())
    return pooled


def _anchors(cell_anchors: Tensor, level_map: Tensor, images: Tensor) -> Tensor:
    ys, xs = (
        torch.arange(level_map.shape[axis], device=images.device) * (images.shape[axis] // level_map.shape[axis])
        for axis in (2, 3)
    )
    corners = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).flatten(0, 1).repeat(1, 2)
    return (corners[:, None] + cell_anchors).flatten(0, 1)


def _decoded(coder: Any, offsets: Tensor, references: Tensor, images: Tensor) -> Tensor:
    """(batch, n, classes, 4) boxes within the images, from (batch, n, 4 × classes) offsets of (batch, n, 4) boxes."""
    boxes = coder.decode_single(offsets.flatten(0, 1), references.flatten(0, 1))
    boxes = boxes.reshape(*offsets.shape[:2], offsets.shape[2] // 4, 4)
    return torch.minimum(boxes.clamp(min=0), extent_of(images).repeat(2))


def _is_sized(boxes: Tensor, min_side: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(dim=-1) >= min_side


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of each row, with the earlier of equal scores first, as ONNX has it.

    Anchors on a flat background tie, and PyTorch would choose other ones on a GPU than on a CPU.
    """
    if torch.onnx.is_in_onnx_export():
        return scores.topk(count, dim=1)
    values, places = scores.sort(dim=1, descending=True, stable=True)
    return values[:, :count], places[:, :count]


def _best(rows: Tensor, scores: Tensor, limit: int) -> Tensor:
    """The best `limit` of each image's (batch, n, values) rows, by falling score."""
    _, order = _top(scores, limit)
    return rows.gather(1, order[..., None].expand(-1, -1, rows.shape[2]))
