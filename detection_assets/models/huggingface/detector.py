"""A transformers detector behind our protocol, with its own loss."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from detection_assets.models.base import Detector, Targets, carry_rows
from detection_assets.models.huggingface import checkpoint
from detection_assets.models.nms import MIN_SCORE
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import HuggingFaceSettings, ModelSettings

BACKBONE_RATE = 0.1  # as the DETR family is trained
CLASS_RATE = 20  # the class layers have the most to learn


class HuggingFace(Detector):
    predicts_instances = fixed_shapes = exports_to_onnx = uses_muon = False

    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard, *, pretrained: bool = False) -> None:
        super().__init__(card)
        assert isinstance(card.settings, HuggingFaceSettings)
        self.network = checkpoint.untrained(card.architecture["config"], card.classes)
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(card.architecture[name]).float().view(1, 3, 1, 1))
        if pretrained:
            self._adopt(checkpoint.published(card.settings.checkpoint))

    @cached_property
    def _by_class(self) -> set[str]:
        """The tensors that run over the classes are those that grow with one class more."""
        with torch.device("meta"):
            larger = checkpoint.untrained(self.card.architecture["config"], [*self.card.classes, ""]).state_dict()
        return {name for name, tensor in self.network.state_dict().items() if tensor.shape != larger[name].shape}

    def _adopt(self, published: Any) -> None:
        """A class that the checkpoint knows by name starts as itself, and any other as the mean of them all."""
        known = [published.config.id2label[label].casefold() for label in range(published.config.num_labels)]
        weights, own = published.state_dict(), self.network.state_dict()
        for name in self._by_class:
            own[name][:] = weights[name][: len(known)].mean(dim=0)
            carry_rows(weights[name], known, own[name], [label.casefold() for label in self.card.classes])
        self.network.load_state_dict(weights | {name: own[name] for name in self._by_class})

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules() if self.card.settings.pretrained else ():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()  # small batches would only blur pretrained statistics
        return self

    def forward(self, images: Tensor, *, boxes_only: bool = False) -> dict[str, Tensor]:
        output, classes = self.network(pixel_values=(images - self.mean) / self.std), len(self.card.classes)
        logits = output.logits.float()
        # The original DETR has a softmax with a class for nothing. Its successors have a sigmoid a class.
        scores = (logits.softmax(dim=2)[..., :classes] if logits.shape[2] > classes else logits.sigmoid()).flatten(1)
        scores, places = scores.topk(min(self.card.max_detections, scores.shape[1]), dim=1)
        image, kept = (scores > MIN_SCORE).nonzero(as_tuple=True)
        boxes = output.pred_boxes.float()[image, places[image, kept] // classes]
        return {
            "image": image,
            "box": box_convert(boxes, "cxcywh", "xyxy") * _extent(images),
            "score": scores[image, kept],
            "label": places[image, kept] % classes,
        }

    def loss(self, images: Tensor, targets: Targets) -> Tensor:
        boxes = box_convert(targets.boxes / _extent(images), "xyxy", "cxcywh")
        labels = [
            {"class_labels": classes[valid], "boxes": own[valid]}
            for own, classes, valid in zip(boxes, targets.classes, targets.valid, strict=True)
        ]
        return self.network(pixel_values=(images - self.mean) / self.std, labels=labels).loss.float()

    @staticmethod
    def design(settings: ModelSettings) -> dict[str, Any]:
        assert isinstance(settings, HuggingFaceSettings)
        return checkpoint.describe(settings.checkpoint)

    def rate_shares(self) -> dict[Tensor, float]:
        return {
            parameter: CLASS_RATE if name in self._by_class else BACKBONE_RATE if "backbone" in name else 1.0
            for name, parameter in self.network.named_parameters()
            if self.card.settings.pretrained
        }

    def class_rows(self) -> dict[str, tuple[int, int]]:
        return {f"network.{name}": (0, 1) for name in self._by_class}


def _extent(images: Tensor) -> Tensor:
    return images.new_tensor([images.shape[3], images.shape[2]] * 2)
