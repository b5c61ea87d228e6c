"""A frozen vision transformer, whose features join the backbone's."""

from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from detection_assets.geometry.boxes import round_up
from detection_assets.models.base import Origin
from detection_assets.models.feature_cache import StoredFeatures, key_of, weights_key
from detection_assets.models.vision_transformers import vision_transformer
from detection_assets.settings import card

STRIDE = 16  # images are scaled until a patch covers this
DEPTHS = (0.5, 0.75, 1)  # after these shares of its blocks, the tokens are read


class Encoder(nn.Module):
    """Gives `channels` features at `STRIDE`. Only their projection is trained."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, channels: int, *, pretrained: bool) -> None:
        super().__init__()
        self.body = vision_transformer(name, pretrained=pretrained).requires_grad_(False).eval()
        self.read_blocks = [max(round(share * len(self.body.blocks)), 1) - 1 for share in DEPTHS]
        self.projection = nn.Linear(len(set(self.read_blocks)) * self.body.embed_dim, channels)
        self.cache: StoredFeatures | None = None
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, 255 * torch.tensor(self.body.pretrained_cfg[statistic]).view(3, 1, 1))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def keep_features_in(self, folder: Path) -> None:
        if self.mean.is_cpu:  # a GPU is quick enough to encode each augmented image
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
            self.cache = StoredFeatures(folder / f"{weights_key(self.body)}-{dtype}")

    def forward(self, images: Tensor, origin: Origin | None = None) -> Tensor:
        """With a cache, augmented images get the features of their `origin`, moved as their pixels were."""
        if not self.cache:
            return self._projected(self._tokens(images))
        if not origin:
            return torch.cat([self._projected(self._cached_tokens(image)) for image in images.split(1)])
        _, height, width, _ = origin.images.shape
        maps = []
        for image, size in zip(origin.images, origin.sizes.tolist(), strict=True):
            columns, rows = (round_up(side, card.STRIDE) for side in size)
            features = self._projected(self._cached_tokens(image[None, :rows, :columns].permute(0, 3, 1, 2)))
            padding = (0, (width - columns) // STRIDE, 0, (height - rows) // STRIDE)
            maps.append(functional.pad(features, padding, mode="replicate"))
        return origin.warp(torch.cat(maps), STRIDE)

    def _projected(self, tokens: Tensor) -> Tensor:
        return self.projection(tokens.float()).permute(0, 3, 1, 2)

    def _cached_tokens(self, image: Tensor) -> Tensor:
        assert self.cache
        key = key_of(image)
        if (tokens := self.cache.get(key)) is None:
            tokens = self._tokens(image.float()).half()
            self.cache.offer(key, tokens)
        return tokens

    def _tokens(self, images: Tensor) -> Tensor:
        """(batch, rows, columns, features). timm's own way of fitting the positions to a size has no ONNX form."""
        body = self.body
        rows = images.shape[2] // STRIDE
        columns = images.shape[3] // STRIDE
        patch = body.patch_embed.patch_size[0]
        pixels = functional.interpolate(
            (images - self.mean) / self.std, (rows * patch, columns * patch), mode="bilinear"
        )
        first_patch = 0 if body.no_embed_class else body.num_prefix_tokens
        positions = body.pos_embed[:, first_patch:].unflatten(1, body.patch_embed.grid_size).permute(0, 3, 1, 2)
        patches = body.patch_embed.proj(pixels) + functional.interpolate(positions, (rows, columns), mode="bicubic")
        tokens = patches.flatten(2).transpose(1, 2)
        if leading := [token for token in (body.cls_token, body.reg_token) if token is not None]:
            prefix = torch.cat(leading, dim=1) + (body.pos_embed[:, :first_patch] if first_patch else 0)
            tokens = torch.cat([prefix.expand(images.shape[0], -1, -1), tokens], dim=1)
        tokens = body.norm_pre(tokens)
        read = []
        for number, block in enumerate(body.blocks):
            tokens = block(tokens)
            if number in self.read_blocks:
                read.append(body.norm(tokens[:, body.num_prefix_tokens :]))
        features = torch.cat(read, dim=2)
        return features.reshape(-1, rows, columns, features.shape[2])
