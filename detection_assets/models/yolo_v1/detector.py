"""YOLOv1's loss and decoding."""

from typing import Any

import torch
from torch import Tensor

from detection_assets.models import nms
from detection_assets.models.backbones import Backbone
from detection_assets.models.base import Detector, Targets
from detection_assets.models.layers import paired_iou
from detection_assets.models.yolo_v1.network import ConvHead, Darknet, DenseHead
from detection_assets.models.yolo_v1.targets import encode, split, squared, to_xyxy
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import ModelSettings, YoloV1Settings

LAMBDA_COORD, LAMBDA_NOOBJ = 5.0, 0.5


def yolo_loss(predicted: Tensor, wanted: Tensor, classes: int) -> Tensor:
    """Equation 3 of the paper, summed over cells and averaged over images."""
    (scores, boxes), (wanted_scores, wanted_boxes) = split(predicted, classes), split(wanted, classes)
    has_object = wanted_boxes[..., :1, 0]
    iou = paired_iou(to_xyxy(squared(boxes)), to_xyxy(wanted_boxes)).detach()
    responsible = has_object * (iou.argmax(dim=-1, keepdim=True) == torch.arange(iou.shape[-1], device=iou.device))
    centre = (boxes[..., 1:3] - wanted_boxes[..., 1:3]).square().sum(dim=-1)
    size = (boxes[..., 3:] - wanted_boxes[..., 3:].sqrt()).square().sum(dim=-1)
    terms = (
        LAMBDA_COORD * responsible * centre,
        LAMBDA_COORD * responsible * size,
        responsible * (boxes[..., 0] - iou).square(),  # confidence is Pr(object) × IoU
        LAMBDA_NOOBJ * (1 - responsible) * boxes[..., 0].square(),
        has_object * (scores - wanted_scores).square(),
    )
    return torch.stack([term.sum() for term in terms]).sum() / len(predicted)


class YoloV1(Detector):
    predicts_instances = False

    def __init__(self, card: ModelCard, *, pretrained: bool = False) -> None:
        super().__init__(card)
        settings = card.settings
        assert isinstance(settings, YoloV1Settings)
        depth = len(card.classes) + 5 * settings.boxes_per_cell
        self.head: DenseHead | ConvHead
        if settings.backbone == "darknet":
            self.backbone, self.head = Darknet(), DenseHead(card.image_size, settings.grid_size, depth)
        else:
            self.backbone = backbone = Backbone(card, [32], pretrained=pretrained)
            self.head = ConvHead(backbone.channels[0], settings.grid_size, depth)
        with torch.no_grad():  # boxes start mid-cell and unlike in size, so that each can specialise
            scores, boxes = split(self.head.output.bias.view(-1, depth).zero_(), len(card.classes))
            scores.fill_(1 / len(card.classes))
            boxes[..., 1:3] = 0.5
            boxes[..., 3:] = torch.linspace(0.3, 0.5, settings.boxes_per_cell)[:, None]

    def _predict(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images)[0]).float()

    def forward(self, images: Tensor, *, boxes_only: bool = False) -> dict[str, Tensor]:
        scores, boxes = split(self._predict(images), len(self.card.classes))
        scores = boxes[..., :1].clamp(0, 1) * scores[..., None, :].clamp(0, 1)
        corners = to_xyxy(squared(boxes)) * self.card.image_size
        return nms.select(corners.flatten(1, 3), scores.flatten(1, 3), self.card.max_detections)[0]

    def loss(self, images: Tensor, targets: Targets) -> Tensor:
        wanted, _ = self.encode_cells(self.card, targets, (images.shape[2], images.shape[3]))
        return yolo_loss(self._predict(images), wanted, len(self.card.classes))

    @staticmethod
    def design(settings: ModelSettings) -> dict[str, Any]:
        return {"square_input": True}

    @staticmethod
    def encode_cells(card: ModelCard, targets: Targets, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        assert isinstance(card.settings, YoloV1Settings)
        return encode(
            targets, card.image_size, card.settings.grid_size, card.settings.boxes_per_cell, len(card.classes)
        )

    def class_rows(self) -> dict[str, tuple[int, int]]:
        return {"head.output.weight": (0, 1), "head.output.bias": (0, 1)} if isinstance(self.head, ConvHead) else {}
