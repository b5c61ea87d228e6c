"""Small pieces that several detectors use."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detection_assets.models.base import Targets


def conv(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, activation: nn.Module | None = None
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        activation or nn.ReLU(inplace=True),
    )


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of xyxy boxes that broadcast. torchvision has only the all-pairs form."""
    overlap = _area(torch.maximum(first[..., :2], second[..., :2]), torch.minimum(first[..., 2:], second[..., 2:]))
    return overlap / (_area(first[..., :2], first[..., 2:]) + _area(second[..., :2], second[..., 2:]) - overlap + 1e-9)


def _area(start: Tensor, end: Tensor) -> Tensor:
    sides = (end - start).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """0, and not NaN, where nothing has weight."""
    return (values * weights).sum() / weights.sum().clamp(min=1)


class AttributeHead(nn.Module):
    """Multi-label attributes from a feature vector an object."""

    def __init__(self, in_features: int, num_attributes: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(in_features, 128)
        self.logits = nn.Linear(128, num_attributes)
        nn.init.constant_(self.logits.bias, -2)

    def forward(self, features: Tensor) -> Tensor:
        return self.logits(self.hidden(features).relu()).float()

    def loss(self, features: Tensor, targets: Targets, rows: Tensor, weights: Tensor) -> Tensor:
        """Objects whose attributes are unknown stay out of it."""
        gt_attributes = targets.objects.attributes[rows].float()
        losses = functional.binary_cross_entropy_with_logits(self(features), gt_attributes, reduction="none")
        # Between a sum and a mean, so that 3 attributes and 300 both get a useful share of the gradient.
        return (
            weighted_mean(losses.sum(dim=1), weights * targets.objects.attributes_known[rows])
            / gt_attributes.shape[1] ** 0.5
        )
