"""Finding the photos that hold one picture."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from detection_assets.datasets.duplicates import Match, Signatures, same_in_detail, signature, similar_pairs
from detection_assets.datasets.images import image_files
from detection_assets.stages.ingest import Photos, on_photos
from detection_assets.store import tables
from detection_assets.store.memos import Memo
from detection_assets.store.spilling import Records
from detection_assets.store.stage import Facts, Stage, Workspace


def signature_memo(memos: Path) -> Memo[bytes]:
    """For the labelled photos."""
    return Memo(memos / "signatures-2", bytes)


def signatures_of(photos: pd.DataFrame, memo: Memo[bytes]) -> Signatures:
    """`photos` have a `path` and a distinct `content_hash`. Their index is kept."""
    batches = memo.batches(on_photos(signature, photos), photos.content_hash.tolist())
    values = Records(batches, len(photos), memo.folder.parent)
    decodable = np.flatnonzero(values.sizes)
    return Signatures(photos.content_hash.iloc[decodable], values.take(decodable))


class CopyFacts(Facts):
    undecodable: list[str]  # content hashes
    images_decoded: int


@dataclass(frozen=True)
class FindCopies(Stage[CopyFacts]):
    """The pairs of photos that are the same picture, or nearly so."""

    revision = 3

    photos: Photos
    same_bytes_only: bool = False

    def run(self, work: Workspace) -> CopyFacts:
        photos = self.photos.table()
        memo = signature_memo(work.memos)
        signatures = signatures_of(photos, memo)
        undecodable = photos.content_hash.drop(signatures.hashes.index).tolist()
        photos = photos.loc[signatures.hashes.index] if undecodable else photos
        matches, near = similar_pairs(signatures.values)
        confirmed = [False] * len(matches) if self.same_bytes_only else _confirmed(matches, photos, work.memos)
        pairs = _named([*matches, *near], photos).assign(same=confirmed + [False] * len(near))
        tables.write_table(work.folder / "pairs.parquet", pairs, tables.SIMILAR_PAIRS)
        return CopyFacts(undecodable=undecodable, images_decoded=memo.misses)


def confirm(matches: list[Match], photos: pd.DataFrame) -> list[bool]:
    """`same_in_detail`, for matches between positions in `photos`."""
    rows = list({row for match in matches for row in match[:2]})
    return same_in_detail(dict(zip(rows, image_files(photos.iloc[rows]), strict=True)), matches)


def _confirmed(matches: list[Match], photos: pd.DataFrame, memos: Path) -> list[bool]:
    """Remembered, because a fixed camera's frames each match many others."""
    pairs = _named(matches, photos)
    keys = map("{} {} {}".format, pairs["first"].tolist(), pairs.second.tolist(), pairs.orientation.tolist())
    return Memo(memos / "same_in_detail", bool).results(
        lambda new: confirm([matches[row] for row in new], photos), keys
    )


def _named(matches: list[Match], photos: pd.DataFrame) -> pd.DataFrame:
    hashes = photos.content_hash.array
    return pd.DataFrame(
        {
            "first": hashes.take(np.array([match.first for match in matches], int)),
            "second": hashes.take(np.array([match.second for match in matches], int)),
            "orientation": [match.exif_orientation for match in matches],
        }
    )
