"""Images decoded and resized once, in memory-mapped shards that models and data versions share."""

import logging
import mmap
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock

from detection_assets.datasets.images import image_files
from detection_assets.errors import DamagedError
from detection_assets.geometry.framing import Framing
from detection_assets.inference.detections import Picture, load_pictures
from detection_assets.store.atomic import discard, discard_drafts, publishing, subfolders, withdraw
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.seals import seal, verify
from detection_assets.store.tables import read_table, write_table

logger = logging.getLogger(__name__)

SHARDS = "shards-2"  # the folder among a dataset's memos, numbered by the decoder's revision
WINDOW = ["left", "top", "right", "bottom"]
VIEW = ["content_hash", *WINDOW]

_SHARD_BYTES = 1 << 30
_OPEN_SHARDS = 128  # each holds a file descriptor


def cache_images(images: pd.DataFrame, framing: Framing, shards: Path) -> tuple[pd.DataFrame, int]:
    """The index of the shards, a row a view, once they hold `images`; and how many images had to be decoded."""
    folder = shards / framing.name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        discard_drafts(folder)
        indexes = [index for _, index in _intact_shards(folder)]
        known = {content for index in indexes for content in index.content_hash.tolist()}
        new = images[[content not in known for content in images.content_hash.tolist()]].drop_duplicates("content_hash")
        views = np.cumsum([len(framing.views(*size)) for size in zip(new.width, new.height, strict=True)], dtype=int)
        for _, shard_images in new.groupby(views * 3 * framing.image_size**2 // _SHARD_BYTES):
            indexes.append(_write_shard(shard_images, framing, folder))
    return pd.concat(indexes, ignore_index=True), len(new)


def cached_pictures(images: pd.DataFrame, framing: Framing, shards: Path) -> list[Picture]:
    """Images for prediction, read from the shards as they are needed."""
    index, _ = cache_images(images, framing, shards)
    views = images.merge(index, on="content_hash")
    pixels = CachedImages(views, shards / framing.name)
    return [
        Picture(row.image_id, pixels[row.Index], (row.width, row.height), (row.left, row.top, row.right, row.bottom))
        for row in views.itertuples()
    ]


def features_folder(shards: Path, framing: str) -> Path:
    """Where a frozen encoder's features of a framing's images are kept. They are pruned with any of its shards."""
    return shards.with_name("features") / framing


def prune_shards(shards: Path, framings: Collection[str], content_hashes: Collection[str]) -> int:
    """Remove the shards of other framings, and those whose images have mostly gone. Returns how many went."""
    removed = 0
    for folder in subfolders(shards):
        with FileLock(folder / ".lock"):
            for shard, index in _intact_shards(folder):
                # The live images of a mostly dead shard are cached again when they are next needed.
                if folder.name not in framings or index.content_hash.map(content_hashes.__contains__).mean() < 0.5:
                    discard(features_folder(shards, folder.name))
                    withdraw(shard)
                    removed += 1
    return removed


def _intact_shards(folder: Path) -> Iterator[tuple[Path, pd.DataFrame]]:
    """Each shard with its index. Damaged ones are removed."""
    for shard in subfolders(folder):
        try:
            verify(shard)
        except DamagedError as error:
            logger.info(f"{error}, so its images are decoded again")
            withdraw(shard)
        else:
            yield shard, read_table(shard / "index.parquet")


def _write_shard(images: pd.DataFrame, framing: Framing, folder: Path) -> pd.DataFrame:
    name = fingerprint(images.content_hash.tolist())
    rows = []
    with publishing(folder / name) as draft:
        draft.mkdir()
        with (draft / "pixels.bin").open("wb") as file:
            for pictures in load_pictures(images.content_hash.tolist(), image_files(images), framing):
                for content_hash, pixels, _, window in pictures:
                    rows.append((content_hash, *window, name, file.tell(), *pixels.shape[:2]))
                    file.write(pixels.tobytes())
        index = pd.DataFrame(rows, columns=[*VIEW, "shard", "offset", "rows", "columns"])
        write_table(draft / "index.parquet", index)
        seal(draft)
    return index


class CachedImages:
    """The pixels of some rows of the index."""

    def __init__(self, views: pd.DataFrame, folder: Path) -> None:
        numbers, names = pd.factorize(views.shard)
        self._places = np.column_stack([numbers, views[["offset", "rows", "columns"]].to_numpy()])
        self._shard = lru_cache(_OPEN_SHARDS)(lambda number: _mapped(folder / names[number] / "pixels.bin"))

    def __getitem__(self, position: int) -> np.ndarray:
        shard, offset, rows, columns = self._places[position].tolist()
        return np.frombuffer(self._shard(shard), np.uint8, rows * columns * 3, offset).reshape(rows, columns, 3)

    def read_ahead(self, positions: Iterable[int]) -> None:
        """Have the system fetch these in the background, which hides the disk when the shards outgrow memory."""
        for shard, offset, rows, columns in self._places[list(positions)].tolist():
            slack = offset % mmap.PAGESIZE
            self._shard(shard).madvise(mmap.MADV_WILLNEED, offset - slack, rows * columns * 3 + slack)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
