"""From a path to labels as written. The pipeline takes these steps one at a time, and `load_dataset` all at once."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from detection_assets.datasets import archives
from detection_assets.datasets.annotations import AnnotationFacts, Annotations
from detection_assets.datasets.class_names import check_kept
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import ImageHeader, inspect_image
from detection_assets.datasets.listing import Listing, list_dataset, unread_media
from detection_assets.datasets.masks import decode_labels, read_decoded
from detection_assets.datasets.mirror import Mirror
from detection_assets.datasets.plausibility import check_plausible
from detection_assets.formats.registry import readers, recognise
from detection_assets.formats.submission import with_competition
from detection_assets.settings.datasets import DEMO, LabelSettings, ReadingSettings
from detection_assets.store.buckets import Url
from detection_assets.store.memos import in_threads
from detection_assets.store.tables import read_table


@dataclass(frozen=True)
class DatasetFiles:
    """The only files that a dataset's reader is told of."""

    format: str
    root: str
    image_root: str
    label_files: list[str]
    photos: list[str]
    unread: dict[str, str]  # as `unread_media` gives them


def find_files(path: Path, images: Path | None, label_format: str | None, skip: Iterable[Path | None]) -> DatasetFiles:
    listing = list_dataset(path, images, skip)
    labels = recognise(path, listing, None if label_format == DEMO else label_format)
    unread = unread_media(listing.image_files)
    return DatasetFiles(labels.format, listing.root, listing.image_root, labels.files, listing.photos, unread)


def read_labels(
    files: DatasetFiles, settings: LabelSettings, folder: Path, *, need_photos: bool = True, wants_masks: bool = True
) -> AnnotationFacts:
    """Write the `images`, `labels` and `problems` tables into `folder`."""
    listing = Listing(files.root, files.label_files, files.image_root, files.photos)
    into = Annotations(listing, folder, settings, need_photos=need_photos, wants_masks=wants_masks)
    for file, message in files.unread.items():
        into.report(file, None, "unread_file", "noted", message)
    readers()[files.format].read(files.label_files, into)
    return into.close()


@contextmanager
def unpacked(settings: ReadingSettings) -> Iterator[ReadingSettings]:
    """The settings with a local folder in place of each archive and URL. It lasts as long as the block."""
    with tempfile.TemporaryDirectory() as scratch:
        mirror = Mirror(Path(scratch, "buckets").resolve())
        places = dict(zip(("path", "images"), mirror.dataset(settings.path, settings.images), strict=True))
        folders = places | {"unlabelled": settings.unlabelled and mirror.local(settings.unlabelled)}
        for name, place in places.items():
            if place and archives.is_archive(place):
                folder = Path(scratch, name).resolve()
                archives.unpack(place, folder)
                folders[name] = archives.contents(folder)
        yield settings.model_copy(update=folders)


def load_dataset(
    settings: ReadingSettings, *, for_scoring: bool = False, masks: bool = True
) -> tuple[Dataset, pd.DataFrame]:
    """The dataset at `settings.path`, with the splits that it gives, and its problems. It needs no store.

    The settings must be `unpacked`. `for_scoring` leaves the labels as written, and needs photos only where
    the labels give no sizes.
    """
    path, images, unlabelled = settings.path, settings.images, settings.unlabelled
    assert isinstance(path, Path) and not isinstance(images, Url) and not isinstance(unlabelled, Url)
    files = find_files(path, images, settings.format, skip=[unlabelled])
    if for_scoring and files.format == "yolo" and not settings.missing_labels:  # as YOLO's own tools score
        settings = settings.model_copy(update={"missing_labels": "background"})
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch)
        decoded = written / "decoded"
        annotations = read_labels(files, settings, written, need_photos=not for_scoring, wants_masks=masks)
        paths = sorted(set(files.photos).intersection(read_table(written / "images.parquet", ["path"]).path.tolist()))
        headers = in_threads(partial(inspect_image, whole=not for_scoring), paths)
        photos = pd.DataFrame(headers, columns=ImageHeader._fields).assign(path=paths, content_hash=None)
        facts = decode_labels(written, annotations, photos, settings, decoded, as_written=for_scoring)
        check_plausible(facts.doubts, path)
        check_kept(settings.classes or (), facts.written_classes)
        dataset = with_competition(read_decoded(decoded, facts), settings.competition)
        return dataset, read_table(decoded / "problems.parquet")
