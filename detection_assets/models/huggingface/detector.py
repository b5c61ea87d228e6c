"""A transformers detector behind our protocol, with its own loss."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from detection_assets.models.base import ClassRows, Design, Detector, Losses, Targets, carry_rows
from detection_assets.models.design import ObjectShapes
from detection_assets.models.detections import Detections
from detection_assets.models.huggingface import checkpoint
from detection_assets.models.huggingface.settings import HuggingFaceSettings
from detection_assets.models.nms import MIN_SCORE
from detection_assets.settings.card import ModelCard

BACKBONE_RATE = 0.1  # as the DETR family is trained
CLASS_RATE = 20  # the class layers have the most to learn


class HuggingFace(Detector[HuggingFaceSettings]):
    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard, start: HuggingFaceSettings | None = None) -> None:
        super().__init__(card)
        self.spec = checkpoint.CheckpointSpec(**card.network)
        self.network = checkpoint.untrained(self.spec.config, card.classes)
        self.register_buffer("mean", 255 * torch.tensor(self.spec.mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(self.spec.std).view(1, 3, 1, 1))
        if start and start.pretrained:
            self._adopt(checkpoint.published(start.checkpoint))

    @staticmethod
    def design(settings: HuggingFaceSettings, shapes: ObjectShapes) -> Design:
        spec, square_input = checkpoint.describe(settings.checkpoint, pretrained=settings.pretrained)
        return Design(spec.model_dump(), square_input)

    @cached_property
    def _by_class(self) -> set[str]:
        """The tensors that run over the classes are those that grow with one class more."""
        with torch.device("meta"):
            larger = checkpoint.untrained(self.spec.config, [*self.card.classes, ""]).state_dict()
        return {name for name, tensor in self.network.state_dict().items() if tensor.shape != larger[name].shape}

    def _adopt(self, published: Any) -> None:
        """A class that the checkpoint knows by name starts as itself, and any other as the mean of them all."""
        known = [published.config.id2label[label].casefold() for label in range(published.config.num_labels)]
        classes = [name.casefold() for name in self.card.classes]
        weights = published.state_dict()
        ours = self.network.state_dict()
        for name in self._by_class:
            ours[name][:] = weights[name][: len(known)].mean(dim=0)
            carry_rows(weights[name], known, ours[name], classes, ClassRows())
        self.network.load_state_dict(weights | {name: ours[name] for name in self._by_class})

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules() if self.spec.pretrained else ():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()  # small batches would only blur pretrained statistics
        return self

    def forward(self, images: Tensor, *, boxes_only: bool = False) -> Detections[Tensor]:
        output = self.network(pixel_values=(images - self.mean) / self.std)
        classes = len(self.card.classes)
        logits = output.logits.float()
        # The original DETR has a softmax with a class for nothing. Its successors have a sigmoid a class.
        scores = (logits.softmax(dim=2)[..., :classes] if logits.shape[2] > classes else logits.sigmoid()).flatten(1)
        scores, places = scores.topk(min(self.card.max_detections, scores.shape[1]), dim=1)
        image, kept = (scores > MIN_SCORE).nonzero(as_tuple=True)
        boxes = output.pred_boxes.float()[image, places[image, kept] // classes]
        return Detections(
            image=image,
            box=box_convert(boxes, "cxcywh", "xyxy") * _extent(images),
            score=scores[image, kept],
            label=places[image, kept] % classes,
        )

    def losses(self, images: Tensor, targets: Targets) -> Losses:
        """The checkpoint's own terms, each summed over the decoder's layers."""
        gt_boxes = box_convert(targets.boxes / _extent(images), "xyxy", "cxcywh")
        labels = [
            {"class_labels": classes[valid], "boxes": boxes[valid]}
            for boxes, classes, valid in zip(gt_boxes, targets.classes, targets.valid, strict=True)
        ]
        output = self.network(pixel_values=(images - self.mean) / self.std, labels=labels)
        return _weighted_terms(output.loss, output.loss_dict)

    def rate_shares(self) -> dict[Tensor, float]:
        parameters = dict(self.network.named_parameters()) if self.spec.pretrained else {}
        shares = {parameter: BACKBONE_RATE for name, parameter in parameters.items() if "backbone" in name}
        return shares | {parameter: CLASS_RATE for name, parameter in parameters.items() if name in self._by_class}

    def class_rows(self) -> dict[str, ClassRows]:
        return {f"network.{name}": ClassRows() for name in self._by_class}


def _weighted_terms(total: Tensor, terms: Losses) -> Losses:
    """The families keep their terms' weights in no common place, but each is the total's derivative by its term."""
    terms = {name: term for name, term in terms.items() if term.requires_grad}
    if not terms:
        return {"total": total.float()}
    weights = torch.autograd.grad(total, list(terms.values()), retain_graph=True, materialize_grads=True)
    losses: Losses = {}
    for (name, term), weight in zip(terms.items(), weights, strict=True):
        kind = name.removeprefix("loss_").partition("_")[0]  # `loss_giou_aux_3` is `giou`
        losses[kind] = losses.get(kind, 0) + (weight * term).float()
    return losses


def _extent(images: Tensor) -> Tensor:
    return images.new_tensor([images.shape[3], images.shape[2]] * 2)
