"""What training reads: the packed images, and the objects in network coordinates."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from detection_assets.datasets.dataset import Dataset
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, box_iou
from detection_assets.geometry.framing import Framing
from detection_assets.inference.detections import Picture
from detection_assets.models.base import LEAST_VISIBLE, MASK_SIDE, Objects, Targets
from detection_assets.models.kinds import KINDS
from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.store.tables import read_table, write_table
from detection_assets.training.image_cache import VIEW, WINDOW, CachedImages, cache_images


class Batch(NamedTuple):
    """Unaugmented images at the top left of one canvas each, with objects padded to (images, slots, …)."""

    images: Tensor  # (images, height, width, 3) uint8
    sizes: Tensor  # each image's width and height on its canvas
    boxes: Tensor
    valid: Tensor
    classes: Tensor
    masks: Tensor
    has_mask: Tensor
    attributes: Tensor
    attributes_known: Tensor

    def targets(self) -> Targets:
        rows = torch.arange(self.valid.numel(), device=self.valid.device).view_as(self.valid)
        objects = Objects(*(getattr(self, name).flatten(0, 1) for name in Objects._fields))
        return Targets(self.boxes, self.valid, self.boxes, rows, objects)


def write_train_set(card: ModelCard, train: Dataset, shards: Path, folder: Path) -> dict[str, Any]:
    """Write the training split's objects and cell targets into `folder`, and its images into `shards`."""
    index, decoded = cache_images(train.images, card.framing, shards)
    views, objects = _views_and_objects(train, index)
    origins = objects[["left", "top"] * 2].to_numpy(float)
    scales = objects[["columns", "rows"] * 2].to_numpy(float) / (objects[["right", "bottom"] * 2].to_numpy() - origins)
    attributes = np.zeros((len(objects), len(card.attributes)), bool)
    columns = {name: column for column, name in enumerate(card.attributes)}
    for row, names in enumerate(objects.attributes if columns else ()):
        attributes[row, [columns[name] for name in names]] = True
    arrays = {
        "boxes": ((objects[XYXY].to_numpy(float) - origins) * scales).astype(np.float32),
        "classes": objects.class_name.map({name: label for label, name in enumerate(card.classes)}).to_numpy(np.int64),
        "has_mask": objects.rle.notna().to_numpy(bool),
        "attributes": attributes,
        "attributes_known": (objects.attributes_known & objects.class_name.isin(card.classes_with_attributes)).to_numpy(
            bool
        ),
    }
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    side = MASK_SIDE if card.masks else 0
    masks = np.lib.format.open_memmap(folder / "masks.npy", "w+", np.uint8, (len(objects), side, side // 8))
    for row, (mask, height, *box) in enumerate(
        objects[["rle", "height", *XYXY]].itertuples(index=False) if side else ()
    ):
        if isinstance(mask, str):
            masks[row] = np.packbits(rle.sample_window(mask, height, box, (side, side)), axis=1)
    masks.flush()
    write_table(folder / "views.parquet", views[[*VIEW, "objects"]])
    lost = _write_cells(TrainSet(card, folder, train.images, shards), folder)
    return {
        "images": len(train.images),
        "tiles": len(views) if card.settings.tile else None,
        "objects": len(objects),
        "images_decoded": decoded,
        "collisions": lost,
        "recall_ceiling": 1 - lost / len(objects),
    }


def _views_and_objects(train: Dataset, index: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The views to train on, and in their order the objects that each shows, clipped to its window."""
    views = train.images[["image_id", "content_hash", "width", "height"]].merge(index, on="content_hash")
    objects = train.instances[~train.instances.is_crowd].reset_index(drop=True)  # a crowd is not one object to find
    boxes, windows, by_image = (
        objects[XYXY].to_numpy(float),
        views[WINDOW].to_numpy(),
        objects.groupby("image_id").indices,
    )
    whole, shown = (windows[:, 2:] - windows[:, :2] == views[["width", "height"]].to_numpy()).all(axis=1), []
    for image_id, window, is_whole in zip(views.image_id.tolist(), windows, whole, strict=True):
        own = by_image.get(image_id, np.zeros(0, int))
        shown.append(own if is_whole else own[box_iou(boxes[own], window, of_first=True) >= LEAST_VISIBLE])
    views["objects"] = list(map(len, shown))
    objects = objects.iloc[np.concatenate(shown)].reset_index(drop=True)
    objects = objects.join(views.drop(columns="image_id").loc[views.index.repeat(views.objects)].reset_index(drop=True))
    objects[XYXY] = (
        objects[XYXY].to_numpy(float).clip(objects[WINDOW[:2] * 2].to_numpy(), objects[WINDOW[2:] * 2].to_numpy())
    )
    # A large photo can be almost all background, so empty tiles are kept to the number of the other views.
    empty = views.index[(views.objects == 0) & ~whole]
    return views.drop(np.random.default_rng(0).permutation(empty)[len(views) - len(empty) :]), objects


def _write_cells(train_set: "TrainSet", folder: Path) -> int:
    """Write the unaugmented cell-grid targets, and count the objects that they cannot hold."""
    cells, lost = None, 0
    for start in range(0, len(train_set), 32):
        targets = train_set.batch(range(start, min(start + 32, len(train_set))), pixels=False).targets()
        grid, represented = KINDS[train_set.card.settings.kind].encode_cells(train_set.card, targets, train_set.shape)
        if cells is None:
            cells = np.lib.format.open_memmap(
                folder / "cells.npy", "w+", grid.numpy().dtype, (len(train_set), *grid.shape[1:])
            )
        cells[start : start + 32] = grid.numpy()
        lost += int((targets.valid & ~represented).sum())
    return lost


class TrainSet:
    """The split that `write_train_set` wrote, as batches. Shards that have been pruned are made again."""

    def __init__(self, card: ModelCard, folder: Path, images: pd.DataFrame, shards: Path) -> None:
        self.card = card
        views = read_table(folder / "views.parquet").merge(cache_images(images, card.framing, shards)[0], on=VIEW)
        self.pixels = CachedImages(views, shards / card.framing.name)
        self.sizes = views[["columns", "rows"]].to_numpy(np.float32)
        self.mean_size = self.sizes.mean(axis=0, dtype=float)
        self.shape = card.input_shape(views["rows"].max(), views["columns"].max())
        self.most_objects = max(1, int(views.objects.max()))
        self._starts = np.concatenate([[0], views.objects.cumsum()])
        self._arrays = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("boxes", *Objects._fields)}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def batch(self, positions: Sequence[int], slots: int | None = None, *, pixels: bool = True) -> Batch:
        """The images at `positions`, with room for `slots` objects each, or for the most that one of them has."""
        starts, ends = self._starts[positions], self._starts[np.add(positions, 1)]
        rows = starts[:, None] + np.arange(slots or max(1, (ends - starts).max()))
        valid = rows < ends[:, None]
        arrays = {name: np.array(array[np.where(valid, rows, 0)]) for name, array in self._arrays.items()}
        arrays["masks"] = np.unpackbits(arrays["masks"], axis=-1) if self.card.masks else arrays["masks"]
        images = np.full((len(positions) if pixels else 0, *self.shape, 3), PAD_VALUE, np.uint8)
        for canvas, position in zip(images, positions, strict=False):
            own = self.pixels[position]
            canvas[: own.shape[0], : own.shape[1]] = own
        arrays |= {"images": images, "sizes": self.sizes[positions], "valid": valid}
        return Batch(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def cached_pictures(images: pd.DataFrame, framing: Framing, shards: Path) -> list[Picture]:
    """Images for prediction, read from the shards as they are needed."""
    views = images.merge(cache_images(images, framing, shards)[0], on="content_hash")
    pixels = CachedImages(views, shards / framing.name)
    return [
        Picture(row.image_id, pixels[row.Index], (row.width, row.height), (row.left, row.top, row.right, row.bottom))
        for row in views.itertuples()
    ]
