"""Masks as images: one map of instance ids a photo, or one file an instance. They carry no classes."""

import os
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.images import UnreadableImage, open_image
from detection_assets.datasets.limits import MAX_OBJECTS_AN_IMAGE
from detection_assets.datasets.listing import Listing, folded
from detection_assets.formats.base import LabelSet
from detection_assets.formats.rle_csv import SOLE_CLASS
from detection_assets.geometry import rle
from detection_assets.store.cache import in_threads

_VOID = 255  # in palette images, as in Pascal VOC


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    homes = defaultdict(list)
    for file, owner in listing.masks.items() if not chosen else ():
        parts = file.split(os.sep)[:-1]
        own = [position for position, part in enumerate(parts) if folded(part) == owner]
        homes[os.sep.join(parts[: own[-1]] if own else parts)].append(file)
    return [
        LabelSet("png_masks", group, [file for home in group for file in homes[home]])
        for group in listing.across_splits(homes)
    ]


def read(files: list[str], into: Annotations) -> None:
    by_photo = defaultdict(list)
    for file in files:
        by_photo[into.listing.masks[file], into.listing.split_of_folder(file)].append(file)
    for (owner, split), own in by_photo.items():
        try:
            maps = in_threads(_read_map, own)
            if odd := [file for file, (size, _) in zip(own, maps, strict=True) if size != maps[0][0]]:
                raise UnreadableImage(odd[0], f"its size differs from that of {own[0]}")
        except UnreadableImage as error:
            into.set_aside(into.image(owner, own[0], split=split), "unreadable_labels", str(error))
            continue
        image = into.image(owner, own[0], size=maps[0][0], split=split)
        for file, (_, masks) in zip(own, maps, strict=True):
            for mask in masks:
                into.add(image, SOLE_CLASS, file, None, mask_kind="counts", mask=mask)


def _read_map(file: str) -> tuple[tuple[int, int], list[str]]:
    """A mask image's (width, height), and a mask for each value or colour in it but black."""
    with open_image(file) as image:
        if len(image.getbands()) > 1:
            ids = np.asarray(image.convert("RGB")).astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
        else:
            ids = np.asarray(image)
        if image.mode == "P" and ((ids > 0) & (ids < _VOID)).any():
            ids = np.where(ids == _VOID, 0, ids)
        return image.size, list(_instances(ids))


def _instances(ids: np.ndarray) -> Iterator[str]:
    flat = ids.ravel(order="F")
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    ends, values = np.append(starts[1:], flat.size), flat[starts]
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    if len(distinct) > MAX_OBJECTS_AN_IMAGE + 1:
        raise ValueError(f"it has over {MAX_OBJECTS_AN_IMAGE:,} values; is it a photo, or a mask that was resampled?")
    for value, runs in zip(distinct, np.split(order, firsts[1:]), strict=True):
        if value:
            yield rle.from_runs(starts[runs], ends[runs], *ids.shape)
