"""Masks as images: one map a photo, of instances or of classes, or one file an instance."""

import os
from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.images import IMAGE_SUFFIXES, UnreadableImage
from detection_assets.datasets.limits import MAX_OBJECTS_AN_IMAGE
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.mask_files import MASK_FOLDER
from detection_assets.datasets.paths import folded, folder_name, folder_of, stem, with_suffix
from detection_assets.errors import UserError
from detection_assets.formats import voc
from detection_assets.formats.base import NO_CLASS, SOLE_CLASS, LabelSet
from detection_assets.formats.mask_images import (
    WHITE,
    class_names_by_value,
    masks_by_value,
    name_files,
    read_mask_image,
    value_name,
)
from detection_assets.formats.mask_meaning import Meaning, hard_values, meaning_of
from detection_assets.geometry import rle
from detection_assets.geometry.pieces import pieces
from detection_assets.settings.datasets import LabelSettings, MaskValues
from detection_assets.store.memos import in_threads

REVISION = 2

_READINGS: dict[MaskValues, str] = {
    "instances": "each value is read as one object",
    "classes": "each value is read as a class, and each connected piece as an object",
    "binary": "each connected piece is read as an object",
}


class _Objects(NamedTuple):
    """Of one file."""

    size: tuple[int, int] = (0, 0)
    masks: tuple[tuple[int, str], ...] = ()  # each one's value and RLE
    values: frozenset[int] = frozenset()  # other than the background
    fault: str = ""


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    if chosen or not listing.masks:  # no single file stands for a set of masks
        return []
    photo_folders = set(map(folder_of, listing.photos))
    by_folder = defaultdict(list)
    for file in filter(listing.masks.__contains__, listing.files):
        parts = file.split(os.sep)[:-1]
        # Where each photo has a folder of its own, the set is the folder above those.
        levels = range(listing.root.count(os.sep) + 1, len(parts))
        photo_level = max((level for level in levels if folded(parts[level]) == listing.masks[file]), default=None)
        by_folder[listing.root if folder_of(file) in photo_folders else os.sep.join(parts[:photo_level])].append(file)
    label_sets = []
    for folders in listing.across_splits(by_folder):
        files = [file for folder in folders for file in by_folder[folder]]
        above = [file for file in listing.files if files[0].startswith(folder_of(file) + os.sep)]
        helpers = name_files(above) + voc.split_lists(files[0], listing.files)
        # VOC reads its own, and images in a folder such as `labels` may only illustrate another format's files.
        is_plain = MASK_FOLDER.search(files[0][len(folder_of(listing.root)) :].lower().rpartition(os.sep)[0])
        is_vocs = folder_name(files[0]).startswith("segmentation")
        label_sets.append(LabelSet("png_masks", folders, files + helpers, last_resort=is_vocs or not is_plain))
    return label_sets


def read(files: list[str], into: Annotations) -> None:
    mask_files = with_suffix(files, *IMAGE_SUFFIXES)
    by_photo = defaultdict(list)
    for file in mask_files:
        by_photo[into.listing.masks[file], into.listing.split_of_folder(file)].append(file)
    several_a_photo = len(by_photo) < len(mask_files)
    by_file_name = several_a_photo and into.settings.mask_values != "instances" and _are_named_for_classes(mask_files)
    names = class_names_by_value(files)
    implied = "binary" if by_file_name else _implied(mask_files[0], several_a_photo)
    meaning = meaning_of(mask_files, into.settings, implied, names)
    _report(meaning, folder_of(mask_files[0]), into)
    classes = {name for name in names.values() if not NO_CLASS.fullmatch(name)}
    sole_class = classes.pop() if len(classes) == 1 else SOLE_CLASS
    voc.list_splits(files, into)
    objects = dict(zip(mask_files, in_threads(partial(_objects, meaning=meaning), mask_files), strict=True))
    if meaning.values == "binary" and not by_file_name:
        _check_binary(objects, into)
    for (photo_stem, split), own_files in by_photo.items():
        size = objects[own_files[0]].size
        faults = [objects[file].fault for file in own_files if objects[file].fault]
        faults += [f"{file} differs in size from {own_files[0]}" for file in own_files if objects[file].size != size]
        if faults:
            into.set_aside(into.image(photo_stem, own_files[0], split=split), "unreadable_labels", faults[0])
            continue
        image = into.image(photo_stem, own_files[0], size=size, split=split)
        for file in own_files:
            for value, mask in objects[file].masks:
                class_name = names.get(value, value_name(value)) if meaning.values == "classes" else sole_class
                into.add(image, stem(file) if by_file_name else class_name, file, None, mask_kind="counts", mask=mask)


def _are_named_for_classes(files: list[str]) -> bool:
    """As in `a/cat.png`, `a/dog.png` and `b/cat.png`: words that recur. Objects' files are numbered."""
    stems = set(map(stem, files))
    return len(stems) <= len(files) / 2 and not any(character.isdigit() for name in stems for character in name)


def _implied(file: str, several_a_photo: bool) -> MaskValues | None:
    if several_a_photo or folder_name(file).startswith(("instance", "segmentationobject")):
        return "instances"
    return "classes" if folder_name(file).startswith("segmentationclass") else None


def _report(meaning: Meaning, folder: str, into: Annotations) -> None:
    """What was inferred, unless the masks are plainly instances on black."""
    inferred: dict[str, Any] = {}
    if not into.settings.mask_values and (meaning.values != "instances" or not meaning.certain):
        into.report(folder, None, "mask_values", "noted", f"{_READINGS[meaning.values]}; `mask_values` decides")
        inferred["mask_values"] = meaning.values
    if into.settings.mask_background is None and meaning.background != [0]:
        ground, *voids = background = list(map(value_name, meaning.background))
        void = f", and {' and '.join(voids)} as void" if voids else ""
        message = f"{ground} is read as the ground{void}; `mask_background` decides"
        into.report(folder, None, "mask_background", "noted", message)
        inferred["mask_background"] = background
    into.inferred = LabelSettings(**inferred)


def _check_binary(objects: dict[str, _Objects], into: Annotations) -> None:
    """A rare value may have escaped the sample, or have come since the setting was written."""
    counts = Counter(value for found in objects.values() for value in found.values - {WHITE})
    if len(counts) > 1:
        [*_, (rarest, _)] = counts.most_common()
        file = next(file for file, found in objects.items() if rarest in found.values)
        finding = f"has the value {value_name(rarest)} among masks of other values"
        if not into.settings.mask_values:
            raise UserError(f"{file} {finding}. Set `mask_values` to `binary`, `instances` or `classes`.")
        into.report(
            file, None, "mask_values", "noted", f"it {finding}, which `mask_values: binary` does not tell apart"
        )


def _objects(file: str, meaning: Meaning) -> _Objects:
    try:
        image = read_mask_image(file)
        by_value = masks_by_value(hard_values(image, meaning.values))
        width, height = image.size
        masks = [(value, mask) for value, mask in by_value.items() if value not in meaning.background]
        values = frozenset(value for value, _ in masks)
        if meaning.values == "binary" and masks:
            masks = [(1, rle.union([mask for _, mask in masks], height, width))]
        if meaning.values != "instances":
            masks = [
                (value, piece) for value, mask in masks for piece in pieces(mask, height, width, MAX_OBJECTS_AN_IMAGE)
            ]
    except UnreadableImage as error:
        return _Objects(fault=str(error))
    except ValueError as error:
        return _Objects(fault=f"{file} cannot be read: {error}.")
    return _Objects(image.size, tuple(masks), values)
