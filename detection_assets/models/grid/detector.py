"""The grid detector's loss and decoding."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from detection_assets.models import nms
from detection_assets.models.backbone_settings import BackboneSpec
from detection_assets.models.backbones import Backbone, backbone_rate_shares, needs_square_input
from detection_assets.models.base import CellTargets, ClassRows, Design, Detector, Losses, Origin, Targets
from detection_assets.models.design import ObjectShapes
from detection_assets.models.detections import Detections
from detection_assets.models.grid.encoder import Encoder
from detection_assets.models.grid.instances import DETAIL_STRIDE, FeatureMaps, InstanceHead, Proposals
from detection_assets.models.grid.network import Head, Neck
from detection_assets.models.grid.settings import GridSettings
from detection_assets.models.grid.targets import STRIDES, Cells, assign
from detection_assets.models.grid.voting import vote
from detection_assets.models.layers import paired_iou
from detection_assets.models.partial_labels import without_unknown
from detection_assets.settings.card import ModelCard

IOU_WEIGHT = 6.0  # beside the class loss
DISTANCE_WEIGHT = 1.5
PROJECTION_RATE = 0.3  # of the learning rate, since it has over a thousand inputs
INSTANCES_AN_IMAGE = 12  # sampled at each step for the mask and attribute losses


class GridSpec(BackboneSpec):
    channels: int
    freeze_backbone: bool = False
    encoder: str | None = None
    segmenter: dict[str, Any] | None = None  # SAM's config
    box_voting: bool = False  # a version that was measured without it stays so


class _Outputs(NamedTuple):
    """Tensors are (batch, cells, …)."""

    cells: Cells
    logits: Tensor
    distances: Tensor  # raw, to each side of the box
    cell_features: Tensor
    maps: FeatureMaps
    backbone_maps: list[Tensor]


class Grid(Detector[GridSettings]):
    fixed_shapes = True
    exports_to_onnx = True
    uses_muon = True
    progressive_resizing = True

    def __init__(self, card: ModelCard, start: GridSettings | None = None) -> None:
        super().__init__(card)
        self.spec = spec = GridSpec(**card.network)
        self.backbone = Backbone(spec, card.image_size, (DETAIL_STRIDE, *STRIDES), start)
        if spec.freeze_backbone:
            self.backbone.requires_grad_(False)
        detail_channels, *level_channels = self.backbone.channels
        self.encoder = None
        if spec.encoder:
            self.encoder = Encoder(spec.encoder, spec.channels, pretrained=bool(start and start.pretrained))
            level_channels = [channels + spec.channels for channels in level_channels]
        self.neck = Neck(level_channels, spec.channels)
        self.head = Head(spec.channels, len(card.classes), len(STRIDES))
        self.instances = None
        own_masks = card.masks and not spec.segmenter
        if own_masks or card.attributes:
            self.instances = InstanceHead(
                detail_channels, spec.channels, masks=own_masks, num_attributes=len(card.attributes)
            )
        self.segmenter = None
        if spec.segmenter:
            from detection_assets.models.segmenter import Segmenter  # transformers takes seconds to import

            self.segmenter = Segmenter(spec.segmenter, start.segmenter if start else None)

    @staticmethod
    def design(settings: GridSettings, shapes: ObjectShapes) -> Design:
        spec = GridSpec(**settings.model_dump(exclude={"segmenter"}), box_voting=True)
        design = Design(spec.model_dump(exclude_defaults=True), square_input=needs_square_input(spec.backbone))
        if not (settings.segmenter and settings.masks):
            return design
        from detection_assets.models.segmenter import with_segmenter

        return with_segmenter(design, settings.segmenter, settings.segmenter_size)

    def keep_features_in(self, folder: Path) -> None:
        if self.encoder:
            self.encoder.keep_features_in(folder)

    def forward(
        self, images: Tensor, min_scores: Tensor | None = None, *, boxes_only: bool = False
    ) -> Detections[Tensor]:
        outputs = self._predict(images)
        boxes = outputs.cells.decode(outputs.distances)
        scores = outputs.logits.sigmoid()
        voted = None
        if self.spec.box_voting:
            row_lengths = images.shape[3] // outputs.cells.strides[:, 0].long()
            voted = partial(vote, boxes, scores.amax(dim=2), row_lengths)
        detections, cell = nms.select(boxes, scores, self.card.max_detections, min_scores, refine=voted)
        if boxes_only:
            return detections
        if self.instances:
            detections = self.instances(outputs.maps, detections, outputs.cell_features[detections.image, cell])
        return self.segmenter(images, detections) if self.segmenter else detections

    def losses(self, images: Tensor, targets: Targets) -> Losses:
        cells, logits, distances, cell_features, maps, backbone_maps = self._predict(images, targets.origin)
        boxes = cells.decode(distances)
        with torch.no_grad():
            matched_idxs, quality = assign(cells, (images.shape[2], images.shape[3]), boxes, logits.sigmoid(), targets)
            gt_boxes = targets.boxes.gather(1, matched_idxs[..., None].expand(-1, -1, 4))
            gt_classes = targets.classes.gather(1, matched_idxs)
            gt_scores = torch.zeros_like(logits).scatter_(2, gt_classes[..., None], quality[..., None])
            gt_sides = (gt_boxes[..., 2:] - gt_boxes[..., :2]).clamp(min=4).repeat(1, 1, 2)
            normaliser = quality.sum().clamp(min=len(images))
        # IoU has no gradient for boxes that do not touch; the distances, relative to the object's size, always do.
        distance_errors = ((distances - cells.encode(gt_boxes)).abs() * 2 * cells.strides / gt_sides).mean(dim=2)
        if targets.unknown:
            logits = without_unknown(logits, targets.unknown.at(cells.centres[None]) & (quality == 0)[..., None])
        losses = {
            "class": functional.binary_cross_entropy_with_logits(logits, gt_scores, reduction="sum") / normaliser,
            "iou": IOU_WEIGHT * ((1 - paired_iou(boxes, gt_boxes)) * quality).sum() / normaliser,
            "distance": DISTANCE_WEIGHT * (distance_errors * quality).sum() / normaliser,
        }
        if not self.spec.freeze_backbone:
            losses |= self.backbone.losses(backbone_maps)
        if self.instances:
            # The best cells are sampled most, and with their own boxes, since that is what prediction sees.
            count = min(INSTANCES_AN_IMAGE, quality.shape[1])
            cell = (quality * torch.rand_like(quality)).topk(count, dim=1).indices.flatten()
            image = torch.arange(len(images), device=images.device).repeat_interleave(count)
            sampled_boxes = boxes[image, cell].detach().nan_to_num(0, 0, 0)  # on NaN, `roi_align` crashes the process
            proposals = Proposals(image, sampled_boxes, cell_features[image, cell])
            is_object = (quality[image, cell] > 0).float()
            losses |= self.instances.losses(maps, proposals, targets, matched_idxs[image, cell], is_object)
        return losses

    @staticmethod
    def encode_cells(card: ModelCard, targets: Targets, shape: tuple[int, int]) -> CellTargets:
        """A cell's value is its object, or -1, as an untrained network's boxes and scores assign them."""
        cells = Cells.of(*shape, targets.boxes.device)
        boxes = cells.decode(targets.boxes.new_zeros(len(targets.boxes), len(cells.centres), 4))
        scores = boxes.new_ones(1).expand(*boxes.shape[:2], len(card.classes))
        matched_idxs, quality = assign(cells, shape, boxes, scores, targets)
        owners = torch.where(quality > 0, matched_idxs, -1)
        cell_boxes = torch.cat([cells.centres - cells.strides / 2, cells.centres + cells.strides / 2], dim=1)
        return CellTargets(owners.short(), owners, cell_boxes)

    @property
    def can_be_recorded(self) -> bool:
        return self.segmenter is None

    @property
    def may_refine_boxes(self) -> bool:
        return self.segmenter is not None

    def pretrained_backbone(self) -> list[Tensor]:
        return list(backbone_rate_shares(self.backbone, self.spec))

    def rate_shares(self) -> dict[Tensor, float]:
        projection = self.encoder.projection.parameters() if self.encoder else ()
        return backbone_rate_shares(self.backbone, self.spec) | dict.fromkeys(projection, PROJECTION_RATE)

    def class_rows(self) -> dict[str, ClassRows]:
        return {"head.logits.weight": ClassRows(), "head.logits.bias": ClassRows()}

    def _predict(self, images: Tensor, origin: Origin | None = None) -> _Outputs:
        detail, *backbone_maps = self.backbone(images)
        features = _joined(backbone_maps, self.encoder(images, origin)) if self.encoder else backbone_maps
        levels = self.neck(features)
        logits, distances, cell_features = self.head(levels)
        cells = Cells.of(images.shape[2], images.shape[3], images.device)
        return _Outputs(cells, logits, distances, cell_features, FeatureMaps(detail, levels[0]), backbone_maps)


def _joined(features: list[Tensor], encoded: Tensor) -> list[Tensor]:
    """The backbone's maps at each of `STRIDES`, with the encoder's, which is at the middle one."""
    encoded = encoded.to(features[0].dtype).contiguous(memory_format=torch.channels_last)
    finer = functional.interpolate(encoded, scale_factor=2.0, mode="bilinear")
    levels = [finer, encoded, functional.avg_pool2d(encoded, 2)]
    return [torch.cat(pair, dim=1) for pair in zip(features, levels, strict=True)]
