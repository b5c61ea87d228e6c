"""Small pieces that several detectors use."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from detection_assets.models.base import Targets, crop_windows
from detection_assets.models.detections import Detections

WINDOW_MARGIN = 0.15  # lets a mask make up for a box that is a little tight
CROPPED_MASK_SIDE = 128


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


def extent_of(images: Tensor) -> Tensor:
    """Their width and height."""
    return torch.stack([images.new_full((), images.shape[3]), images.new_full((), images.shape[2])])


def mask_windows(boxes: Tensor) -> Tensor:
    margin = (boxes[:, 2:] - boxes[:, :2]) * WINDOW_MARGIN + 1
    return torch.cat([boxes[:, :2] - margin, boxes[:, 2:] + margin], dim=1)


def with_masks(detections: Detections[Tensor], logits: Tensor, extent: Tensor) -> Detections[Tensor]:
    """Crop (detections, rows, columns) `logits`, which cover whole images of `extent`, to a window around each box."""
    windows = mask_windows(detections.box)
    whole_image = functional.pad(extent, (2, 0))[None]
    cropped = crop_windows(logits, whole_image, windows, CROPPED_MASK_SIDE, padding="border")
    return replace(detections, mask=cropped.sigmoid(), mask_window=windows)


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
