"""What training reads: the cached images, and the objects in network coordinates."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from detection_assets.models.base import Objects, Targets
from detection_assets.models.partial_labels import Unknown
from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.store.tables import read_table
from detection_assets.training.crowds import paint_over, read_crowds
from detection_assets.training.image_cache import VIEW, CachedImages, cache_images

_EMPTY_PARTIAL_WEIGHT = 0.15


class Batch(NamedTuple):
    """Unaugmented images at the top left of one canvas each, with objects padded to (images, objects, …)."""

    images: Tensor  # (images, height, width, 3) uint8
    sizes: Tensor  # each image's width and height on its canvas
    boxes: Tensor
    valid: Tensor
    classes: Tensor
    masks: Tensor
    has_mask: Tensor
    attributes: Tensor
    attributes_known: Tensor
    unknown: Tensor  # (images, classes) bool, or (images, 0) where all images are labelled for all classes

    def targets(self) -> Targets:
        rows = torch.arange(self.valid.numel(), device=self.valid.device).view_as(self.valid)
        objects = Objects(*(getattr(self, name).flatten(0, 1) for name in Objects._fields))
        whole_images = functional.pad(self.sizes, (2, 0))[:, None]
        unknown = Unknown(whole_images, self.unknown[:, None]) if self.unknown.shape[1] else None
        return Targets(self.boxes, self.valid, self.boxes, rows, objects, self.sizes, unknown=unknown)


class TrainSet:
    """The split that `write_train_set` wrote, as batches. Shards that are pruned or damaged are made again."""

    def __init__(self, card: ModelCard, folder: Path, images: pd.DataFrame, shards: Path) -> None:
        self.card = card
        index, _ = cache_images(images, card.framing, shards)
        views = read_table(folder / "views.parquet").merge(index, on=VIEW)
        self.pixels = CachedImages(views, shards / card.framing.name)
        self.sizes = views[["columns", "rows"]].to_numpy(np.float32)
        self.mean_size = self.sizes.mean(axis=0, dtype=float)
        self.shape = card.input_shape(views["rows"].max(), views["columns"].max())
        self.most_objects = max(1, int(views.objects.max()))
        self._crowds = read_crowds(folder)
        self._unknown = np.load(folder / "unknown.npy", mmap_mode="r")
        self._starts = np.concatenate([[0], views.objects.cumsum()])
        self._arrays = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("boxes", *Objects._fields)}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def epoch_views(self, epoch: int) -> np.ndarray:
        """The positions that an epoch sees: as many as there are, and each once unless labels are partial.

        An image without objects that is labelled for only some classes teaches little, so it gives up most turns.
        """
        if not self._unknown.shape[1]:
            return np.arange(len(self))
        weights = np.where((np.diff(self._starts) == 0) & self._unknown.any(axis=1), _EMPTY_PARTIAL_WEIGHT, 1)
        turns = (np.arange(len(self)) + np.random.default_rng(epoch).random()) * weights.mean()
        return np.searchsorted(weights.cumsum()[:-1], turns)

    def batch(self, positions: Sequence[int], max_objects: int | None = None, *, pixels: bool = True) -> Batch:
        """The images at `positions`, with room for `max_objects` each, or for the most that one of them has."""
        starts = self._starts[positions]
        ends = self._starts[np.add(positions, 1)]
        rows = starts[:, None] + np.arange(max_objects or max(1, (ends - starts).max()))
        valid = rows < ends[:, None]
        arrays = {name: np.array(array[np.where(valid, rows, 0)]) for name, array in self._arrays.items()}
        arrays["masks"] = np.unpackbits(arrays["masks"], axis=-1) if self.card.masks else arrays["masks"]
        images = np.full((len(positions) if pixels else 0, *self.shape, 3), PAD_VALUE, np.uint8)
        for canvas, position in zip(images, positions, strict=False):
            image = self.pixels[position]
            canvas[: image.shape[0], : image.shape[1]] = image
            if position in self._crowds:
                paint_over(canvas[: image.shape[0], : image.shape[1]], self._crowds[position])
        arrays |= {
            "images": images,
            "sizes": self.sizes[positions],
            "valid": valid,
            "unknown": self._unknown[positions],
        }
        return Batch(**{name: torch.from_numpy(array) for name, array in arrays.items()})

    def examples(self, limit: int) -> list[int]:
        """The positions of up to `limit` images, taken for each class in turn."""
        positions = np.repeat(np.arange(len(self)), np.diff(self._starts))
        return by_class_in_turn(self._arrays["classes"], positions, limit).tolist()


def by_class_in_turn(classes: np.ndarray, images: np.ndarray, limit: int) -> np.ndarray:
    """Up to `limit` images, given each object's class and image, so that a rare class is among them."""
    objects = pd.DataFrame({"label": classes, "image": images}).drop_duplicates().sample(frac=1, random_state=0)
    turns = objects.groupby("label").cumcount()
    return objects.image.iloc[np.argsort(turns, kind="stable")].drop_duplicates().to_numpy()[:limit]
