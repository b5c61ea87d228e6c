"""Finding the photo that a label names. Only listed photos are ever found, so no label leads outside them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from detection_assets.datasets.images import IMAGE_SUFFIXES
from detection_assets.datasets.listing import Listing, folded, list_dataset, split_named, stem
from detection_assets.errors import UserError


class PhotoIndex:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for photo in listing.photos:
            self._by_stem[folded(stem(photo))].append(photo)

    def find(self, reference: str, label_file: str) -> list[str]:
        """The photos that best fit a path, name or stem written in `label_file`. Several mean ambiguity."""
        name = folded(reference.replace("\\", "/").rpartition("/")[2])
        # A name with a suffix may itself be a stem, as in `a.jpg.png`.
        candidates = self._by_stem.get(name) or self._by_stem.get(photo_key(name), [])
        if len(candidates) < 2:
            return candidates
        split, nearby = split_named(self._listing.relative(label_file)), set(label_file.split(os.sep)[:-1])
        fits = [
            (
                self.claim(photo, reference, label_file),
                split is not None and self._listing.split_of_folder(photo) == split,
                len(nearby.intersection(photo.split(os.sep))),
                reference.endswith((os.path.basename(photo), stem(photo))),
                -photo.count(os.sep),
            )
            for photo in candidates
        ]
        return [photo for photo, fit in zip(candidates, fits, strict=True) if fit == max(fits)]

    def claim(self, photo: str, reference: str, label_file: str) -> tuple[int, ...]:
        """How well a reference fits a photo of its stem: by suffix, by the folders it names, and by its own folder."""
        *folders, name = folded(reference).replace("\\", "/").split("/")
        *own_folders, own_name = folded(photo).split(os.sep)
        split = self._listing.split_of_folder(label_file)
        return (
            name == own_name or not name.endswith(IMAGE_SUFFIXES),
            shared_ending(own_folders, folders),
            split is not None and self._listing.split_of_folder(photo) == split,
        )


def list_images(places: Iterable[Path]) -> pd.DataFrame:
    """The `image_id` and `path` of each image in the given files and folders."""
    paths: list[str] = []
    for place in map(Path.absolute, places):
        found = [str(place)] if place.is_file() else list_dataset(place).photos
        if not found:
            raise UserError(f"No images were found in {place}.")
        paths += found
    paths = list(dict.fromkeys(paths))
    return pd.DataFrame({"image_id": distinct_ids(list(map(stem, paths)), paths), "path": paths})


def photo_key(reference: str) -> str:
    """The folded stem of a photo that is named by path, file name or stem."""
    name = folded(reference.strip().replace("\\", "/").rpartition("/")[2])
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name


def shared_ending(first: Sequence[str], second: Sequence[str]) -> int:
    """How many of their last parts two paths share."""
    pairs = list(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (one, other) in enumerate(pairs) if folded(one) != folded(other)), len(pairs))


def distinct_ids(ids: Sequence[str], paths: Sequence[str]) -> list[str]:
    """The ids, each led by as much of its path's folder as tells equal ones apart."""
    result = list(ids)
    for depth in range(1, max((path.count(os.sep) for path in paths), default=0) + 2):
        counts = Counter(result)
        if len(counts) == len(result):
            break
        for row, (own, path) in enumerate(zip(ids, paths, strict=True)):
            if counts[result[row]] > 1:
                *folders, name = path.split(os.sep)
                result[row] = "/".join([*folders[-depth:], own if depth <= len(folders) else name])
    return result
