"""The paper's network, and a head for timm backbones. Both give (batch, S, S, C + 5B)."""

import math

from torch import Tensor, nn
from torch.nn import functional

from detection_assets.models.layers import conv

# Figure 3 of the paper, as (kernel, filters, stride); None is a 2×2 max pool.
_DARKNET = [
    (7, 64, 2), None,
    (3, 192, 1), None,
    (1, 128, 1), (3, 256, 1), (1, 256, 1), (3, 512, 1), None,
    *[(1, 256, 1), (3, 512, 1)] * 4, (1, 512, 1), (3, 1024, 1), None,
    *[(1, 512, 1), (3, 1024, 1)] * 2, (3, 1024, 1), (3, 1024, 2),
    (3, 1024, 1), (3, 1024, 1),
]  # fmt: skip


def _leaky() -> nn.Module:
    return nn.LeakyReLU(0.1, inplace=True)


class Darknet(nn.Module):
    """The 24 convolutions, each with batch norm."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        channels = 3
        for layer in _DARKNET:
            if layer is None:
                self.layers.append(nn.MaxPool2d(2))
            else:
                kernel, filters, stride = layer
                self.layers.append(conv(channels, filters, kernel, stride, _leaky()))
                channels = filters

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.layers(images / 255)]


class DenseHead(nn.Module):
    """The paper's two dense layers, with dropout between them."""

    def __init__(self, image_size: int, grid_size: int, depth: int) -> None:
        super().__init__()
        self.shape = (grid_size, grid_size, depth)
        side = math.ceil(image_size / 64)  # Darknet's stride
        self.hidden = nn.Sequential(
            nn.Flatten(), nn.Linear(1024 * side**2, 4096), nn.LayerNorm(4096), _leaky(), nn.Dropout(0.5)
        )
        self.output = nn.Linear(4096, grid_size**2 * depth)
        nn.init.normal_(self.output.weight, std=1e-3)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.hidden(features)).unflatten(1, self.shape)


class ConvHead(nn.Module):
    """Four added convolutions, as in the paper, then one shared by all cells, which needs far less data."""

    def __init__(self, channels: int, grid_size: int, depth: int) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.before = nn.Sequential(conv(channels, 256, 1, 1, _leaky()), conv(256, 256, 3, 1, _leaky()))
        self.after = nn.Sequential(conv(256, 256, 3, 1, _leaky()), conv(256, 256, 3, 1, _leaky()))
        self.output = nn.Linear(256, depth)
        nn.init.normal_(self.output.weight, std=1e-3)

    def forward(self, features: Tensor) -> Tensor:
        features = functional.interpolate(self.before(features), (self.grid_size, self.grid_size), mode="bilinear")
        return self.output(self.after(features).permute(0, 2, 3, 1))
