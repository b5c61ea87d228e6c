"""Reading a dataset straight into memory, for work that has no project or store."""

import tempfile
from pathlib import Path

import pandas as pd

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import inspect_image
from detection_assets.datasets.listing import list_dataset
from detection_assets.datasets.masks import decode_labels
from detection_assets.formats.catalogue import READERS, recognise
from detection_assets.formats.submission import with_competition
from detection_assets.settings.project import DatasetSettings
from detection_assets.store.cache import in_threads
from detection_assets.store.tables import read_table


def load_dataset(
    settings: DatasetSettings, *, for_scoring: bool = False, masks: bool = True
) -> tuple[Dataset, pd.DataFrame]:
    """The dataset at `settings.path`, with the splits that it gives, and its problems.

    `for_scoring` leaves the labels as written, and needs photos only where the labels give no sizes.
    """
    assert settings.path
    listing = list_dataset(settings.path, settings.images, skip=[settings.unlabelled])
    labels = recognise(settings.path, listing, settings.format)
    with tempfile.TemporaryDirectory() as written, tempfile.TemporaryDirectory() as decoded:
        into = Annotations(listing, Path(written), need_photos=not for_scoring, wants_masks=masks)
        READERS[labels.format].read(labels.files, into)
        facts = into.close(settings.missing_labels)
        images, photos = read_table(Path(written, "images.parquet")), None
        if not for_scoring or (listing.photos and not (images.width * images.height).all()):
            paths = images.path.dropna().tolist()
            photos = {
                path: found | {"content_hash": None}
                for path, found in zip(paths, in_threads(inspect_image, paths), strict=True)
            }
        facts = decode_labels(Path(written), facts, photos, settings, Path(decoded), as_written=for_scoring)
        dataset = with_competition(Dataset.read(Path(decoded), facts), settings.competition)
        return dataset, read_table(Path(decoded, "problems.parquet"))
