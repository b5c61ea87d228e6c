"""Augmentation of a whole batch on its device: one resampling for mosaic, zoom and flips, one matrix for colour."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from detection_assets.inference.torch_engine import as_input
from detection_assets.models.base import LEAST_VISIBLE, Targets
from detection_assets.settings.card import PAD_VALUE
from detection_assets.training.train_set import Batch

ZOOM = 1.35  # at most, in or out
MOSAIC_SCALE = 0.85  # tiles are smaller than the canvas, so their images shrink a little


class Canvas(NamedTuple):
    """What a batch is drawn on, and how much its images are scaled before the random zoom."""

    height: int
    width: int
    scale: float = 1.0


def augment(
    batch: Batch, kinds: Collection[str], mosaic_share: Tensor, canvas: Canvas | None = None
) -> tuple[Tensor, Targets]:
    """The batch's images as a detector takes them, and their targets."""
    images, targets = as_input(batch.images), batch.targets()
    if set(kinds) - {"colour"}:
        onto = canvas or Canvas(images.shape[2], images.shape[3])
        images, targets = _rearrange(images, batch.sizes, targets, kinds, mosaic_share * ("mosaic" in kinds), onto)
    return _recolour(images) if "colour" in kinds else images.contiguous(memory_format=torch.channels_last), targets


def _rearrange(
    images: Tensor, sizes: Tensor, targets: Targets, kinds: Collection[str], mosaic_share: Tensor, onto: Canvas
) -> tuple[Tensor, Targets]:
    """Each canvas is cut into four tiles, which show four of the batch's images. Without mosaic, three are empty."""
    count, _, height, width = images.shape
    device = images.device

    def random(*shape: int) -> Tensor:
        return torch.rand(count, *shape, device=device)

    def pair(x: float, y: float) -> Tensor:  # filled on the device, as a CUDA graph requires
        return torch.stack([images.new_full((), x), images.new_full((), y)])

    canvas, tiles = pair(onto.width, onto.height), torch.arange(4, device=device)
    mosaic = random(1) < mosaic_share
    cut = torch.where(mosaic, ((0.3 + 0.4 * random(2)) * canvas).round(), canvas)[:, None]
    far = torch.stack([tiles % 2, tiles // 2], dim=1).bool()
    start, end = torch.where(far, cut, 0), torch.where(far, canvas, cut)  # (count, tile, xy)
    sources = (torch.arange(count, device=device)[:, None] + tiles) % count

    # A source's point p lands at p × scale + shift; a negative scale flips.
    zoom = ((2 * random(4, 1) - 1) * math.log(ZOOM) * ("zoom" in kinds)).exp()
    zoom = zoom * onto.scale * torch.where(mosaic, MOSAIC_SCALE, 1)[..., None]
    extent = sizes[sources] * zoom
    flipped = random(4, 2) < pair(0.5 * ("flip" in kinds), 0.5 * ("flip_vertical" in kinds))
    corner = start + random(4, 2) * (end - start - extent)
    scale, shift = torch.where(flipped, -zoom, zoom), torch.where(flipped, corner + extent, corner)

    xs, ys = torch.arange(onto.width, device=device) + 0.5, torch.arange(onto.height, device=device) + 0.5
    right, below = (xs >= cut[..., 0])[:, None, :], (ys >= cut[..., 1])[:, :, None]

    def by_pixel(values: Tensor) -> Tensor:
        """(count, tile, rows or 1, columns or 1) values, each over its own tile."""
        return torch.where(
            below, torch.where(right, values[:, 3], values[:, 2]), torch.where(right, values[:, 1], values[:, 0])
        )

    def source_points(points: Tensor, axis: int) -> Tensor:
        """Where each tile reads along an axis: inside its source, or far outside where there is none."""
        read, size = ((points - shift[..., axis, None]) / scale[..., axis, None], sizes[sources][..., axis, None])
        return torch.where((read >= 0) & (read <= size), torch.minimum(read.clamp(min=0.5), size - 0.5), -1e6)

    # The batch is sampled as one tall image, so that a canvas can read from any of its images.
    tall = images.sub_(PAD_VALUE).permute(0, 2, 3, 1).reshape(1, count * height, width, 3).permute(0, 3, 1, 2)
    grid_x = 2 * source_points(xs, 0) / width - 1
    grid_y = 2 * (source_points(ys, 1) + sources[..., None] * height) / (count * height) - 1
    grid = torch.stack([by_pixel(grid_x[:, :, None, :]), by_pixel(grid_y[:, :, :, None])], dim=-1)
    images = functional.grid_sample(tall.expand(count, -1, -1, -1), grid, align_corners=False).add_(PAD_VALUE)

    frames = targets.frames[sources] * scale.repeat(1, 1, 2)[:, :, None] + shift.repeat(1, 1, 2)[:, :, None]
    low, high = (torch.minimum(frames[..., :2], frames[..., 2:]), torch.maximum(frames[..., :2], frames[..., 2:]))
    boxes = torch.cat([low, high], dim=-1).clamp(start.repeat(1, 1, 2)[:, :, None], end.repeat(1, 1, 2)[:, :, None])
    shares = (boxes[..., 2:] - boxes[..., :2]) / (high - low).clamp(min=1e-6)
    visible = shares[..., 0] * shares[..., 1]
    moved = {
        "boxes": boxes,
        "frames": frames,
        "rows": targets.rows[sources],
        "valid": targets.valid[sources] & (visible >= LEAST_VISIBLE),
    }
    return images, Targets(objects=targets.objects, **{name: values.flatten(1, 2) for name, values in moved.items()})


def _recolour(images: Tensor) -> Tensor:
    """Random saturation, white balance, brightness and contrast."""
    count, _, height, width = images.shape

    def spread(amount: float, channels: int = 1) -> Tensor:
        return (2 * torch.rand(count, 1, channels, device=images.device) - 1) * amount

    saturation = 1 + spread(0.4)
    mix = saturation * torch.eye(3, device=images.device) + (1 - saturation) / 3
    matrix = mix * (spread(0.25) + spread(0.05, 3)).exp()
    pixels = torch.baddbmm(spread(15), images.flatten(2).transpose(1, 2), matrix)
    return pixels.clamp_(0, 255).view(count, height, width, 3).permute(0, 3, 1, 2)
