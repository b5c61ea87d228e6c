"""Masks as images: one map of instance ids a photo, or one file an instance. They carry no classes."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.images import UnreadableImage, open_image
from detection_assets.datasets.limits import MAX_OBJECTS_AN_IMAGE
from detection_assets.datasets.listing import Listing, folded
from detection_assets.formats.base import LabelSet
from detection_assets.formats.rle_csv import SOLE_CLASS
from detection_assets.geometry import rle
from detection_assets.store.memos import in_threads

_VOID = 255  # in palette images, as in Pascal VOC


class _MaskImage(NamedTuple):
    size: tuple[int, int]  # width, height
    masks: list[str]  # an RLE for each value or colour but black


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    if chosen:  # no single file stands for a set of masks
        return []
    by_folder = defaultdict(list)
    for file, photo_stem in listing.masks.items():
        parts = file.split(os.sep)[:-1]
        # Where each photo has a folder of its own, the set is the folder above those.
        photo_levels = [level for level, part in enumerate(parts) if folded(part) == photo_stem]
        if photo_levels:
            parts = parts[: photo_levels[-1]]
        by_folder[os.sep.join(parts)].append(file)
    return [
        LabelSet("png_masks", folders, [file for folder in folders for file in by_folder[folder]])
        for folders in listing.across_splits(by_folder)
    ]


def read(files: list[str], into: Annotations) -> None:
    by_photo = defaultdict(list)
    for file in files:
        by_photo[into.listing.masks[file], into.listing.split_of_folder(file)].append(file)
    for (photo_stem, split), mask_files in by_photo.items():
        first_file = mask_files[0]
        try:
            mask_images = in_threads(_read_mask_image, mask_files)
            size = mask_images[0].size
            for file, mask_image in zip(mask_files, mask_images, strict=True):
                if mask_image.size != size:
                    raise UnreadableImage(file, f"its size differs from that of {first_file}")
        except UnreadableImage as error:
            into.set_aside(into.image(photo_stem, first_file, split=split), "unreadable_labels", str(error))
            continue
        image = into.image(photo_stem, first_file, size=size, split=split)
        for file, mask_image in zip(mask_files, mask_images, strict=True):
            for mask in mask_image.masks:
                into.add(image, SOLE_CLASS, file, None, mask_kind="counts", mask=mask)


def _read_mask_image(file: str) -> _MaskImage:
    with open_image(file) as image:
        if len(image.getbands()) > 1:
            ids = np.asarray(image.convert("RGB")).astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
        else:
            ids = np.asarray(image)
        if image.mode == "P" and ((ids > 0) & (ids < _VOID)).any():
            ids = np.where(ids == _VOID, 0, ids)
        return _MaskImage(image.size, list(_instances(ids)))


def _instances(ids: np.ndarray) -> Iterator[str]:
    """An RLE for each id but 0 in a (height, width) map."""
    flat = ids.ravel(order="F")
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    ends = np.append(starts[1:], flat.size)
    values = flat[starts]
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    if len(distinct) > MAX_OBJECTS_AN_IMAGE + 1:
        raise ValueError(f"it has over {MAX_OBJECTS_AN_IMAGE:,} values; is it a photo, or a mask that was resampled?")
    for value, runs in zip(distinct, np.split(order, firsts[1:]), strict=True):
        if value:
            yield rle.from_runs(starts[runs], ends[runs], *ids.shape)
