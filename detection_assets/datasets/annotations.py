"""Where every reader puts what it reads: the labels as written, in one schema."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from detection_assets.datasets.dataset import Dialect, LabelIds
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import stem
from detection_assets.datasets.photos import PhotoIndex, distinct_ids
from detection_assets.geometry.boxes import XYXY
from detection_assets.geometry.rings import rotated_envelope
from detection_assets.settings.datasets import BoxFormat, LabelSettings
from detection_assets.store import tables
from detection_assets.store.stage import Facts
from detection_assets.store.tables import Action, Problem

# `runs`: Kaggle text. `counts`: COCO's compressed string. `count_list` and `polygons`: numbers, rings split by `|`.
MaskKind = Literal["runs", "counts", "count_list", "polygons"]

_NO_BOX = (None, None, None, None)
_UNSET = {pa.bool_(): False}
_FLUSH_ROWS = 50_000
_FLUSH_BYTES = 32 << 20


class LabelCounts(Facts):
    images: int
    objects: int  # as written, usable or not
    problems: int


class AnnotationFacts(LabelCounts):
    root: str  # the dataset's folder
    class_ids: LabelIds
    attribute_ids: LabelIds
    offered_classes: list[str] = []
    dialect: Dialect
    unlabelled: dict[str, int]  # the folders that hold no labelled photo, with their numbers of photos
    box_format: BoxFormat | None  # by which the reader took four bare numbers for a box
    inferred: LabelSettings  # what the reader took the unset settings to be


@dataclass(slots=True)
class _LabelledImage:
    """A row of `LABELLED_IMAGES`."""

    image_id: str | None  # None once it is set aside
    path: str | None  # None if no one photo fits
    reference: str  # to the photo, as the labels give it
    split: str | None
    file: str
    line: int | None = None
    width: int = 0
    height: int = 0
    lost: int = 0  # objects that had no meaning


class Annotations:
    """Collects images, objects and problems into Parquet files in `folder`, in bounded memory."""

    def __init__(
        self,
        listing: Listing,
        folder: Path,
        settings: LabelSettings,
        *,
        need_photos: bool = True,
        wants_masks: bool = True,
    ) -> None:
        self.settings = settings
        self.inferred = LabelSettings()
        self.wants_masks = wants_masks  # scoring boxes has no use for them
        self.listing = listing
        self.photos = PhotoIndex(listing)
        self.class_ids: LabelIds = {}  # the declared classes
        self.attribute_ids: LabelIds = {}
        self.offered_classes: list[str] = []  # that the labelling tool offered, in no order that means anything
        self.dialect = Dialect()
        self.box_format: BoxFormat | None = None
        self.lists_only_positives = False
        self._folder = folder
        self._need_photos = need_photos
        self._images: list[_LabelledImage] = []
        self._handle_by_photo: dict[str, int] = {}
        self._listed_splits: dict[str, str] = {}  # by photo, or by its reference where there is none
        self._unfinished: set[str] = set()  # photos
        self._unreadable: set[int] = set()
        self._problems: list[Problem] = []
        self._object_count = 0
        self._pending_rows: list[tuple[Any, ...]] = []  # plain tuples, since there can be millions
        self._pending_tables: list[pa.Table] = []
        self._pending_bytes = 0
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
        once: bool = False,
    ) -> int:
        """Declare the labelled photo that `reference` names, of (width, height) `size`. Returns its handle.

        A file that declares a photo again adds to its objects, unless each declaration holds them all at `once`.
        """
        photos = self.photos.find(reference, file)
        if len(photos) == 1 and photos[0] in self._handle_by_photo and not self._may_claim(photos[0], reference, file):
            photos = []
        path = photos[0] if len(photos) == 1 else None
        earlier = self._images[self._handle_by_photo[path]] if path in self._handle_by_photo else None
        if path and earlier and earlier.file == file and not once:
            return self._handle_by_photo[path]

        handle = len(self._images)
        image = _LabelledImage(
            image_id=image_id or stem(path or reference),
            path=path or (None if self._need_photos else reference),
            reference=reference,
            split=self._split_of(path, split) if path else self._listed_splits.get(reference, split),
            file=file,
            line=line,
            width=size[0],
            height=size[1],
        )
        self._images.append(image)
        if earlier and image.split and earlier.split not in (None, image.split):  # a leak, which the splits will mend
            image.image_id = f"{image.split}/{image.image_id}"
        elif earlier:
            self.set_aside(handle, "labelled_twice", f"{path} is also labelled in {earlier.file}")
        elif path:
            self._handle_by_photo[path] = handle
        elif photos:
            self.report(file, line, "ambiguous_image", "dropped", f"{reference} could be {' or '.join(photos)}")
        elif self._need_photos:
            self._report_missing(image)
        return handle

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
        mask_height: int = 0,
        attributes: Sequence[str] | None = None,
        is_crowd: bool = False,
        is_difficult: bool = False,
        stated_area: float | None = None,
        is_brush: bool = False,
        is_ignored: bool = False,
    ) -> None:
        """Add an object, whose `box` is 0-based xyxy.

        `relative` coordinates are fractions of the image. `attributes` of None are unknown. `mask_height` is the one
        that the mask itself declares. `is_brush` marks a crowd flag that only says how the mask was drawn, and
        `is_ignored` an object that is not to be learnt, though the official evaluator scores it.
        """
        shape = (*box, relative, mask_kind, mask, mask_height)
        traits = (attributes or (), attributes is not None, is_crowd, is_difficult, stated_area, is_brush, is_ignored)
        self._pending_rows.append((image, class_name, file, line, *shape, *traits))
        self._pending_bytes += len(mask or "")
        if len(self._pending_rows) >= _FLUSH_ROWS or self._pending_bytes >= _FLUSH_BYTES:
            self._flush()

    def add_boxes(
        self,
        *,
        images: Any,
        class_names: Any,
        files: Any,
        lines: Any,
        boxes: Sequence[Any],
        relative: bool = False,
        **traits: Any,
    ) -> None:
        """`add` for many objects at once, which have no masks. It takes columns, and `boxes` is four of them."""
        if not len(images):
            return
        given = {"image": images, "class_name": class_names, "file": files, "line": lines}
        given |= dict(zip(XYXY, boxes, strict=True)) | traits
        constants = {"relative": relative, "mask_height": 0, "attributes": []}
        columns = [
            given[field.name]
            if field.name in given
            else pa.repeat(pa.scalar(constants.get(field.name, _UNSET.get(field.type)), field.type), len(images))
            for field in tables.LABELS
        ]
        self._gather_rows()
        self._pending_tables.append(pa.table(columns, schema=tables.LABELS))
        if sum(map(len, self._pending_tables)) >= _FLUSH_ROWS:
            self._flush()

    def unrotated(self, box: Sequence[float], degrees: float, file: str, line: int | None) -> Sequence[float]:
        """The envelope of an xyxy box in pixels that is turned about its centre."""
        if not degrees % 180:
            return box
        self.report(file, line, "rotated_box", "repaired", f"a box that is turned by {degrees:g}° becomes its envelope")
        return rotated_envelope(box, degrees)

    def drop(self, image: int | None, file: str, line: int | None, kind: str, message: str) -> None:
        """Report an object that has no meaning."""
        self._object_count += 1
        if image is not None:
            self._images[image].lost += 1
        self.report(file, line, kind, "dropped", message)

    def set_aside(self, image: int, kind: str, message: str) -> None:
        """Leave out an image whose labels cannot be read, so that it is not learnt as background."""
        self._unreadable.add(image)
        self.report(self._images[image].file, self._images[image].line, kind, "dropped", message)

    def unfinished(self, reference: str, file: str, line: int | None, message: str) -> None:
        """Report a photo that still waits for its labels. It is neither lost nor background."""
        self._unfinished.update(self.photos.find(reference, file))
        self.report(file, line, "unfinished_task", "dropped", message)

    def list_splits(self, photos_by_split: Mapping[str, Collection[str]], file: str) -> None:
        """Splits that the labels list, which override folders' names. A photo in two goes to the one judged last."""
        train, val, test = (set(photos_by_split.get(split, ())) for split in tables.SPLITS)
        if val == test:  # many a `data.yaml` names one folder for both
            test = set()
        if train and train == val:
            message = f"train and val list the same {len(train):,} photos, so val is dealt from them afresh"
            self.report(file, None, "same_splits", "repaired", message)
            val = set()
        if twice := train & val | train & test | val & test:
            message = f"{len(twice):,} photos, such as {min(twice)}, are listed twice, and stay in test, else val"
            self.report(file, None, "split_leak", "repaired", f"{message}; `resplit: true` deals all splits afresh")
        for split, photos in zip(tables.SPLITS, (train, val, test), strict=True):
            self._listed_splits |= dict.fromkeys(photos, split)

    def report(self, file: str, line: int | None, kind: str, action: Action, message: str) -> None:
        self._problems.append(Problem(file, line, kind, action, message))

    def close(self) -> AnnotationFacts:
        """Account for the photos without labels, and write the tables."""
        self._flush()
        self._writer.close()
        labelled_count = len(self._images)
        missing_labels = self.settings.missing_labels
        as_background = missing_labels == "background" or (self.lists_only_positives and not missing_labels)
        unlabelled = self._account_for_other_photos(as_background)
        self._settle_splits()
        self._settle_ids()
        schema = tables.LABELLED_IMAGES
        columns = [pa.array(list(map(attrgetter(field.name), self._images)), field.type) for field in schema]
        tables.write_table(self._folder / "images.parquet", pa.table(columns, schema=schema))
        tables.write_table(self._folder / "problems.parquet", tables.from_rows(self._problems, tables.PROBLEMS))
        return AnnotationFacts(
            root=self.listing.root,
            images=labelled_count,
            objects=self._object_count,
            problems=len(self._problems),
            class_ids=self.class_ids,
            attribute_ids=self.attribute_ids,
            offered_classes=self.offered_classes,
            dialect=self.dialect,
            unlabelled=unlabelled,
            box_format=self.box_format,
            inferred=self.inferred,
        )

    def _split_of(self, photo: str, given: str | None = None) -> str | None:
        return self._listed_splits.get(photo) or given or self.listing.split_of_folder(photo)

    def _may_claim(self, photo: str, reference: str, file: str) -> bool:
        """Of two references that reach one photo, the poorer fit means another photo, which is missing."""
        holder = self._images[self._handle_by_photo[photo]]
        holders_fit = self.photos.claim(photo, holder.reference, holder.file)
        new_fit = self.photos.claim(photo, reference, file)
        if new_fit > holders_fit:
            del self._handle_by_photo[photo]
            holder.path = None
            self._report_missing(holder)
        return new_fit >= holders_fit

    def _report_missing(self, image: _LabelledImage) -> None:
        self.report(image.file, image.line, "missing_image", "dropped", f"no image was found for {image.reference}")

    def _account_for_other_photos(self, as_background: bool) -> dict[str, int]:
        """Keep or report photos that lie among labelled ones. Returns the folders that hold no labelled photo."""
        labelled_folders = {
            str(ancestor)
            for folder in set(map(os.path.dirname, self._handle_by_photo))
            for ancestor in (folder, *Path(folder).parents)
        }
        labelled_splits = {self._listed_splits.get(photo) for photo in self._handle_by_photo} - {None}
        unlabelled: Counter[str] = Counter()
        for photo in self.listing.photos if self._handle_by_photo else ():
            if photo in self._handle_by_photo or photo in self._unfinished:
                continue
            top = photo
            while (parent := os.path.dirname(top)) not in labelled_folders:
                top = parent
            is_apart = top != photo and os.path.basename(top) != stem(photo)  # a folder for each photo is no collection
            if is_apart and self._listed_splits.get(photo) not in labelled_splits:
                unlabelled[top] += 1
            elif as_background:
                split = self._split_of(photo)
                self._images.append(_LabelledImage(stem(photo), photo, reference=photo, split=split, file=photo))
            else:
                message = "it has no labels, so it is set aside; `missing_labels: background` keeps such images"
                self.report(photo, None, "unlabelled_image", "dropped", message)
        for folder, count in unlabelled.items():
            message = f"{count} images without labels are in no split; `unlabelled:` makes predictions for them"
            self.report(folder, None, "unlabelled_folder", "noted", message)
        return dict(unlabelled)

    def _settle_splits(self) -> None:
        given = {image.split for image in self._images if image.path}
        for image in self._images:
            if len(given) == 1 or given == {"train", None}:  # Kaggle's lone `train.csv` is all the labels
                image.split = None
            elif "train" not in given:  # what is not held out is for training
                image.split = image.split or "train"

    def _settle_ids(self) -> None:
        for handle in self._unreadable:
            self._images[handle].image_id = None
        usable = [image for image in self._images if image.image_id is not None]
        written_ids = [str(image.image_id) for image in usable]
        if len(set(written_ids)) == len(usable):
            return
        paths = [self.listing.relative(image.path or image.file) for image in usable]
        for image, image_id in zip(usable, distinct_ids(written_ids, paths), strict=True):
            image.image_id = image_id

    def _flush(self) -> None:
        self._gather_rows()
        table = pa.concat_tables(self._pending_tables)
        self._writer.write_table(table, 2 * _FLUSH_ROWS)
        self._object_count += len(table)
        self._pending_tables = []
        self._pending_bytes = 0

    def _gather_rows(self) -> None:
        self._pending_tables.append(tables.from_rows(self._pending_rows, tables.LABELS))
        self._pending_rows = []
