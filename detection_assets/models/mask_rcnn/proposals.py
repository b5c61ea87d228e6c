"""The region proposal network in training. torchvision's own step cannot leave an anchor out of its loss."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import box_iou

from detection_assets.models.base import Losses

_IGNORED = -1


@dataclass(frozen=True)
class Proposing:
    rpn: Any
    anchors: list[Tensor]  # by image, as are the `boxes` that it proposes
    boxes: list[Tensor]
    objectness: Tensor
    offsets: Tensor

    @classmethod
    def run(cls, rpn: Any, images: ImageList, maps: list[Tensor]) -> Self:
        logits_by_level, offsets_by_level = rpn.head(maps)
        anchors = rpn.anchor_generator(images, maps)
        objectness, offsets = concat_box_prediction_layers(logits_by_level, offsets_by_level)
        decoded = rpn.box_coder.decode(offsets.detach(), anchors).view(len(anchors), -1, 4)
        counts = [logits[0].numel() for logits in logits_by_level]
        boxes, _ = rpn.filter_proposals(decoded, objectness, images.image_sizes, counts)
        return cls(rpn, anchors, boxes, objectness, offsets)

    def losses(self, ground_truth: list[dict[str, Tensor]], unlabelled: list[Tensor] | None) -> Losses:
        """`unlabelled` has each image's boxes that seem to hold an unknown class. No anchor on one is background."""
        gt_labels, gt_boxes = self.rpn.assign_targets_to_anchors(self.anchors, ground_truth)
        for labels, anchors, boxes in zip(gt_labels, self.anchors, unlabelled or (), strict=False):
            near = (box_iou(anchors, boxes) >= self.rpn.proposal_matcher.low_threshold).any(dim=1)
            labels[near & (labels == 0)] = _IGNORED
        gt_offsets = self.rpn.box_coder.encode(gt_boxes, self.anchors)
        objectness, proposal = self.rpn.compute_loss(self.objectness, self.offsets, gt_labels, gt_offsets)
        return {"objectness": objectness, "proposal": proposal}
