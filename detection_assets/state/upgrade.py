"""What a dataset of format 1 gains, when a run first meets it. Nothing that it had is rewritten.

It goes by what is there and not by the store's marker, which a backup lacks.
"""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from detection_assets.datasets.duplicates import Signatures, signature_of
from detection_assets.errors import DamagedError
from detection_assets.release.format_1 import is_format_1
from detection_assets.state.class_ids import ClassIds
from detection_assets.state.folder import State
from detection_assets.state.pictures import Pictures
from detection_assets.state.registry import Registry
from detection_assets.store.atomic import discard
from detection_assets.store.cache import Cache
from detection_assets.store.seals import MANIFEST, seal
from detection_assets.store.spilling import Records
from detection_assets.store.tables import read_table


def upgrade(state: State) -> None:
    with state.locked("memory"):
        _keep_class_ids(state)
        _keep_signatures(state)
        _seal_releases(state)


def _keep_class_ids(state: State) -> None:
    """The ids that the champion serves are the ones to keep."""
    registry = Registry(state)
    if (state.folder / ClassIds.FILE).exists() or not (champion := registry.champion()):
        return
    with suppress(DamagedError):
        served = registry.open(champion).calibration
        state.write(ClassIds.FILE, ClassIds(classes=served.class_ids, attributes=served.attribute_ids))


def _keep_signatures(state: State) -> None:
    """Its cache had thumbnails, by which photos that were re-encoded before this run can still be known."""
    memos = Cache(state.store, state.dataset).memos
    if not (memos / "thumbnails.parquet").exists():
        return
    with suppress(pa.ArrowException):
        rows = read_table(memos / "thumbnails.parquet").itertuples(index=False)
        signatures = {name: _signature(rgb) for name, rgb in rows if rgb}
        values = Records(iter([(np.arange(len(signatures)), list(signatures.values()))]), len(signatures), memos)
        Pictures(state).learn(Signatures(pd.Series(list(signatures), dtype=str), values))
    for outdated in [*memos.glob("*.parquet"), memos / "graphs"]:
        discard(outdated)


def _signature(thumbnail: bytes) -> bytes:
    """Enlarged first, so that it is smoothed as a photo would be."""
    return signature_of(Image.frombytes("RGB", (32, 32), thumbnail).resize((128, 128), Image.Resampling.BICUBIC))


def _seal_releases(state: State) -> None:
    registry = Registry(state)
    for release in registry.releases():
        folder = registry.folder(release) if release.bundle else None
        if folder and not (folder / MANIFEST).exists() and is_format_1(folder) and registry.is_intact(release):
            seal(folder)
