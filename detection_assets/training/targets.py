"""Writing a training split as `TrainSet` reads it. The objects are never all in memory."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.streaming import AnyDataset
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, box_iou
from detection_assets.models.base import LEAST_VISIBLE, MASK_SIDE
from detection_assets.models.kinds import detector_class
from detection_assets.settings.card import ModelCard
from detection_assets.store.tables import positions, write_table
from detection_assets.training.crowds import crowd_masks, write_crowds
from detection_assets.training.image_cache import VIEW, WINDOW, cache_images
from detection_assets.training.train_set import TrainSet

_VIEWS_A_PIECE = 32
_MASKS_A_PIECE = 4096


class Written(NamedTuple):
    train_set: TrainSet
    objects: int
    collisions: int  # the objects that no cell learns
    images_decoded: int


def write_train_set(card: ModelCard, train: AnyDataset, shards: Path, folder: Path) -> Written:
    """Write the training split's objects and cell targets into `folder`, and its images into `shards`."""
    index, images_decoded = cache_images(train.images, card.framing, shards)
    pieces = []
    unknown_pieces = []
    for part in train.parts():
        views, objects = _views_and_objects(part, index)
        _write_objects(card, objects, folder)
        pieces.append(views[[*VIEW, "objects", "is_whole"]].assign(crowds=crowd_masks(views, part.instances)))
        unknown_pieces.append(part.unknown(card.classes)[positions(views.image_id, part.images.image_id)])
    views = _with_fewer_empty_tiles(pd.concat(pieces, ignore_index=True))
    write_table(folder / "views.parquet", views[[*VIEW, "objects"]])
    write_crowds(views.crowds, folder)
    unknown = np.concatenate(unknown_pieces)[views.index]
    _append_rows(folder / "unknown.npy", unknown if unknown.any() else unknown[:, :0])
    train_set = TrainSet(card, folder, train.images, shards)
    return Written(train_set, int(views.objects.sum()), _write_cells(train_set, folder), images_decoded)


def _views_and_objects(part: Dataset, index: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The images' views, and in their order the objects that each shows, clipped to its window."""
    own = index[positions(index.content_hash, part.images.content_hash) >= 0]
    views = part.images[["image_id", "content_hash", "width", "height"]].merge(own, on="content_hash")
    objects = part.instances[~part.instances.is_crowd].reset_index(drop=True)  # a crowd is not one object to find
    boxes = objects[XYXY].to_numpy(float)
    windows = views[WINDOW].to_numpy()
    rows_by_image = objects.groupby("image_id").indices
    views["is_whole"] = (windows[:, 2:] - windows[:, :2] == views[["width", "height"]].to_numpy()).all(axis=1)
    shown = []
    for image_id, window, is_whole in zip(views.image_id.tolist(), windows, views.is_whole, strict=True):
        rows = rows_by_image.get(image_id, np.zeros(0, int))
        shown.append(rows if is_whole else rows[box_iou(boxes[rows], window, of_first=True) >= LEAST_VISIBLE])
    views["objects"] = list(map(len, shown))
    objects = objects.iloc[np.concatenate(shown)].reset_index(drop=True)
    objects = objects.join(views.drop(columns="image_id").loc[views.index.repeat(views.objects)].reset_index(drop=True))
    objects[XYXY] = (
        objects[XYXY].to_numpy(float).clip(objects[WINDOW[:2] * 2].to_numpy(), objects[WINDOW[2:] * 2].to_numpy())
    )
    return views, objects


def _with_fewer_empty_tiles(views: pd.DataFrame) -> pd.DataFrame:
    """A large photo can be almost all background, so they are kept to the number of the other views."""
    empty = views.index[(views.objects == 0) & ~views.is_whole]
    return views.drop(np.random.default_rng(0).permutation(empty)[len(views) - len(empty) :])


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
        _append_rows(folder / f"{name}.npy", array)
    for start in range(0, len(objects), _MASKS_A_PIECE):
        masks = _packed_masks(objects[start : start + _MASKS_A_PIECE], MASK_SIDE if card.masks else 0)
        _append_rows(folder / "masks.npy", masks)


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
        views = range(start, min(start + _VIEWS_A_PIECE, len(train_set)))
        targets = train_set.batch(views, pixels=False).targets()
        cells = detector_class(train_set.card.kind).encode_cells(train_set.card, targets, train_set.shape)
        if cells is None:
            break
        if start == 0:
            _append_rows(folder / "cell_boxes.npy", cells.cell_boxes.numpy())
        _append_rows(folder / "cells.npy", cells.values.numpy())
        _append_rows(folder / "cell_owners.npy", cells.owners.short().numpy())
        learnt = sum(len(owners[owners >= 0].unique()) for owners in cells.owners)
        collisions += int(targets.valid.sum()) - learnt
    return collisions


def _append_rows(path: Path, rows: np.ndarray) -> None:
    """Write a `.npy` file in pieces. On a full disk, NumPy's own writers crash or do not say why they failed."""
    earlier = len(np.load(path, mmap_mode="r")) if path.exists() else 0
    header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (earlier + len(rows), *rows.shape[1:])}
    path.touch()
    with path.open("r+b") as file:
        np.lib.format.write_array_header_1_0(file, header)  # it leaves room for the number of rows to grow
        file.seek(0, os.SEEK_END)
        file.write(rows.tobytes())
