"""Finding the photo that a label names. Only listed photos are ever found, so no label leads outside them."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pandas as pd

from detection_assets.datasets.images import IMAGE_SUFFIXES
from detection_assets.datasets.listing import Listing, scan, unread_media
from detection_assets.datasets.paths import PHOTO_FOLDER, folded, folder_name, shared_ending, split_named, stem
from detection_assets.errors import UserError

logger = logging.getLogger(__name__)


class _Fit(NamedTuple):
    """How well a photo fits a reference. Greater is better, and earlier fields count for more."""

    claim: tuple[int, ...]
    same_split: bool
    shared_folders: int  # with the label file's path
    exact_spelling: bool
    usual_folder: bool
    shallowness: int


class PhotoIndex:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._paths = set(listing.photos)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for photo in listing.photos:
            self._by_stem[folded(stem(photo))].append(photo)

    def find(self, reference: str, label_file: str) -> list[str]:
        """The photos that best fit a path, name or stem written in `label_file`. Several mean ambiguity."""
        if reference in self._paths:
            return [reference]
        name = folded(reference.replace("\\", "/").rpartition("/")[2])
        # A name with a suffix may itself be a stem, as in `a.jpg.png`.
        candidates = self._by_stem.get(name) or self._by_stem.get(photo_key(name))
        candidates = candidates or self._by_plain_stem.get(_plain(photo_key(unquote(name))), [])
        if len(candidates) < 2:
            return candidates
        split = split_named(self._listing.relative(label_file))
        label_folders = set(label_file.split(os.sep)[:-1])
        fits = [
            _Fit(
                claim=self.claim(photo, reference, label_file),
                same_split=split is not None and self._listing.split_of_folder(photo) == split,
                shared_folders=len(label_folders.intersection(photo.split(os.sep))),
                exact_spelling=reference.endswith((os.path.basename(photo), stem(photo))),
                usual_folder=bool(PHOTO_FOLDER.fullmatch(folder_name(photo))),
                shallowness=-photo.count(os.sep),
            )
            for photo in candidates
        ]
        best_fit = max(fits)
        return [photo for photo, fit in zip(candidates, fits, strict=True) if fit == best_fit]

    def claim(self, photo: str, reference: str, label_file: str) -> tuple[int, ...]:
        """How well a reference fits a photo of its stem: by suffix, by the folders it names, and by its own folder."""
        *folders, name = folded(reference).replace("\\", "/").split("/")
        *photo_folders, photo_name = folded(photo).split(os.sep)
        split = self._listing.split_of_folder(label_file)
        return (
            name == photo_name or not name.endswith(IMAGE_SUFFIXES),
            shared_ending(photo_folders, folders),
            split is not None and self._listing.split_of_folder(photo) == split,
        )

    @cached_property
    def _by_plain_stem(self) -> dict[str, list[str]]:
        """A name may be encoded, or have been tidied by a server, on one side only."""
        photos: dict[str, list[str]] = defaultdict(list)
        for name, same in self._by_stem.items():
            photos[_plain(folded(unquote(name)))] += same
        return photos


def _plain(name: str) -> str:
    """As web tools store an upload: `my photo (1)` becomes `my_photo_1`."""
    return re.sub(r"[()\[\],'&+#]", "", name.strip().replace(" ", "_"))


def list_files(places: Iterable[Any]) -> dict[str, str]:
    """The path of each given file, and of each image in the given folders, by its id."""
    paths: list[str] = []
    for place in (Path(place).expanduser().absolute() for place in places):
        paths += _photos_in(place) if place.is_dir() else [str(place)]
    paths = list(dict.fromkeys(paths))
    return dict(zip(distinct_ids(list(map(stem, paths)), paths), paths, strict=True))


def list_images(place: Path) -> pd.DataFrame:
    """The same for a place that must exist, as rows of `image_id` and `path`."""
    if not place.exists():
        raise UserError(f"The folder {place} does not exist.")
    return pd.DataFrame(list_files([place]).items(), columns=["image_id", "path"])


def _photos_in(folder: Path) -> list[str]:
    files = scan(folder)
    photos = Listing(str(folder), files, str(folder), files).photos
    skipped = [f"{message}, such as {file}." for file, message in unread_media(files).items()]
    if not photos:
        raise UserError(" ".join([f"No images were found in {folder}.", *skipped]))
    for sentence in skipped:
        logger.warning(sentence)
    return photos


def photo_key(reference: str) -> str:
    """The folded stem of a photo that is named by path, file name or stem."""
    name = folded(reference.strip().replace("\\", "/").rpartition("/")[2])
    return (name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name).strip()


def distinct_ids(ids: Sequence[str], paths: Sequence[str]) -> list[str]:
    """The ids, each led by as much of its path's folder as tells equal ones apart."""
    result = list(ids)
    deepest = max((path.count(os.sep) for path in paths), default=0)
    for depth in range(1, deepest + 2):
        counts = Counter(result)
        if len(counts) == len(result):
            break
        for row, (image_id, path) in enumerate(zip(ids, paths, strict=True)):
            if counts[result[row]] > 1:
                *folders, name = path.split(os.sep)
                # Once the folders run out, only the suffix is left to tell two files apart.
                ending = image_id if depth <= len(folders) else name
                result[row] = "/".join([*folders[-depth:], ending])
    return result
