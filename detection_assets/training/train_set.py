"""What training reads: the cached images, and the objects in network coordinates."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from detection_assets.datasets.dataset import Dataset
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, box_iou
from detection_assets.models.base import LEAST_VISIBLE, MASK_SIDE, Objects, Targets
from detection_assets.models.kinds import detector_class
from detection_assets.models.partial_labels import Unknown
from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.store.tables import read_table, write_table
from detection_assets.training.crowds import paint_over, read_crowds, write_crowds
from detection_assets.training.image_cache import VIEW, WINDOW, CachedImages, cache_images

_VIEWS_A_PIECE = 32
_MASKS_A_PIECE = 4096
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


class Written(NamedTuple):
    train_set: TrainSet
    objects: int
    collisions: int  # the objects that no cell learns
    images_decoded: int


def write_train_set(card: ModelCard, train: Dataset, shards: Path, folder: Path) -> Written:
    """Write the training split's objects and cell targets into `folder`, and its images into `shards`."""
    index, images_decoded = cache_images(train.images, card.framing, shards)
    views, objects = _views_and_objects(train, index)
    write_table(folder / "views.parquet", views[[*VIEW, "objects"]])
    _write_objects(card, objects, folder)
    write_crowds(views, train.instances, folder)
    unknown = train.unknown(card.classes)[pd.Index(train.images.image_id).get_indexer(views.image_id)]
    _append_rows(folder / "unknown.npy", unknown if unknown.any() else unknown[:, :0], len(views))
    train_set = TrainSet(card, folder, train.images, shards)
    return Written(train_set, len(objects), _write_cells(train_set, folder), images_decoded)


def _views_and_objects(train: Dataset, index: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The views to train on, and in their order the objects that each shows, clipped to its window."""
    views = train.images[["image_id", "content_hash", "width", "height"]].merge(index, on="content_hash")
    objects = train.instances[~train.instances.is_crowd].reset_index(drop=True)  # a crowd is not one object to find
    boxes = objects[XYXY].to_numpy(float)
    windows = views[WINDOW].to_numpy()
    rows_by_image = objects.groupby("image_id").indices
    whole = (windows[:, 2:] - windows[:, :2] == views[["width", "height"]].to_numpy()).all(axis=1)
    shown = []
    for image_id, window, is_whole in zip(views.image_id.tolist(), windows, whole, strict=True):
        rows = rows_by_image.get(image_id, np.zeros(0, int))
        shown.append(rows if is_whole else rows[box_iou(boxes[rows], window, of_first=True) >= LEAST_VISIBLE])
    views["objects"] = list(map(len, shown))
    objects = objects.iloc[np.concatenate(shown)].reset_index(drop=True)
    objects = objects.join(views.drop(columns="image_id").loc[views.index.repeat(views.objects)].reset_index(drop=True))
    objects[XYXY] = (
        objects[XYXY].to_numpy(float).clip(objects[WINDOW[:2] * 2].to_numpy(), objects[WINDOW[2:] * 2].to_numpy())
    )
    # A large photo can be almost all background, so empty tiles are kept to the number of the other views.
    empty = views.index[(views.objects == 0) & ~whole]
    return views.drop(np.random.default_rng(0).permutation(empty)[len(views) - len(empty) :]), objects


def _write_objects(card: ModelCard, objects: pd.DataFrame, folder: Path) -> None:
    origins = objects[["left", "top"] * 2].to_numpy(float)
    scales = objects[["columns", "rows"] * 2].to_numpy(float) / (objects[["right", "bottom"] * 2].to_numpy() - origins)
    attributes = np.zeros((len(objects), len(card.attributes)), bool)
    columns = {name: column for column, name in enumerate(card.attributes)}
    for row, names in enumerate(objects.attributes if columns else ()):
        attributes[row, [columns[name] for name in names]] = True
    attributes_known = objects.attributes_known & objects.class_name.isin(card.classes_with_attributes)
    arrays = {
        "boxes": ((objects[XYXY].to_numpy(float) - origins) * scales).astype(np.float32),
        "classes": objects.class_name.map({name: label for label, name in enumerate(card.classes)}).to_numpy(np.int64),
        "has_mask": objects.rle.notna().to_numpy(bool),
        "attributes": attributes,
        "attributes_known": attributes_known.to_numpy(bool),
    }
    for name, array in arrays.items():
        _append_rows(folder / f"{name}.npy", array, len(objects))
    for start in range(0, len(objects), _MASKS_A_PIECE):
        masks = _packed_masks(objects[start : start + _MASKS_A_PIECE], MASK_SIDE if card.masks else 0)
        _append_rows(folder / "masks.npy", masks, len(objects))


def _packed_masks(objects: pd.DataFrame, side: int) -> np.ndarray:
    """(objects, side, side / 8): each mask over its own box, a bit a pixel."""
    masks = np.zeros((len(objects), side, side // 8), np.uint8)
    for row, (mask, height, *box) in enumerate(objects[["rle", "height", *XYXY]].itertuples(index=False)):
        if side and isinstance(mask, str):
            masks[row] = np.packbits(rle.sample_window(mask, height, box, (side, side)), axis=1)
    return masks


def _write_cells(train_set: TrainSet, folder: Path) -> int:
    """Write what `CellGrid` reads, and count the objects that no cell learns."""
    collisions = 0
    for start in range(0, len(train_set), _VIEWS_A_PIECE):
        positions = range(start, min(start + _VIEWS_A_PIECE, len(train_set)))
        targets = train_set.batch(positions, pixels=False).targets()
        cells = detector_class(train_set.card.kind).encode_cells(train_set.card, targets, train_set.shape)
        if cells is None:
            break
        if start == 0:
            _append_rows(folder / "cell_boxes.npy", cells.cell_boxes.numpy(), len(cells.cell_boxes))
        _append_rows(folder / "cells.npy", cells.values.numpy(), len(train_set))
        _append_rows(folder / "cell_owners.npy", cells.owners.short().numpy(), len(train_set))
        learnt = sum(len(owners[owners >= 0].unique()) for owners in cells.owners)
        collisions += int(targets.valid.sum()) - learnt
    return collisions


def _append_rows(path: Path, rows: np.ndarray, total_rows: int) -> None:
    """Write a `.npy` file in pieces. On a full disk, NumPy's own writers crash or do not say why they failed."""
    with path.open("ab") as file:
        if not file.tell():
            header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (total_rows, *rows.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(rows.tobytes())
