"""YOLOv1's loss and decoding."""

import torch
from torch import Tensor, nn

from detection_assets.models import nms
from detection_assets.models.backbone_settings import BackboneSpec
from detection_assets.models.backbones import Backbone, backbone_rate_shares
from detection_assets.models.base import CellTargets, ClassRows, Design, Detector, Losses, Targets
from detection_assets.models.design import ObjectShapes
from detection_assets.models.detections import Detections
from detection_assets.models.layers import paired_iou
from detection_assets.models.yolo_v1.network import ConvHead, Darknet, DenseHead
from detection_assets.models.yolo_v1.settings import YoloV1Settings
from detection_assets.models.yolo_v1.targets import encode, split, squared, to_xyxy
from detection_assets.settings.card import ModelCard

LAMBDA_COORD = 5.0
LAMBDA_NOOBJ = 0.5


class YoloV1Spec(BackboneSpec):
    grid_size: int
    boxes_per_cell: int


def yolo_losses(predicted: Tensor, gt_grid: Tensor, num_classes: int, unknown: Tensor | None = None) -> Losses:
    """The five terms of the paper's equation 3, summed over cells and averaged over images.

    `unknown` is (batch, S, S, C). An empty cell is spared as far as it takes its content for one of those classes.
    """
    scores, boxes = split(predicted, num_classes)
    gt_scores, gt_boxes = split(gt_grid, num_classes)
    has_object = gt_boxes[..., :1, 0]
    iou = paired_iou(to_xyxy(squared(boxes)), to_xyxy(gt_boxes)).detach()
    responsible = has_object * (iou.argmax(dim=-1, keepdim=True) == torch.arange(iou.shape[-1], device=iou.device))
    terms = {
        "centre": LAMBDA_COORD * responsible * (boxes[..., 1:3] - gt_boxes[..., 1:3]).square().sum(dim=-1),
        "size": LAMBDA_COORD * responsible * (boxes[..., 3:] - gt_boxes[..., 3:].sqrt()).square().sum(dim=-1),
        "object": responsible * (boxes[..., 0] - iou).square(),  # confidence is Pr(object) × IoU
        "no_object": LAMBDA_NOOBJ * (1 - responsible) * boxes[..., 0].square(),
        "class": has_object * (scores - gt_scores).square(),
    }
    if unknown is not None:
        shares = scores.detach().clamp(min=1e-6)
        spared = (shares * unknown).sum(dim=-1, keepdim=True) / shares.sum(dim=-1, keepdim=True)
        terms["no_object"] = terms["no_object"] * (1 - spared * (1 - has_object))
    return {name: term.sum() / len(predicted) for name, term in terms.items()}


def _cell_boxes(image_size: int, grid_size: int, device: torch.device) -> Tensor:
    """(S × S, 4) xyxy, row by row."""
    side = image_size / grid_size
    starts = torch.arange(grid_size, device=device) * side
    corners = torch.stack(torch.meshgrid(starts, starts, indexing="xy"), dim=-1).flatten(0, 1)
    return torch.cat([corners, corners + side], dim=1)


class YoloV1(Detector[YoloV1Settings]):
    fixed_shapes = True
    exports_to_onnx = True
    uses_muon = True

    backbone: nn.Module
    head: DenseHead | ConvHead

    def __init__(self, card: ModelCard, start: YoloV1Settings | None = None) -> None:
        super().__init__(card)
        self.spec = spec = YoloV1Spec(**card.network)
        depth = len(card.classes) + 5 * spec.boxes_per_cell
        if spec.backbone == "darknet":
            self.backbone = Darknet()
            self.head = DenseHead(card.image_size, spec.grid_size, depth)
        else:
            self.backbone = backbone = Backbone(spec, card.image_size, [32], start)
            self.head = ConvHead(backbone.channels[0], spec.grid_size, depth)
        with torch.no_grad():  # boxes start mid-cell and unlike in size, so that each can specialise
            scores, boxes = split(self.head.output.bias.view(-1, depth).zero_(), len(card.classes))
            scores.fill_(1 / len(card.classes))
            boxes[..., 1:3] = 0.5
            boxes[..., 3:] = torch.linspace(0.3, 0.5, spec.boxes_per_cell)[:, None]

    @staticmethod
    def design(settings: YoloV1Settings, shapes: ObjectShapes) -> Design:
        return Design(YoloV1Spec.model_validate(settings, from_attributes=True).model_dump(), square_input=True)

    def forward(
        self, images: Tensor, min_scores: Tensor | None = None, *, boxes_only: bool = False
    ) -> Detections[Tensor]:
        scores, boxes = split(self.head(self.backbone(images)[0]).float(), len(self.card.classes))
        scores = boxes[..., :1].clamp(0, 1) * scores[..., None, :].clamp(0, 1)
        corners = to_xyxy(squared(boxes)) * self.card.image_size
        return nms.select(corners.flatten(1, 3), scores.flatten(1, 3), self.card.max_detections, min_scores)[0]

    @property
    def can_be_recorded(self) -> bool:
        return True

    def losses(self, images: Tensor, targets: Targets) -> Losses:
        num_classes = len(self.card.classes)
        gt_grid, _ = encode(targets, self.card.image_size, self.spec.grid_size, self.spec.boxes_per_cell, num_classes)
        unknown = None
        if targets.unknown:
            centres = _cell_boxes(self.card.image_size, self.spec.grid_size, images.device).view(1, -1, 2, 2).mean(2)
            unknown = targets.unknown.at(centres).unflatten(1, gt_grid.shape[1:3])
        maps = self.backbone(images)
        losses = yolo_losses(self.head(maps[0]).float(), gt_grid, num_classes, unknown)
        return losses | self.backbone.losses(maps) if isinstance(self.backbone, Backbone) else losses

    @staticmethod
    def encode_cells(card: ModelCard, targets: Targets, shape: tuple[int, int]) -> CellTargets:
        """An image's value is the paper's S×S×(C + 5B) tensor."""
        spec = YoloV1Spec(**card.network)
        gt_grid, owners = encode(targets, card.image_size, spec.grid_size, spec.boxes_per_cell, len(card.classes))
        return CellTargets(gt_grid, owners, _cell_boxes(card.image_size, spec.grid_size, gt_grid.device))

    def pretrained_backbone(self) -> list[Tensor]:
        return list(backbone_rate_shares(self.backbone, self.spec))

    def rate_shares(self) -> dict[Tensor, float]:
        return backbone_rate_shares(self.backbone, self.spec)

    def class_rows(self) -> dict[str, ClassRows]:
        if isinstance(self.head, DenseHead):
            return {}
        return {"head.output.weight": ClassRows(), "head.output.bias": ClassRows()}
