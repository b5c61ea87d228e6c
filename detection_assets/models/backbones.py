"""Any timm model as a feature pyramid."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any, Self

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from detection_assets.errors import TransientError, UserError
from detection_assets.models.backbone_settings import BackboneSettings, BackboneSpec

FROZEN_STRIDE = 4
BACKBONE_RATE = 0.12  # of the learning rate, where the backbone is pretrained
FREE_RMS = 10  # of a feature map, up to which it adds no loss

# timm warns that the classifier's weights go unused, as they always do here.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


def download_error(name: str, error: Exception) -> TransientError:
    return TransientError(
        f"The pretrained weights of `{name}` could not be loaded ({type(error).__name__}: {str(error)[:200]}).\n"
        "Run once with network access, which caches them; or name this `backbone` and set `weights:` to a local "
        ".safetensors file; or choose another; or set `pretrained: false` to start from random weights."
    )


def weights_error(path: Path, name: str, cause: str) -> UserError:
    return UserError(f"The `weights` file {path} does not fit the backbone `{name}`: {shorten(cause, 300)}.")


def read_weights_file(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"The `weights` file {path} cannot be loaded: {error}") from None


def backbone_rate_shares(backbone: nn.Module, spec: BackboneSpec) -> dict[Tensor, float]:
    return dict.fromkeys(backbone.parameters(), BACKBONE_RATE) if spec.pretrained else {}


def needs_square_input(name: str) -> bool:
    return bool(getattr(_config(name), "fixed_input_size", False))


def _config(name: str) -> Any:
    if not timm.is_model(name):
        similar = timm.list_models(f"*{name.partition('.')[0][:6]}*")[:6] or ["resnet18", "convnext_atto"]
        raise UserError(f"The `backbone` {name!r} is not a timm model. Some that are: {', '.join(similar)}.")
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"The `backbone` {name!r} is not known to timm: {error}") from None


def _untrained(name: str, options: dict[str, Any]) -> Any:
    try:
        return timm.create_model(name, **options)
    except Exception as error:
        raise UserError(f"timm cannot build `{name}`: {error}") from None


def _published(name: str, options: dict[str, Any]) -> Any:
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub's client raises many kinds
        raise download_error(name, error) from None


def _from_file(name: str, path: Path, options: dict[str, Any]) -> Any:
    """timm renames a file's keys as each family needs, and passes over those that are missing without a word.

    So the file is first loaded with NaN for every value. Whatever is still a number has not been reached.
    """

    def holding(weights: dict[str, Tensor]) -> Any:
        overlay = {"state_dict": weights, "custom_load": False}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)

    weights = read_weights_file(path)
    try:
        with torch.random.fork_rng([]):
            marked = holding({key: value * math.nan for key, value in weights.items()}).state_dict()
    except (RuntimeError, KeyError, AssertionError) as error:
        raise weights_error(path, name, str(error)) from None
    needed = [key for key, tensor in marked.items() if tensor.is_floating_point()]
    if missing := [key for key in needed if not marked[key].isnan().any()]:
        cause = f"it has nothing for {len(missing)} of the {len(needed)} tensors, such as `{missing[0]}`"
        raise weights_error(path, name, f"{cause}. Its first key is `{min(weights, default='')}`")
    return holding(weights)


class Backbone(nn.Module):
    """Normalises an image and gives a feature map at each of `strides`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, spec: BackboneSpec, image_size: int, strides: Sequence[int], start: BackboneSettings | None
    ) -> None:
        super().__init__()
        name = spec.backbone
        config = _config(name)
        pretrained = start is not None and start.pretrained
        options: dict[str, Any] = {"features_only": True}
        self.side = None
        if needs_square_input(name):
            patch = 14 if "patch14" in name else 32
            self.side = options["img_size"] = round(image_size / patch) * patch
        if start and start.weights:
            body = _from_file(name, start.weights, options)
        else:
            body = _published(name, options) if pretrained else _untrained(name, options)
        self.body = body
        reductions = body.feature_info.reduction()

        def nearest(stride: int) -> int:
            return min(range(len(reductions)), key=lambda level: (abs(math.log(reductions[level] / stride)), -level))

        self.strides = list(strides)
        self.levels = [nearest(stride) for stride in strides]
        self.channels = [body.feature_info.channels()[level] for level in self.levels]
        self.register_buffer("mean", 255 * torch.tensor(config.mean if config else [0.5] * 3).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(config.std if config else [0.25] * 3).view(1, 3, 1, 1))
        self.keeps_statistics = spec.pretrained
        self._may_grow = spec.pretrained and any(isinstance(layer, nn.BatchNorm2d) for layer in body.modules())
        if spec.pretrained and reductions[0] <= FROZEN_STRIDE:
            self._freeze_through(nearest(FROZEN_STRIDE))

    def _freeze_through(self, level: int) -> None:
        """Freeze whatever feeds one level. Early layers transfer as they are, and cost the most to train."""
        parameters = list(self.body.eval().parameters())
        output = self.body(torch.zeros(1, 3, self.side or 64, self.side or 64))[level]
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(output.sum(), parameters, allow_unused=True), strict=True
        ):
            parameter.requires_grad_(gradient is None)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.body.train(mode and not self.keeps_statistics)  # small batches would only blur pretrained statistics
        return self

    def losses(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        """Keeps its `maps` small. With frozen statistics nothing else does: the next norm hides any scale.

        Where they grow a millionfold, the loss still falls, but the averaged weights detect nothing.
        """
        if not self._may_grow:
            return {}
        mean_squares = torch.stack([each.float().square().mean() for each in maps])
        log_excess = (mean_squares / FREE_RMS**2).clamp(min=1).log() / 2
        return {"scale": log_excess.square().sum()}

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[-2:]
        images = (images - self.mean) / self.std
        features = self.body(_resized(images, self.side, self.side) if self.side else images)
        if getattr(self.body, "output_fmt", "NCHW") == "NHWC":
            features = [feature.permute(0, 3, 1, 2) for feature in features]
        # Transformers have a single stride, so their maps are resampled.
        return [
            _resized(features[level], height // stride, width // stride)
            for level, stride in zip(self.levels, self.strides, strict=True)
        ]


def _resized(maps: Tensor, height: int, width: int) -> Tensor:
    return (
        maps if maps.shape[-2:] == (height, width) else functional.interpolate(maps, (height, width), mode="bilinear")
    )
