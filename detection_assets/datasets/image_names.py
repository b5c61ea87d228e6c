"""Finding the images that another file refers to, by their ids or by their photos' names."""

from collections import defaultdict
from collections.abc import Collection

import pandas as pd

from detection_assets.datasets.images import IMAGE_SUFFIXES
from detection_assets.datasets.paths import shared_ending
from detection_assets.datasets.photos import photo_key


class ImageNames:
    """Photo `3.png` may have the id 4, so one file's references are all taken as ids, or all as names."""

    def __init__(self, images: pd.DataFrame, split: str | None = None) -> None:
        """Where several images fit a reference, those in `split` come first."""
        ids = images.image_id.tolist()
        self._preferred = set(images.image_id[images.split == split]) if split else set()
        self._paths = dict(zip(ids, images.path.fillna(images.image_id).tolist(), strict=True))
        self._by_stem = defaultdict(list)
        self._by_number = defaultdict(list)  # Ultralytics gives `000042.jpg` the id 42
        self._by_own_id = defaultdict(list)  # an id that two splits use is led by a folder
        for image_id, path in self._paths.items():
            self._by_stem[photo_key(path)].append(image_id)
            self._by_number[photo_key(path).lstrip("0")].append(image_id)
            self._by_own_id[image_id.rpartition("/")[2]].append(image_id)

    def are_ids(self, references: Collection[str], *, expected: bool, all_known: bool = True) -> bool:
        """As the file's format leads one to expect, unless none fits so, or only the other way fits them all."""
        fitting = sum(bool(self.find(reference, by_id=expected)) for reference in references)
        if fitting == len(references):
            return expected
        all_fit_otherwise = all_known and all(self.find(reference, by_id=not expected) for reference in references)
        return not expected if all_fit_otherwise or not fitting else expected

    def find(self, reference: str, *, by_id: bool) -> list[str]:
        """The ids of the images that fit best. Several mean ambiguity."""
        if by_id and reference in self._paths:
            return [reference]
        if by_id and not reference.lower().endswith(IMAGE_SUFFIXES):  # a file's name is never a mere id
            candidates = self._by_own_id.get(reference, [])
        else:
            # A name with a suffix may itself be a stem, as in `a.jpg.png`.
            candidates = self._by_stem.get(photo_key(f"{reference}.png")) or self._by_stem.get(photo_key(reference), [])
            if not candidates and reference.isdecimal():
                candidates = self._by_number.get(reference.lstrip("0"), [])
        if len(candidates) < 2:
            return candidates
        *folders, name = reference.replace("\\", "/").split("/")
        fits = []
        for image_id in candidates:
            *photo_folders, photo_name = self._paths[image_id].replace("\\", "/").split("/")
            fits.append((shared_ending(photo_folders, folders), name == photo_name, image_id in self._preferred))
        return [image_id for image_id, fit in zip(candidates, fits, strict=True) if fit == max(fits)]
