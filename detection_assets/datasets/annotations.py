"""Where every reader puts what it reads: the labels as written, in one schema."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow.parquet as pq

from detection_assets.datasets.listing import Listing, stem
from detection_assets.datasets.photos import PhotoIndex, distinct_ids
from detection_assets.store import tables
from detection_assets.store.tables import Action, Problem

# `runs`: Kaggle text. `counts`: COCO's compressed string. `count_list` and `polygons`: numbers, rings split by `|`.
MaskKind = Literal["runs", "counts", "count_list", "polygons"]

_NO_BOX = (None, None, None, None)
_FLUSH_ROWS, _FLUSH_BYTES = 50_000, 32 << 20
_PATH, _SPLIT, _FILE, _LOST = (tables.LABELLED_IMAGES.names.index(name) for name in ("path", "split", "file", "lost"))


class Annotations:
    """Collects images, objects and problems into Parquet files in `folder`, in bounded memory."""

    def __init__(self, listing: Listing, folder: Path, *, need_photos: bool = True, wants_masks: bool = True) -> None:
        self.wants_masks = wants_masks  # scoring boxes has no use for them
        self.listing = listing
        self.photos = PhotoIndex(listing)
        self.class_ids: dict[str, Any] = {}  # declared names, in order, with the ids that the labels use
        self.attribute_ids: dict[str, Any] = {}
        self.dialect: dict[str, Any] = {}  # what a writer needs to answer in the same form
        self.lists_only_positives = False
        self._folder, self._need_photos = folder, need_photos
        self._images: list[list[Any]] = []
        self._references: list[str] = []
        self._by_photo: dict[str, int] = {}
        self._problems: list[Problem] = []
        self._rows: list[tuple[Any, ...]] = []
        self._bytes = self._objects = 0
        self._unreadable: set[int] = set()
        # Not compressed: run-length text barely shrinks, and that would take a tenth of the time.
        self._writer = pq.ParquetWriter(
            folder / "labels.parquet",
            tables.LABELS,
            compression="none",
            use_dictionary=["class_name", "file"],
            write_statistics=False,
        )

    def image(
        self,
        reference: str,
        file: str,
        line: int | None = None,
        *,
        image_id: str | None = None,
        size: tuple[int, int] = (0, 0),
        split: str | None = None,
    ) -> int:
        """Declare the labelled photo that `reference` names, of (width, height) `size`. Returns its handle."""
        found = self.photos.find(reference, file)
        if len(found) == 1 and found[0] in self._by_photo and not self._may_claim(found[0], reference, file):
            found = []
        path = found[0] if len(found) == 1 else None
        split = split or (path and self.listing.split_of_folder(path))
        first = self._images[self._by_photo[path]] if path in self._by_photo else None
        if path and first and first[_FILE] == file:
            return self._by_photo[path]
        image, image_id = len(self._images), image_id or stem(path or reference)
        known_as = path or (None if self._need_photos else reference)
        self._references.append(reference)
        self._images.append([image_id, known_as, *size, split, file, line, 0])
        if first and split and first[_SPLIT] not in (None, split):  # a leak, which the splits will mend
            self._images[image][0] = f"{split}/{image_id}"
        elif first:
            self.set_aside(image, "labelled_twice", f"{path} is also labelled in {first[_FILE]}")
        elif path:
            self._by_photo[path] = image
        elif found:
            self.report(file, line, "ambiguous_image", "dropped", f"{reference} could be {' or '.join(found)}")
        elif self._need_photos:
            self.report(file, line, "missing_image", "dropped", f"no image was found for {reference}")
        return image

    def _may_claim(self, photo: str, reference: str, file: str) -> bool:
        """Of two references that reach one photo, the poorer fit means another photo, which is missing."""
        holder = self._by_photo[photo]
        held, held_reference = self._images[holder], self._references[holder]
        old, new = self.photos.claim(photo, held_reference, held[_FILE]), self.photos.claim(photo, reference, file)
        if new > old:
            del self._by_photo[photo]
            held[_PATH] = None
            self.report(
                held[_FILE], held[_FILE + 1], "missing_image", "dropped", f"no image was found for {held_reference}"
            )
        return new >= old

    def add(
        self,
        image: int,
        class_name: str,
        file: str,
        line: int | None,
        box: Sequence[float | None] = _NO_BOX,
        *,
        relative: bool = False,
        mask_kind: MaskKind | None = None,
        mask: str | None = None,
        attributes: Sequence[str] | None = None,
        is_crowd: bool = False,
        is_difficult: bool = False,
        stated_area: float | None = None,
    ) -> None:
        """Add an object. `relative` coordinates are fractions of the image; `attributes` of None are unknown."""
        traits = (attributes or (), attributes is not None, is_crowd, is_difficult, stated_area)
        self._rows.append((image, class_name, file, line, *box, relative, mask_kind, mask, *traits))
        self._bytes += len(mask or "")
        if len(self._rows) >= _FLUSH_ROWS or self._bytes >= _FLUSH_BYTES:
            self._flush()

    def drop(self, image: int | None, file: str, line: int | None, kind: str, message: str) -> None:
        """Report an object that has no meaning."""
        self._objects += 1
        if image is not None:
            self._images[image][_LOST] += 1
        self.report(file, line, kind, "dropped", message)

    def set_aside(self, image: int, kind: str, message: str) -> None:
        """Leave out an image whose labels cannot be read, so that it is not learnt as background."""
        self._unreadable.add(image)
        self.report(self._images[image][_FILE], self._images[image][_FILE + 1], kind, "dropped", message)

    def report(self, file: str, line: int | None, kind: str, action: Action, message: str) -> None:
        self._problems.append(Problem(file, line, kind, action, message))

    def close(self, missing_labels: str | None = None) -> dict[str, Any]:
        """Account for the photos without labels, write the tables and return the facts."""
        self._flush()
        self._writer.close()
        labelled = len(self._images)
        background = missing_labels == "background" or (self.lists_only_positives and not missing_labels)
        unlabelled = self._account_for_other_photos(background)
        given = {image[_SPLIT] for image in self._images if image[_PATH]}
        for image in self._images:
            if len(given) == 1 or given == {"train", None}:  # Kaggle's lone `train.csv` is all the labels
                image[_SPLIT] = None
            elif "train" not in given:  # what is not held out is for training
                image[_SPLIT] = image[_SPLIT] or "train"
        usable = [image for row, image in enumerate(self._images) if row not in self._unreadable]
        paths = [self.listing.relative(image[_PATH] or image[_FILE]) for image in usable]
        for image, image_id in zip(usable, distinct_ids([image[0] for image in usable], paths), strict=True):
            image[0] = image_id
        for row in self._unreadable:
            self._images[row][0] = None
        tables.write_table(self._folder / "images.parquet", tables.from_rows(self._images, tables.LABELLED_IMAGES))
        tables.write_table(self._folder / "problems.parquet", tables.from_rows(self._problems, tables.PROBLEMS))
        return {
            "images": labelled,
            "objects": self._objects,
            "problems": len(self._problems),
            "class_ids": self.class_ids,
            "attribute_ids": self.attribute_ids,
            "dialect": self.dialect,
            "unlabelled": unlabelled,
        }

    def _account_for_other_photos(self, background: bool) -> dict[str, int]:
        """Keep or report photos that lie among labelled ones. Returns the folders that hold no labelled photo."""
        labelled_folders = {
            str(up) for folder in set(map(os.path.dirname, self._by_photo)) for up in (folder, *Path(folder).parents)
        }
        unlabelled: Counter[str] = Counter()
        for photo in self.listing.photos if self._by_photo else ():
            if photo in self._by_photo:
                continue
            top = photo
            while (parent := os.path.dirname(top)) not in labelled_folders:
                top = parent
            if top != photo and os.path.basename(top) != stem(photo):  # a folder for each photo is no collection
                unlabelled[top] += 1
            elif background:
                self._images.append([stem(photo), photo, 0, 0, self.listing.split_of_folder(photo), photo, None, 0])
            else:
                message = "it has no labels, so it is set aside; `missing_labels: background` keeps such images"
                self.report(photo, None, "unlabelled_image", "dropped", message)
        for folder, count in unlabelled.items():
            message = f"{count} images without labels are in no split; `unlabelled:` makes predictions for them"
            self.report(folder, None, "unlabelled_folder", "noted", message)
        return dict(unlabelled)

    def _flush(self) -> None:
        self._writer.write_table(tables.from_rows(self._rows, tables.LABELS))
        self._objects += len(self._rows)
        self._rows, self._bytes = [], 0
