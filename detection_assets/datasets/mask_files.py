"""Telling masks and previews from photos."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from detection_assets.datasets.images import UnreadableImage, load_image
from detection_assets.datasets.paths import PHOTO_FOLDER, SPLIT_WORD, folded, folder_of, stem

MASK_FOLDER = re.compile(r"masks?(?![a-z])|^instances?$|^segmentation(class|object)(png|aug)?$")
# Other formats use these too.
VAGUE_FOLDER = re.compile(r"labels?|annotations?|gt|ground[ _-]?truths?|segmentations?|trimaps?")
PREVIEW_FOLDER = re.compile(r"visuali[sz]ation|preview|overlay|thumbnail")

_ROLES = r"(images?|img|photo|rgb|raw|sat|masks?|instances?|labels?|gt|seg|segmentation|annotations?)"
_ROLE = re.compile(rf"^{_ROLES}[ _.-]?(?![a-z])|[ _.-]?(?<![a-z]){_ROLES}$")
_MASK_NAME = re.compile(r"[_.-]mask([_-]\d+)?$")
_LOSSLESS = (".png", ".tif", ".tiff", ".bmp")


def pair_masks(images: Iterable[str], photos: list[str], relative: Callable[[str], str]) -> dict[str, str]:
    """Each of `images` that is a mask, with the stem of the one of `photos` that it belongs to. The two may overlap.

    A folder's name is not enough, since `face_masks` may hold photos: some of its files must pair with one.
    `relative` gives the part of a path whose names count.
    """
    homes = _mask_homes(images, relative)
    if not homes:
        return {}
    photo_stems = {folded(stem(file)) for file in photos if file not in homes}
    key_counts = Counter(map(_without_role, photo_stems))
    by_key = {key: name for name in photo_stems if key_counts[key := _without_role(name)] == 1}
    owners = {}
    paired_homes = set()
    for file, home in homes.items():
        own = folded(stem(file))
        folders = folded(relative(file)).split(os.sep)[-2:-4:-1]  # a photo may have a folder of its own
        names = (*folders, own, _MASK_NAME.sub("", own), _ROLE.sub("", own, count=1), by_key.get(_without_role(own)))
        owners[file] = next((name for name in names if name in photo_stems), None) or own
        if owners[file] in photo_stems:
            paired_homes.add(home)
    # Among the photos, a name like `gas_mask.png` needs a partner of its own.
    strays = {file for file, home in homes.items() if not home and owners[file] not in photo_stems}
    return {file: owner for file, owner in owners.items() if homes[file] in paired_homes and file not in strays}


def previews(images: list[str], relative: Callable[[str], str]) -> set[str]:
    """The images that a tool drew under the photos' own names."""
    folders = {folder for folder in set(map(folder_of, images)) if PREVIEW_FOLDER.search(relative(folder).lower())}
    if not folders:
        return set()
    stems = {stem(file) for file in images if folder_of(file) not in folders}
    return {file for file in images if folder_of(file) in folders and stem(file) in stems}


def _mask_homes(images: Iterable[str], relative: Callable[[str], str]) -> dict[str, str]:
    """Each image that may be a mask, with the folder that is named for masks, or "" if only the file is."""

    def name_of(folder: str) -> str:
        return os.path.basename(relative(folder)).lower()

    def names_masks(folder: str) -> bool:
        return bool(MASK_FOLDER.search(name_of(folder)) or VAGUE_FOLDER.fullmatch(name_of(folder)))

    by_folder = defaultdict(list)
    for file in images:
        by_folder[folder_of(file)].append(file)
    # In `cell_masks/masks`, the outer name is only the dataset's.
    holders = {folder_of(folder) for folder in by_folder if names_masks(folder)}
    homes = {}
    for folder, files in by_folder.items():
        parent = folder_of(folder)
        may_inherit = name_of(folder) and not PHOTO_FOLDER.fullmatch(name_of(folder)) and parent not in holders
        by_split = SPLIT_WORD.match(name_of(folder)) and names_masks(parent)
        if names_masks(folder):
            home = folder
        elif may_inherit and (MASK_FOLDER.search(name_of(parent)) or by_split):
            home = parent
        else:
            home = ""
        # JPEGs in `with_mask` are photos, and so may be those in `mask`.
        takes_jpegs = home and SPLIT_WORD.sub("", name_of(home)).strip(" _-") in ("mask", "masks")
        takes_jpegs = takes_jpegs and (files[0].lower().endswith(_LOSSLESS) or _is_flat(files[0]))
        for file in files:
            lossless = file.lower().endswith(_LOSSLESS)
            if takes_jpegs or (lossless and (home or _MASK_NAME.search(stem(file).lower()))):
                homes[file] = home
    return homes


def _is_flat(file: str) -> bool:
    """Whether a few shades fill it, as they fill a mask and no photo."""
    try:
        pixels, _ = load_image(file, 256)
    except UnreadableImage:
        return True
    counts = np.bincount((pixels.mean(axis=2) // 8).astype(int).ravel())
    return bool(np.sort(counts)[-4:].sum() > 0.8 * counts.sum())


def _without_role(name: str) -> str:
    """`3_image` and `mask_3` are both `3`."""
    return _ROLE.sub("", name)
