"""What training reads: the packed images, and the objects in network coordinates."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detection_assets.datasets.dataset import Dataset
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.detections import Picture
from detection_assets.models.base import MASK_SIDE, Objects, Targets
from detection_assets.models.kinds import KINDS
from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.store.tables import read_table, write_table
from detection_assets.training.shards import PackedImages, pack_images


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


def write_pack(card: ModelCard, train: Dataset, shards: Path, folder: Path) -> dict[str, Any]:
    """Write the training split's objects and cell targets into `folder`, and its images into `shards`."""
    images, decoded = pack_images(train.images, card.image_size, shards)
    objects = train.instances.merge(images.reset_index(names="image"), on="image_id")
    objects = objects[~objects.is_crowd].sort_values("image", kind="stable")  # a crowd is not one object to find
    scales = objects[["columns", "rows"] * 2].to_numpy(float) / objects[["width", "height"] * 2].to_numpy(float)
    attributes = np.zeros((len(objects), len(card.attributes)), bool)
    columns = {name: column for column, name in enumerate(card.attributes)}
    for row, names in enumerate(objects.attributes if columns else ()):
        attributes[row, [columns[name] for name in names]] = True
    arrays = {
        "boxes": (objects[XYXY].to_numpy(float) * scales).astype(np.float32),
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
    images["objects"] = np.bincount(objects.image, minlength=len(images))
    write_table(folder / "images.parquet", images[["content_hash", "rows", "columns", "objects"]])
    lost = _write_cells(Pack(card, folder, train, shards), folder)
    return {
        "images": len(images),
        "objects": len(objects),
        "images_decoded": decoded,
        "collisions": lost,
        "recall_ceiling": 1 - lost / len(objects),
    }


def _write_cells(pack: "Pack", folder: Path) -> int:
    """Write the unaugmented cell-grid targets, and count the objects that they cannot hold."""
    cells, lost = None, 0
    for start in range(0, len(pack), 32):
        targets = pack.batch(range(start, min(start + 32, len(pack)))).targets()
        grid, represented = KINDS[pack.card.settings.kind].encode_cells(pack.card, targets, pack.shape)
        if cells is None:
            cells = np.lib.format.open_memmap(
                folder / "cells.npy", "w+", grid.numpy().dtype, (len(pack), *grid.shape[1:])
            )
        cells[start : start + 32] = grid.numpy()
        lost += int((targets.valid & ~represented).sum())
    return lost


class Pack:
    """The split that `write_pack` wrote, as batches. Shards that have been pruned are made again."""

    def __init__(self, card: ModelCard, folder: Path, train: Dataset, shards: Path) -> None:
        self.card = card
        images = read_table(folder / "images.parquet")
        self.pixels = PackedImages(pack_images(train.images, card.image_size, shards)[0], shards)
        self.shape = card.input_shape(images["rows"].max(), images["columns"].max())
        self.most_objects = max(1, int(images.objects.max()))
        self._starts = np.concatenate([[0], images.objects.cumsum()])
        self._arrays = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("boxes", *Objects._fields)}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def batch(self, positions: Sequence[int], slots: int | None = None) -> Batch:
        """The images at `positions`, with room for `slots` objects each, or for the most that one of them has."""
        starts, ends = self._starts[positions], self._starts[np.add(positions, 1)]
        rows = starts[:, None] + np.arange(slots or max(1, (ends - starts).max()))
        valid = rows < ends[:, None]
        arrays = {name: np.array(array[np.where(valid, rows, 0)]) for name, array in self._arrays.items()}
        arrays["masks"] = np.unpackbits(arrays["masks"], axis=-1) if self.card.masks else arrays["masks"]
        images = np.full((len(positions), *self.shape, 3), PAD_VALUE, np.uint8)
        sizes = np.zeros((len(positions), 2), np.float32)
        for row, position in enumerate(positions):
            pixels = self.pixels[position]
            images[row, : pixels.shape[0], : pixels.shape[1]] = pixels
            sizes[row] = pixels.shape[1::-1]
        arrays |= {"images": images, "sizes": sizes, "valid": valid}
        return Batch(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def packed_pictures(dataset: Dataset, image_size: int, shards: Path) -> list[Picture]:
    """A split's images for prediction, read from the shards as they are needed."""
    images, _ = pack_images(dataset.images, image_size, shards)
    pixels = PackedImages(images, shards)
    return [Picture(row.image_id, pixels[row.Index], (row.width, row.height)) for row in images.itertuples()]
