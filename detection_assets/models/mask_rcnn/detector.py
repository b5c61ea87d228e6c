"""Mask R-CNN's loss and decoding, on masks that stay small. Without masks it is Faster R-CNN.

torchvision's own forward pass wants a full-size array for each object, so its stages are called one by one.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss

from detection_assets.models.backbones import BACKBONE_RATE, backbone_rate_shares, needs_square_input
from detection_assets.models.base import ClassRows, Design, Detector, Losses, Targets
from detection_assets.models.design import ObjectShapes
from detection_assets.models.detections import Detections
from detection_assets.models.layers import AttributeHead, weighted_mean
from detection_assets.models.mask_rcnn import inference
from detection_assets.models.mask_rcnn.network import MaskRcnnSpec, build
from detection_assets.models.mask_rcnn.proposals import Proposing
from detection_assets.models.mask_rcnn.settings import MaskRcnnSettings
from detection_assets.models.partial_labels import without_unknown
from detection_assets.settings.card import ModelCard

MASKS_AN_IMAGE = 12  # sampled at each step
COCO_ANCHORS = ObjectShapes(sides=[32, 512], aspects=[0.5, 1, 2])


class MaskRcnn(Detector[MaskRcnnSettings]):
    exports_to_onnx = True
    uses_muon = True

    def __init__(self, card: ModelCard, start: MaskRcnnSettings | None = None) -> None:
        super().__init__(card)
        self.spec = MaskRcnnSpec(**card.network)
        self.backbone, self.pyramid, model = build(
            self.spec, card.image_size, len(card.classes), card.max_detections, start
        )
        self.rpn = model.rpn
        self.heads = model.roi_heads
        if not card.masks:
            self.heads.mask_roi_pool = self.heads.mask_head = self.heads.mask_predictor = None
        box_channels = self.heads.box_predictor.cls_score.in_features
        self.attributes = AttributeHead(box_channels, len(card.attributes)) if card.attributes else None

    @staticmethod
    def design(settings: MaskRcnnSettings, shapes: ObjectShapes) -> Design:
        shapes = COCO_ANCHORS if settings.anchors == "coco" else shapes
        spec = MaskRcnnSpec(**settings.model_dump(), object_sides=shapes.sides, object_aspects=shapes.aspects)
        return Design(spec.model_dump(), square_input=spec.backbone != "coco" and needs_square_input(spec.backbone))

    def forward(
        self, images: Tensor, min_scores: Tensor | None = None, *, boxes_only: bool = False
    ) -> Detections[Tensor]:
        maps = list(self._maps(images).values())
        with torch.autocast(images.device.type, enabled=False):
            proposals, real = inference.propose(self.rpn, maps, images)
        detections = inference.detect(self.heads, maps, images, proposals, real, min_scores)
        # One spare row, since ONNX Runtime's convolutions and reshapes cannot all run on none.
        image = functional.pad(detections.image, (0, 1))
        boxes = functional.pad(detections.box, (0, 0, 0, 1))
        if self.card.masks and not boxes_only:
            pooled = inference.pool(self.heads.mask_roi_pool, maps, image, boxes)
            logits = self._mask_logits(pooled, functional.pad(detections.label + 1, (0, 1)))
            detections = replace(detections, mask=logits[:-1].sigmoid(), mask_window=detections.box.clone())
        if self.attributes and not boxes_only:
            features = self.heads.box_head(inference.pool(self.heads.box_roi_pool, maps, image, boxes))
            detections = replace(detections, attributes=self.attributes(features)[:-1].sigmoid())
        return detections

    def losses(self, images: Tensor, targets: Targets) -> Losses:
        valid_idxs = [valid.nonzero()[:, 0] for valid in targets.valid]
        ground_truth = [
            {"boxes": boxes[idxs], "labels": classes[idxs] + 1}  # 0 is background
            for boxes, classes, idxs in zip(targets.boxes, targets.classes, valid_idxs, strict=True)
        ]
        maps = self._maps(images)
        image_shapes = [(images.shape[2], images.shape[3])] * len(images)
        with torch.autocast(images.device.type, enabled=False):  # anchors take the features' type
            proposing = Proposing.run(self.rpn, ImageList(images, image_shapes), list(maps.values()))
        mask_head = self.heads.mask_head
        self.heads.mask_head = None  # or the sampler asks for full-size masks
        proposals, matched_idxs, gt_labels, gt_offsets = self.heads.select_training_samples(
            proposing.boxes, ground_truth
        )
        self.heads.mask_head = mask_head
        box_features = self.heads.box_head(self.heads.box_roi_pool(maps, proposals, image_shapes))
        logits, offsets = self.heads.box_predictor(box_features)
        unlabelled = None
        if targets.unknown:
            logits, unlabelled = _spare_unknown(logits, proposals, targets)
        class_loss, box_loss = fastrcnn_loss(logits.float(), offsets.float(), gt_labels, gt_offsets)
        losses = proposing.losses(ground_truth, unlabelled) | {"class": class_loss, "box": box_loss}

        def objects_of(chosen: list[Tensor]) -> tuple[Tensor, Tensor]:
            """For some of each image's proposals: the image, and the matched object within it."""
            by_image = zip(valid_idxs, matched_idxs, chosen, strict=True)
            return _image_numbers(chosen), torch.cat([idxs[matched[rows]] for idxs, matched, rows in by_image])

        positives = [(labels > 0).nonzero()[:, 0] for labels in gt_labels]
        if self.attributes:
            rows = targets.rows[objects_of(positives)]
            positive_features = box_features[torch.cat(gt_labels) > 0]
            losses["attributes"] = self.attributes.loss(positive_features, targets, rows, torch.ones_like(rows))
        if self.card.masks:
            sampled = [rows[torch.randperm(len(rows), device=rows.device)[:MASKS_AN_IMAGE]] for rows in positives]
            boxes = [image_proposals[rows] for image_proposals, rows in zip(proposals, sampled, strict=True)]
            image, gt_idxs = objects_of(sampled)
            pooled = self.heads.mask_roi_pool(maps, boxes, image_shapes)
            mask_logits = self._mask_logits(pooled, targets.classes[image, gt_idxs] + 1)
            gt_masks = targets.masks_in(image, gt_idxs, torch.cat(boxes), mask_logits.shape[-1])
            errors = functional.binary_cross_entropy_with_logits(mask_logits, gt_masks, reduction="none")
            has_mask = targets.objects.has_mask[targets.rows[image, gt_idxs]]
            losses["mask"] = weighted_mean(errors.mean(dim=(1, 2)), has_mask)
        return losses

    def pretrained_backbone(self) -> list[Tensor]:
        return list(backbone_rate_shares(self.backbone, self.spec))

    def rate_shares(self) -> dict[Tensor, float]:
        if self.spec.backbone != "coco":
            return backbone_rate_shares(self.backbone, self.spec)
        untrained = (*self.class_rows(), "attributes.")
        published = [parameter for name, parameter in self.named_parameters() if not name.startswith(untrained)]
        return dict.fromkeys(published, BACKBONE_RATE) if self.spec.pretrained else {}

    def class_rows(self) -> dict[str, ClassRows]:
        layers = {
            "box_predictor.cls_score": ClassRows(first=1),
            "box_predictor.bbox_pred": ClassRows(first=4, per_class=4),
            "mask_predictor.mask_fcn_logits": ClassRows(first=1),
        }
        return {f"heads.{layer}.{part}": rows for layer, rows in layers.items() for part in ("weight", "bias")}

    def _maps(self, images: Tensor) -> dict[str, Tensor]:
        return {name: level.float() for name, level in self.pyramid(self.backbone(images)).items()}

    def _mask_logits(self, pooled: Tensor, labels: Tensor) -> Tensor:
        logits = self.heads.mask_predictor(self.heads.mask_head(pooled.contiguous(memory_format=torch.channels_last)))
        return logits[torch.arange(labels.shape[0], device=labels.device), labels].float()


def _spare_unknown(logits: Tensor, proposals: list[Tensor], targets: Targets) -> tuple[Tensor, list[Tensor]]:
    """The logits on which unknown classes cost nothing, and each image's proposals that it takes for one."""
    unknown = torch.cat([targets.of_images([row]).unknown_for(boxes[None])[0] for row, boxes in enumerate(proposals)])
    seems_unknown = (logits.float().softmax(dim=1)[:, 1:] * unknown).sum(dim=1) > 0.5
    by_image = zip(proposals, seems_unknown.split(list(map(len, proposals))), strict=True)
    return without_unknown(logits, unknown, background=0), [boxes[chosen] for boxes, chosen in by_image]


def _image_numbers(by_image: list[Tensor]) -> Tensor:
    return torch.cat([rows.new_full((len(rows),), image, dtype=torch.int64) for image, rows in enumerate(by_image)])
