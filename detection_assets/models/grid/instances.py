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
WIDTH = 32
MARGIN = 0.15  # lets a mask make up for a box that is a little tight
PIXELS = True


class InstanceHead(nn.Module):
    def __init__(self, card: ModelCard, detail_channels: int, channels: int) -> None:
        super().__init__()
        self.detail, self.context = conv(detail_channels, WIDTH, 1), conv(channels, WIDTH, 1)
        self.pixels = nn.Conv2d(3, WIDTH, 2, stride=2)
        self.identity = nn.Linear(channels, WIDTH)
        self.position = nn.Parameter(torch.zeros(1, WIDTH, SIDE, SIDE))
        self.body = nn.Sequential(conv(WIDTH, WIDTH), conv(WIDTH, WIDTH), conv(WIDTH, WIDTH))
        self.mask = nn.Sequential(nn.Conv2d(WIDTH, 4, 3, padding=1), nn.PixelShuffle(2)) if card.masks else None
        self.attributes = AttributeHead(card, WIDTH + channels) if card.attributes else None

    def _read(self, maps: tuple[Tensor, Tensor, Tensor], image: Tensor, boxes: Tensor, cell_features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each box's window, the feature map over it, and a vector for its attributes.

        `maps` are the images, the backbone's stride-4 features and the neck's finest level.
        """
        images, detail, finest = maps
        margin = (boxes[:, 2:] - boxes[:, :2]) * MARGIN + 1
        windows = torch.cat([boxes[:, :2] - margin, boxes[:, 2:] + margin], dim=1)
        regions = torch.cat([image[:, None].float(), windows], dim=1)
        merged = self.detail(detail) + functional.interpolate(self.context(finest), scale_factor=2.0, mode="bilinear")
        features = roi_align(merged.float(), regions, SIDE, 1 / DETAIL_STRIDE, sampling_ratio=1, aligned=True)
        features = features + self.position + self.identity(cell_features)[..., None, None]
        if PIXELS:  # the pixels themselves give edges that are finer than any feature map
            features = features + self.pixels(roi_align(images, regions, 2 * SIDE, 1.0, sampling_ratio=1, aligned=True) / 64 - 2)
        features = self.body(features.contiguous(memory_format=torch.channels_last))
        return windows, features, torch.cat([features.mean(dim=(2, 3)), cell_features], dim=1)

    def forward(self, maps: tuple[Tensor, Tensor, Tensor], image: Tensor, boxes: Tensor, cell_features: Tensor) -> dict[str, Tensor]:
        windows, features, summary = self._read(maps, image, boxes, cell_features)
        found = {"mask": self.mask(features)[:, 0].float().sigmoid(), "mask_window": windows} if self.mask else {}
        return found | ({"attributes": self.attributes(summary).sigmoid()} if self.attributes else {})

    def loss(
        self, maps: tuple[Tensor, Tensor, Tensor], image: Tensor, boxes: Tensor, cell_features: Tensor, targets: Targets, slots: Tensor, weights: Tensor
    ) -> Tensor:
        windows, features, summary = self._read(maps, image, boxes, cell_features)
        rows, total = targets.rows[image, slots], weights.new_zeros(())
        if self.mask:
            wanted = targets.masks_in(image, slots, windows, 2 * SIDE)
            losses = functional.binary_cross_entropy_with_logits(self.mask(features)[:, 0].float(), wanted, reduction="none")
            total = total + 4 * weighted_mean(losses.mean(dim=(1, 2)), weights * targets.objects.has_mask[rows])
        if self.attributes:
            total = total + self.attributes.loss(summary, targets, rows, weights)
        return total
