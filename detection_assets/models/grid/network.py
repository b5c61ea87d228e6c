"""The layers between the backbone and the cells' predictions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from detection_assets.models.layers import conv


def _doubled(maps: Tensor) -> Tensor:
    return functional.interpolate(maps, scale_factor=2.0)


class Neck(nn.Module):
    """Passes context down to the fine levels, then detail back up to the coarse ones."""

    def __init__(self, inputs: Sequence[int], channels: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(conv(count, channels, 1) for count in inputs)
        self.down = nn.ModuleList(conv(channels, channels) for _ in inputs)
        self.shrink = nn.ModuleList(conv(channels, channels, stride=2) for _ in inputs[1:])
        self.up = nn.ModuleList(conv(channels, channels) for _ in inputs[1:])

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """(batch, channels, height, width) maps in and out, finest first, each half the size of the one before."""
        levels = [lateral(feature) for lateral, feature in zip(self.lateral, features, strict=True)]
        for level in reversed(range(len(levels))):
            merged = levels[level]
            if level + 1 < len(levels):
                merged = merged + _doubled(levels[level + 1])
            levels[level] = merged + self.down[level](merged)
        for level in range(1, len(levels)):
            merged = levels[level] + self.shrink[level - 1](levels[level - 1])
            levels[level] = merged + self.up[level - 1](merged)
        return levels


class Tower(nn.Module):
    """One convolution for all levels, so that few images train it well, with statistics for each level."""

    def __init__(self, channels: int, levels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(levels))

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [norm(self.conv(level)).relu_() for level, norm in zip(levels, self.norms, strict=True)]


def cells(levels: Sequence[Tensor]) -> Tensor:
    """(batch, cells, channels): the levels in order, each row by row."""
    batch, channels = levels[-1].shape[:2]  # ONNX Runtime copies a map to read its shape, so the smallest's serves
    return torch.cat([level.permute(0, 2, 3, 1).reshape(batch, -1, channels) for level in levels], dim=1)


class Head(nn.Module):
    def __init__(self, channels: int, classes: int, levels: int) -> None:
        super().__init__()
        self.class_tower = Tower(channels, levels)
        self.box_tower = Tower(channels, levels)
        self.logits = nn.Linear(channels, classes)
        self.distances = nn.Linear(channels, 4)
        nn.init.constant_(self.logits.bias, -math.log(99 * classes**0.5))  # few cells hold an object
        nn.init.normal_(self.distances.weight, std=0.01)
        nn.init.zeros_(self.distances.bias)

    def forward(self, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Each cell's class logits, raw distances to the box's sides, and features, all (batch, cells, …)."""
        class_features = cells(self.class_tower(levels))
        box_features = cells(self.box_tower(levels))
        with torch.autocast(class_features.device.type, enabled=False):  # bfloat16 would move boxes by pixels
            return self.logits(class_features.float()), self.distances(box_features.float()), class_features
