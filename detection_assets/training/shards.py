"""Images decoded and resized once, in memory-mapped shards that models and data versions share."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock

from detection_assets.inference.detections import load_pictures
from detection_assets.store.atomic import DRAFT_PREFIX, discard, publishing
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.tables import read_table, write_table

_SHARD_BYTES = 1 << 30
_INDEX = ["content_hash", "shard", "offset", "rows", "columns"]


def pack_images(images: pd.DataFrame, image_size: int, folder: Path) -> tuple[pd.DataFrame, int]:
    """`images` with each one's place in the shards of `folder`, and the number that had to be decoded."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        for abandoned in folder.glob(f"{DRAFT_PREFIX}*"):
            discard(abandoned)
        indexes = [read_table(path) for path in sorted(folder.glob("*/index.parquet"))]
        known = {content for index in indexes for content in index.content_hash.tolist()}
        new = images[~images.content_hash.isin(known)].drop_duplicates("content_hash")
        step = max(1, _SHARD_BYTES // (3 * image_size**2))
        indexes += [_write_shard(new[start : start + step], image_size, folder) for start in range(0, len(new), step)]
    return images.merge(pd.concat(indexes), on="content_hash", how="left"), len(new)


def _write_shard(images: pd.DataFrame, image_size: int, folder: Path) -> pd.DataFrame:
    name, rows = fingerprint(images.content_hash.tolist()), []
    with publishing(folder / name) as draft:
        draft.mkdir()
        with (draft / "pixels.bin").open("wb") as file:
            for pictures in load_pictures(images.content_hash.tolist(), images.path.tolist(), image_size):
                for content, pixels, _ in pictures:
                    rows.append((content, name, file.tell(), *pixels.shape[:2]))
                    file.write(pixels.tobytes())
        index = pd.DataFrame(rows, columns=_INDEX)
        write_table(draft / "index.parquet", index)
    return index


class PackedImages:
    """The pixels of the rows that `pack_images` returned."""

    def __init__(self, images: pd.DataFrame, folder: Path) -> None:
        self._places = list(images[_INDEX[1:]].itertuples(index=False))
        self._shard = cache(lambda name: np.memmap(folder / name / "pixels.bin", np.uint8, mode="r"))

    def __getitem__(self, position: int) -> np.ndarray:
        shard, offset, rows, columns = self._places[position]
        return self._shard(shard)[offset : offset + rows * columns * 3].reshape(rows, columns, 3)
