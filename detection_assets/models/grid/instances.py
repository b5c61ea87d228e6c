"""Masks and attributes, read from a window around each box, so that small objects get as much detail as large."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import roi_align

from detection_assets.models.base import Targets
from detection_assets.models.layers import AttributeHead, conv, weighted_mean
from detection_assets.settings.card import ModelCard

DETAIL_STRIDE = 4
SIDE = 14  # of the sampled window; masks come out at twice that
MARGIN = 0.15  # lets a mask make up for a box that is a little tight

Maps = tuple[Tensor, Tensor]  # the backbone's features at DETAIL_STRIDE, and the neck's finest level


class InstanceHead(nn.Module):
    def __init__(self, card: ModelCard, detail_channels: int, channels: int) -> None:
        super().__init__()
        width = 3 * channels // 8
        self.detail, self.context = conv(detail_channels, width, 1), conv(channels, width, 1)
        self.identity = nn.Linear(channels, width)
        self.position = nn.Parameter(torch.zeros(1, width, SIDE, SIDE))
        self.body = nn.Sequential(conv(width, width), conv(width, width), conv(width, width))
        self.mask = nn.Sequential(nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2)) if card.masks else None
        self.attributes = AttributeHead(card, width + channels) if card.attributes else None

    def _read(self, maps: Maps, image: Tensor, boxes: Tensor, cell_features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each box's window, the feature map over it, and a vector for its attributes."""
        detail, finest = maps
        margin = (boxes[:, 2:] - boxes[:, :2]) * MARGIN + 1
        windows = torch.cat([boxes[:, :2] - margin, boxes[:, 2:] + margin], dim=1)
        regions = torch.cat([image[:, None].float(), windows], dim=1)
        merged = self.detail(detail) + functional.interpolate(self.context(finest), scale_factor=2.0, mode="bilinear")
        features = roi_align(merged.float(), regions, SIDE, 1 / DETAIL_STRIDE, sampling_ratio=1, aligned=True)
        features = features + self.position + self.identity(cell_features)[..., None, None]
        features = self.body(features.contiguous(memory_format=torch.channels_last))
        return windows, features, torch.cat([features.mean(dim=(2, 3)), cell_features], dim=1)

    def forward(self, maps: Maps, image: Tensor, boxes: Tensor, cell_features: Tensor) -> dict[str, Tensor]:
        windows, features, summary = self._read(maps, image, boxes, cell_features)
        found = {"mask": self.mask(features)[:, 0].float().sigmoid(), "mask_window": windows} if self.mask else {}
        return found | ({"attributes": self.attributes(summary).sigmoid()} if self.attributes else {})

    def loss(
        self,
        maps: Maps,
        image: Tensor,
        boxes: Tensor,
        cell_features: Tensor,
        targets: Targets,
        slots: Tensor,
        weights: Tensor,
    ) -> Tensor:
        windows, features, summary = self._read(maps, image, boxes, cell_features)
        rows, total = targets.rows[image, slots], weights.new_zeros(())
        if self.mask:
            wanted = targets.masks_in(image, slots, windows, 2 * SIDE)
            losses = functional.binary_cross_entropy_with_logits(
                self.mask(features)[:, 0].float(), wanted, reduction="none"
            )
            total = total + 6 * weighted_mean(losses.mean(dim=(1, 2)), weights * targets.objects.has_mask[rows])
        if self.attributes:
            total = total + 2 * self.attributes.loss(summary, targets, rows, weights)
        return total
