"""The grid detector's loss and decoding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detection_assets.models import nms
from detection_assets.models.backbones import Backbone, needs_square_input
from detection_assets.models.base import Detector, Targets
from detection_assets.models.grid.instances import DETAIL_STRIDE, InstanceHead, Maps
from detection_assets.models.grid.network import Head, Neck
from detection_assets.models.grid.targets import STRIDES, Cells, assign
from detection_assets.models.layers import paired_iou
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import GridSettings, ModelSettings

IOU_WEIGHT, DISTANCE_WEIGHT = 6.0, 1.5  # beside the class loss
INSTANCES_AN_IMAGE = 12  # sampled at each step for the mask and attribute losses


class Grid(Detector):
    starts_small = True

    def __init__(self, card: ModelCard, *, pretrained: bool = False) -> None:
        super().__init__(card)
        assert isinstance(card.settings, GridSettings) and card.settings.channels
        channels = card.settings.channels
        self.backbone = backbone = Backbone(card, (DETAIL_STRIDE, *STRIDES), pretrained=pretrained)
        self.neck = Neck(backbone.channels[1:], channels)
        self.head = Head(channels, len(card.classes), len(STRIDES))
        self.instances = InstanceHead(card, backbone.channels[0], channels) if card.masks or card.attributes else None

    def _predict(self, images: Tensor) -> tuple[Cells, Tensor, Tensor, Tensor, Maps]:
        detail, *features = self.backbone(images)
        levels = self.neck(features)
        logits, raw, cell_features = self.head(levels)
        return (
            Cells.of(images.shape[2], images.shape[3], images.device),
            logits,
            raw,
            cell_features,
            (detail, levels[0]),
        )

    def forward(self, images: Tensor, *, boxes_only: bool = False) -> dict[str, Tensor]:
        cells, logits, raw, cell_features, maps = self._predict(images)
        found, cell = nms.select(cells.decode(raw), logits.sigmoid(), self.card.max_detections)
        if self.instances and not boxes_only:
            found |= self.instances(maps, found["image"], found["box"], cell_features[found["image"], cell])
        return found

    def loss(self, images: Tensor, targets: Targets) -> Tensor:
        cells, logits, raw, cell_features, maps = self._predict(images)
        boxes = cells.decode(raw)
        with torch.no_grad():
            slots, quality = assign(cells, (images.shape[2], images.shape[3]), boxes, logits.sigmoid(), targets)
            wanted = targets.boxes.gather(1, slots[..., None].expand(-1, -1, 4))
            scores = torch.zeros_like(logits).scatter_(
                2, targets.classes.gather(1, slots)[..., None], quality[..., None]
            )
            sides = (wanted[..., 2:] - wanted[..., :2]).clamp(min=4).repeat(1, 1, 2)
        class_loss = functional.binary_cross_entropy_with_logits(logits, scores, reduction="sum")
        # IoU has no gradient for boxes that do not touch; the distances, relative to the object's size, always do.
        distance = ((raw - cells.encode(wanted)).abs() * 2 * cells.strides / sides).mean(dim=2)
        box_loss = IOU_WEIGHT * (1 - paired_iou(boxes, wanted)) + DISTANCE_WEIGHT * distance
        total = (class_loss + (box_loss * quality).sum()) / quality.sum().clamp(min=len(images))
        if self.instances:
            # The best cells are sampled most, and with their own boxes, since that is what prediction sees.
            count = min(INSTANCES_AN_IMAGE, quality.shape[1])
            cell = (quality * torch.rand_like(quality)).topk(count, dim=1).indices.flatten()
            image = torch.arange(len(images), device=images.device).repeat_interleave(count)
            chosen = (image, cell)
            weights = (quality[chosen] > 0).float()
            total = total + self.instances.loss(
                maps, image, boxes[chosen].detach(), cell_features[chosen], targets, slots[chosen], weights
            )
        return total

    @staticmethod
    def design(settings: ModelSettings) -> dict[str, Any]:
        return {"square_input": needs_square_input(settings.backbone)}

    @staticmethod
    def encode_cells(card: ModelCard, targets: Targets, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Each cell's object slot, or -1, as an untrained network's boxes and scores assign them."""
        cells = Cells.of(*shape, targets.boxes.device)
        boxes = cells.decode(targets.boxes.new_zeros(len(targets.boxes), len(cells.centres), 4))
        slots, quality = assign(
            cells, shape, boxes, boxes.new_ones(1).expand(*boxes.shape[:2], len(card.classes)), targets
        )
        represented = torch.zeros_like(targets.valid, dtype=torch.int64).scatter_add(1, slots, (quality > 0).long()) > 0
        return torch.where(quality > 0, slots, -1).short(), represented

    def class_rows(self) -> dict[str, tuple[int, int]]:
        return {"head.logits.weight": (0, 1), "head.logits.bias": (0, 1)}
