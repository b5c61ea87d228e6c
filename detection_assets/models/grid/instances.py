"""Masks and attributes, read from a window around each box, so that small objects get as much detail as large."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import roi_align

from detection_assets.models.base import Losses, Targets
from detection_assets.models.detections import Detections
from detection_assets.models.layers import AttributeHead, conv, mask_windows, weighted_mean

DETAIL_STRIDE = 4
SIDE = 14  # of the sampled window; masks come out at twice that
MASK_WEIGHT = 6.0  # beside the class loss
ATTRIBUTE_WEIGHT = 2.0


class FeatureMaps(NamedTuple):
    detail: Tensor  # the backbone's, at DETAIL_STRIDE
    context: Tensor  # the neck's finest level


class Proposals(NamedTuple):
    """The boxes to be described, a row each."""

    image: Tensor  # its place in the batch
    boxes: Tensor
    cell_features: Tensor  # of the cell that predicted it


class InstanceHead(nn.Module):
    def __init__(self, detail_channels: int, channels: int, *, masks: bool, num_attributes: int) -> None:
        super().__init__()
        width = 3 * channels // 8
        self.detail = conv(detail_channels, width, 1)
        self.context = conv(channels, width, 1)
        self.identity = nn.Linear(channels, width)
        self.position = nn.Parameter(torch.zeros(1, width, SIDE, SIDE))
        self.body = nn.Sequential(conv(width, width), conv(width, width), conv(width, width))
        self.mask = nn.Sequential(nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2)) if masks else None
        self.attributes = AttributeHead(width + channels, num_attributes) if num_attributes else None

    def forward(self, maps: FeatureMaps, detections: Detections[Tensor], cell_features: Tensor) -> Detections[Tensor]:
        """The detections, with their masks and attributes."""
        windows, features, summary = self._read(maps, Proposals(detections.image, detections.box, cell_features))
        if self.mask:
            detections = replace(detections, mask=self.mask(features)[:, 0].float().sigmoid(), mask_window=windows)
        if self.attributes:
            detections = replace(detections, attributes=self.attributes(summary).sigmoid())
        return detections

    def losses(
        self, maps: FeatureMaps, proposals: Proposals, targets: Targets, matched_idxs: Tensor, weights: Tensor
    ) -> Losses:
        """`matched_idxs` gives each proposal's object within its image, and `weights` is 0 for background."""
        windows, features, summary = self._read(maps, proposals)
        rows = targets.rows[proposals.image, matched_idxs]
        losses = {}
        if self.mask:
            gt_masks = targets.masks_in(proposals.image, matched_idxs, windows, 2 * SIDE)
            logits = self.mask(features)[:, 0].float()
            errors = functional.binary_cross_entropy_with_logits(logits, gt_masks, reduction="none").mean(dim=(1, 2))
            losses["mask"] = MASK_WEIGHT * weighted_mean(errors, weights * targets.objects.has_mask[rows])
        if self.attributes:
            losses["attributes"] = ATTRIBUTE_WEIGHT * self.attributes.loss(summary, targets, rows, weights)
        return losses

    def _read(self, maps: FeatureMaps, proposals: Proposals) -> tuple[Tensor, Tensor, Tensor]:
        """Each box's window, the feature map over it, and a vector for its attributes."""
        image, boxes, cell_features = proposals
        windows = mask_windows(boxes)
        regions = torch.cat([image[:, None].float(), windows], dim=1)
        context = functional.interpolate(self.context(maps.context), scale_factor=2.0, mode="bilinear")
        merged = self.detail(maps.detail) + context
        features = roi_align(merged.float(), regions, SIDE, 1 / DETAIL_STRIDE, sampling_ratio=1, aligned=True)
        features = features + self.position + self.identity(cell_features)[..., None, None]
        features = self.body(features.contiguous(memory_format=torch.channels_last))
        return windows, features, torch.cat([features.mean(dim=(2, 3)), cell_features], dim=1)
