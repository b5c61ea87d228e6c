"""Mask R-CNN's loss and decoding, on masks that stay small. Without masks it is Faster R-CNN.

torchvision's own forward pass wants a full-size array for each object, so its stages are called one by one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss

from detection_assets.models.backbones import needs_square_input
from detection_assets.models.base import Detector, Targets
from detection_assets.models.layers import AttributeHead, weighted_mean
from detection_assets.models.mask_rcnn.network import build
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import ModelSettings

MASKS_AN_IMAGE = 12  # sampled at each step


class MaskRcnn(Detector):
    fixed_shapes = exports_to_onnx = False

    def __init__(self, card: ModelCard, *, pretrained: bool = False) -> None:
        super().__init__(card)
        self.backbone, self.pyramid, model = build(card, pretrained=pretrained)
        self.rpn, self.heads = model.rpn, model.roi_heads
        if not card.masks:
            self.heads.mask_roi_pool = self.heads.mask_head = self.heads.mask_predictor = None
        self.attributes = (
            AttributeHead(card, self.heads.box_predictor.cls_score.in_features) if card.attributes else None
        )

    def _propose(
        self, images: Tensor, truth: list[dict[str, Tensor]] | None = None
    ) -> tuple[dict[str, Tensor], list[tuple[int, int]], list[Tensor], dict[str, Tensor]]:
        features = {name: feature.float() for name, feature in self.pyramid(self.backbone(images)).items()}
        shapes = [(images.shape[2], images.shape[3])] * len(images)
        with torch.autocast(images.device.type, enabled=False):  # anchors take the features' type
            proposals, losses = self.rpn(ImageList(images, shapes), features, truth)
        return features, shapes, proposals, losses

    def _box_features(self, features: dict[str, Tensor], boxes: list[Tensor], shapes: list[tuple[int, int]]) -> Tensor:
        return self.heads.box_head(self.heads.box_roi_pool(features, boxes, shapes))

    def _mask_logits(
        self, features: dict[str, Tensor], boxes: list[Tensor], shapes: list[tuple[int, int]], labels: Tensor
    ) -> Tensor:
        pooled = self.heads.mask_roi_pool(features, boxes, shapes).contiguous(memory_format=torch.channels_last)
        logits = self.heads.mask_predictor(self.heads.mask_head(pooled))
        return logits[torch.arange(len(labels), device=labels.device), labels].float()

    def forward(self, images: Tensor, *, boxes_only: bool = False) -> dict[str, Tensor]:
        features, shapes, proposals, _ = self._propose(images)
        logits, offsets = self.heads.box_predictor(self._box_features(features, proposals, shapes))
        boxes, scores, labels = self.heads.postprocess_detections(logits.float(), offsets.float(), proposals, shapes)
        found = {
            "image": _image_numbers(boxes),
            "box": torch.cat(boxes),
            "score": torch.cat(scores),
            "label": torch.cat(labels) - 1,
        }
        if self.card.masks and not boxes_only:
            found |= {
                "mask": self._mask_logits(features, boxes, shapes, found["label"] + 1).sigmoid(),
                "mask_window": found["box"],
            }
        if self.attributes and not boxes_only:
            found["attributes"] = self.attributes(self._box_features(features, boxes, shapes)).sigmoid()
        return found

    def loss(self, images: Tensor, targets: Targets) -> Tensor:
        slots = [valid.nonzero()[:, 0] for valid in targets.valid]
        truth = [
            {"boxes": boxes[own], "labels": classes[own] + 1}
            for boxes, classes, own in zip(targets.boxes, targets.classes, slots, strict=True)
        ]
        features, shapes, proposals, losses = self._propose(images, truth)
        has_mask_head, self.heads.mask_head = (self.heads.mask_head, None)  # or the sampler asks for full-size masks
        proposals, matches, labels, offsets = self.heads.select_training_samples(proposals, truth)
        self.heads.mask_head = has_mask_head
        box_features = self._box_features(features, proposals, shapes)
        logits, predicted = self.heads.box_predictor(box_features)
        total = torch.stack(
            [*losses.values(), *fastrcnn_loss(logits.float(), predicted.float(), labels, offsets)]
        ).sum()

        positives = [(own > 0).nonzero()[:, 0] for own in labels]
        if self.attributes:
            matched = torch.cat([own[match[rows]] for own, match, rows in zip(slots, matches, positives, strict=True)])
            rows = targets.rows[_image_numbers(positives), matched]
            total = total + self.attributes.loss(
                box_features[torch.cat(labels) > 0], targets, rows, torch.ones_like(rows)
            )
        if self.card.masks:
            positives = [rows[torch.randperm(len(rows), device=rows.device)[:MASKS_AN_IMAGE]] for rows in positives]
            image, boxes = (
                _image_numbers(positives),
                [own[rows] for own, rows in zip(proposals, positives, strict=True)],
            )
            matched = torch.cat([own[match[rows]] for own, match, rows in zip(slots, matches, positives, strict=True)])
            mask_logits = self._mask_logits(features, boxes, shapes, targets.classes[image, matched] + 1)
            wanted = targets.masks_in(image, matched, torch.cat(boxes), mask_logits.shape[-1])
            errors = functional.binary_cross_entropy_with_logits(mask_logits, wanted, reduction="none").mean(dim=(1, 2))
            total = total + weighted_mean(errors, targets.objects.has_mask[targets.rows[image, matched]])
        return total

    @staticmethod
    def design(settings: ModelSettings) -> dict[str, Any]:
        return {"square_input": settings.backbone != "coco" and needs_square_input(settings.backbone)}

    def class_rows(self) -> dict[str, tuple[int, int]]:
        layers = {
            "box_predictor.cls_score": (1, 1),
            "box_predictor.bbox_pred": (4, 4),
            "mask_predictor.mask_fcn_logits": (1, 1),
        }
        return {f"heads.{layer}.{part}": rows for layer, rows in layers.items() for part in ("weight", "bias")}


def _image_numbers(by_image: list[Tensor]) -> Tensor:
    return torch.cat([rows.new_full((len(rows),), image, dtype=torch.int64) for image, rows in enumerate(by_image)])
