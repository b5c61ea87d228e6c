"""Augmentation of a whole batch on its device: one resampling for mosaic, zoom and flips, one matrix for colour."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from detection_assets.inference.torch_engine import as_input
from detection_assets.models.base import LEAST_VISIBLE, Origin, Targets
from detection_assets.models.partial_labels import Unknown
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
    batch: Batch, kinds: Collection[str], mosaic_share: Tensor, canvas: Canvas | None = None, *, shifts: bool = True
) -> tuple[Tensor, Targets]:
    """The batch's images as a detector takes them, (images, 3, height, width) from 0 to 255, and their targets.

    `mosaic_share` is a scalar: the chance that a canvas shows four images. Without `canvas`, the size is the batch's.
    Without `shifts`, an image that is at most flipped stays at the top left, with its very pixels.
    """
    if not (shifts or {"mosaic", "zoom"} & set(kinds)):
        images, targets = _flip(as_input(batch.images), batch.targets(), kinds)
    elif set(kinds) - {"colour"}:
        canvas = canvas or Canvas(batch.images.shape[1], batch.images.shape[2])
        if "mosaic" not in kinds:
            mosaic_share = torch.zeros_like(mosaic_share)
        images, targets = _rearrange(batch, kinds, mosaic_share, canvas)
    else:
        images = as_input(batch.images)
        targets = replace(batch.targets(), origin=_unmoved(batch))
    if "colour" in kinds:
        return _recolour(images), targets
    return images.contiguous(memory_format=torch.channels_last), targets


def _unmoved(batch: Batch) -> Origin:
    count, height, width, _ = batch.images.shape
    identity = torch.eye(2, 3, device=batch.images.device)[None]
    grid = functional.affine_grid(identity, [1, 1, count * height, width], align_corners=False)
    return Origin(batch.images, batch.sizes, grid.view(count, height, width, 2))


def _flip(images: Tensor, targets: Targets, kinds: Collection[str]) -> tuple[Tensor, Targets]:
    """Each image within its own size. Its padding is left undefined."""
    frames = targets.frames.clone()
    for axis, kind in enumerate(("flip", "flip_vertical")):
        if kind in kinds:
            flipped = torch.rand(len(images), 1, device=images.device) < 0.5
            sides = targets.sizes[:, axis, None]
            places = torch.arange(images.shape[3 - axis], device=images.device)
            sources = torch.where(flipped, (sides.long() - 1 - places).clamp(min=0), places)
            images = images.take_along_dim(sources[:, None].unsqueeze(2 + axis), dim=3 - axis)
            edges = frames[..., axis::2]
            frames[..., axis::2] = torch.where(flipped[..., None], sides[..., None] - edges, edges)
    return images, replace(targets, boxes=torch.cat(_corners(frames), dim=-1), frames=frames)


def _corners(frames: Tensor) -> tuple[Tensor, Tensor]:
    """The top left and the bottom right of frames that may be flipped."""
    return torch.minimum(frames[..., :2], frames[..., 2:]), torch.maximum(frames[..., :2], frames[..., 2:])


def _rearrange(batch: Batch, kinds: Collection[str], mosaic_share: Tensor, canvas: Canvas) -> tuple[Tensor, Targets]:
    """Each canvas is cut into four tiles, which show four of the batch's images. Without mosaic, three are empty."""
    images = as_input(batch.images)
    targets = batch.targets()
    sizes = batch.sizes
    count, _, height, width = images.shape
    device = images.device

    def random(*shape: int) -> Tensor:
        return torch.rand(count, *shape, device=device)

    def pair(x: float, y: float) -> Tensor:  # filled on the device, as a CUDA graph requires
        return torch.stack([images.new_full((), x), images.new_full((), y)])

    canvas_size = pair(canvas.width, canvas.height)
    tiles = torch.arange(4, device=device)  # top left, top right, bottom left, bottom right
    mosaic = random(1) < mosaic_share
    cut = torch.where(mosaic, ((0.3 + 0.4 * random(2)) * canvas_size).round(), canvas_size)[:, None]
    beyond_cut = torch.stack([tiles % 2, tiles // 2], dim=1).bool()
    start = torch.where(beyond_cut, cut, 0)  # (count, tile, xy), as is `end`
    end = torch.where(beyond_cut, canvas_size, cut)
    sources = (torch.arange(count, device=device)[:, None] + tiles) % count

    # A source's point p lands at p × scale + shift; a negative scale flips.
    max_log_zoom = math.log(ZOOM) if "zoom" in kinds else 0.0
    zoom = ((2 * random(4, 1) - 1) * max_log_zoom).exp()
    zoom = zoom * canvas.scale * torch.where(mosaic, MOSAIC_SCALE, 1)[..., None]
    extent = sizes[sources] * zoom
    flip_chance = pair(0.5 if "flip" in kinds else 0.0, 0.5 if "flip_vertical" in kinds else 0.0)
    flipped = random(4, 2) < flip_chance
    corner = start + random(4, 2) * (end - start - extent)
    scale = torch.where(flipped, -zoom, zoom)
    shift = torch.where(flipped, corner + extent, corner)

    xs = torch.arange(canvas.width, device=device) + 0.5
    ys = torch.arange(canvas.height, device=device) + 0.5
    right = (xs >= cut[..., 0])[:, None, :]
    below = (ys >= cut[..., 1])[:, :, None]

    def by_pixel(values: Tensor) -> Tensor:
        """(count, tile, rows or 1, columns or 1) values, each over its own tile."""
        upper = torch.where(right, values[:, 1], values[:, 0])
        lower = torch.where(right, values[:, 3], values[:, 2])
        return torch.where(below, lower, upper)

    def source_points(points: Tensor, axis: int) -> Tensor:
        """Where each tile reads along an axis: inside its source, or far outside where there is none."""
        read = (points - shift[..., axis, None]) / scale[..., axis, None]
        size = sizes[sources][..., axis, None]
        inside = (read >= 0) & (read <= size)
        return torch.where(inside, torch.minimum(read.clamp(min=0.5), size - 0.5), -1e6)

    # The batch is sampled as one tall image, so that a canvas can read from any of its images.
    tall = images.sub_(PAD_VALUE).permute(0, 2, 3, 1).reshape(1, count * height, width, 3).permute(0, 3, 1, 2)
    grid_x = 2 * source_points(xs, 0) / width - 1
    grid_y = 2 * (source_points(ys, 1) + sources[..., None] * height) / (count * height) - 1
    grid = torch.stack([by_pixel(grid_x[:, :, None, :]), by_pixel(grid_y[:, :, :, None])], dim=-1)
    images = functional.grid_sample(tall.expand(count, -1, -1, -1), grid, align_corners=False).add_(PAD_VALUE)

    def for_boxes(xy: Tensor) -> Tensor:
        """(count, tile, xy) values as (count, tile, 1, xyxy)."""
        return xy.repeat(1, 1, 2)[:, :, None]

    frames = targets.frames[sources] * for_boxes(scale) + for_boxes(shift)  # (count, tile, objects, xyxy)
    top_left, bottom_right = _corners(frames)
    boxes = torch.cat([top_left, bottom_right], dim=-1).clamp(for_boxes(start), for_boxes(end))
    visible_sides = (boxes[..., 2:] - boxes[..., :2]) / (bottom_right - top_left).clamp(min=1e-6)
    visible_area = visible_sides[..., 0] * visible_sides[..., 1]
    valid = targets.valid[sources] & (visible_area >= LEAST_VISIBLE)
    return images, Targets(
        boxes=boxes.flatten(1, 2),
        valid=valid.flatten(1, 2),
        frames=frames.flatten(1, 2),
        rows=targets.rows[sources].flatten(1, 2),
        objects=targets.objects,
        sizes=canvas_size.expand(count, 2),
        origin=Origin(batch.images, sizes, grid),
        unknown=targets.unknown and Unknown(torch.cat([start, end], dim=-1), batch.unknown[sources]),
    )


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
