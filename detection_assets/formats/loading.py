"""From a path to labels as written. The pipeline takes these steps one at a time, and `load_dataset` all at once."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from detection_assets.datasets.annotations import AnnotationFacts, Annotations
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import inspect_image
from detection_assets.datasets.listing import Listing, list_dataset
from detection_assets.datasets.masks import decode_labels, read_decoded
from detection_assets.formats.registry import DEMO, readers, recognise
from detection_assets.formats.submission import with_competition
from detection_assets.settings.datasets import ListingSettings, MissingLabels, ReadingSettings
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


def find_files(path: Path, settings: ListingSettings) -> DatasetFiles:
    listing = list_dataset(path, settings.images, skip=[settings.unlabelled])
    labels = recognise(path, listing, None if settings.format == DEMO else settings.format)
    return DatasetFiles(labels.format, listing.root, listing.image_root, labels.files, listing.photos)


def read_labels(
    files: DatasetFiles,
    missing_labels: MissingLabels | None,
    folder: Path,
    *,
    need_photos: bool = True,
    wants_masks: bool = True,
) -> AnnotationFacts:
    """Write the `images`, `labels` and `problems` tables into `folder`."""
    listing = Listing(files.root, files.label_files, files.image_root, files.photos)
    into = Annotations(listing, folder, need_photos=need_photos, wants_masks=wants_masks)
    readers()[files.format].read(files.label_files, into)
    return into.close(missing_labels)


def load_dataset(
    settings: ReadingSettings, *, for_scoring: bool = False, masks: bool = True
) -> tuple[Dataset, pd.DataFrame]:
    """The dataset at `settings.path`, with the splits that it gives, and its problems. It needs no store.

    `for_scoring` leaves the labels as written, and needs photos only where the labels give no sizes.
    """
    assert settings.path
    files = find_files(settings.path, settings)
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch)
        decoded = written / "decoded"
        annotations = read_labels(
            files, settings.missing_labels, written, need_photos=not for_scoring, wants_masks=masks
        )
        images = read_table(written / "images.parquet")
        headers = None
        if not for_scoring or (files.photos and not (images.width * images.height).all()):
            paths = images.path.dropna().tolist()
            headers = dict(zip(paths, in_threads(inspect_image, paths), strict=True))
        facts = decode_labels(written, annotations, headers, settings, decoded, as_written=for_scoring)
        dataset = with_competition(read_decoded(decoded, facts), settings.competition)
        return dataset, read_table(decoded / "problems.parquet")
