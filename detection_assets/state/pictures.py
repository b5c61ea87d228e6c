"""Every picture that a dataset has held, so that it is known again under another name, encoding or size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from detection_assets.datasets.duplicates import Signatures, closest_matches
from detection_assets.datasets.splits import connected_components
from detection_assets.state.folder import State
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.memos import Batches
from detection_assets.store.spilling import Records

_PART_SIZE = 16_384  # signatures


@dataclass(frozen=True)
class Pictures:
    """A signature for each file's content, and links between the files that have held one picture. Both only grow."""

    state: State

    def snapshot(self) -> HashedFile | None:
        """Of the links."""
        return HashedFile.of(self._links_file) if self._links_file.exists() else None

    def picture_of(self) -> dict[str, str]:
        """For each content hash that has a link: one name for all that have held its picture."""
        return connected_components(self._links())

    def learn(self, present: Signatures, copies: Iterable[tuple[str, str]] = ()) -> None:
        """Take in today's signatures and copies. A new file is also linked to the one that it has replaced."""
        with self.state.locked("memory"):
            links = self._links()
            known = self._hashes()
            new = _absent(present.hashes, known)
            if new_links := {*copies, *self._replacements(present, new, known).items()} - set(links):
                # First, so that a kill leaves the files new, to be linked again.
                tables.write_table(self._links_file, tables.from_rows(sorted([*links, *new_links]), tables.LINKS))
            for start in range(0, len(new), _PART_SIZE):
                rows = new[start : start + _PART_SIZE]
                hashes = present.hashes.iloc[rows].tolist()
                part = tables.from_rows(
                    zip(hashes, (present.values[row] for row in rows), strict=True), tables.SIGNATURES
                )
                tables.write_table(self.state.folder / "signatures" / f"{fingerprint(hashes)}.parquet", part)

    def replacements(self, present: Signatures) -> dict[str, str]:
        """For each new file that holds the picture of one that has gone: that one."""
        known = self._hashes()
        return self._replacements(present, _absent(present.hashes, known), known)

    def _replacements(self, present: Signatures, new: np.ndarray, known: pd.Series) -> dict[str, str]:
        if not len(new) or not (gone := set(known.iloc[_absent(known, present.hashes)].tolist())):
            return {}
        # The files that are still there compete too: to a fixed camera, every frame is much like one that has gone.
        count = len(known)
        known = known.drop_duplicates().sort_values()
        signatures = Records(self._signatures(), count, self.state.folder).take(known.index.to_numpy())
        hashes = known.tolist()
        picture_of = self.picture_of()
        pictures = [picture_of.get(name, name) for name in hashes]
        matches = closest_matches(present.values.take(new), signatures, pictures)
        pairs = ((present.hashes.iloc[new[match.first]], hashes[match.second]) for match in matches)
        return {new_hash: known_hash for new_hash, known_hash in pairs if known_hash in gone}

    @property
    def _links_file(self) -> Path:
        return self.state.folder / "same_pictures.parquet"

    def _links(self) -> list[tuple[str, str]]:
        return tables.read_state_rows(self._links_file) if self._links_file.exists() else []

    def _parts(self, column: str) -> Iterator[pa.ChunkedArray]:
        for part in sorted(self.state.folder.glob("signatures/[!.]*.parquet")):
            yield tables.read_state_table(part, columns=[column])[column]

    def _hashes(self) -> pd.Series:
        chunks = [chunk for part in self._parts("content_hash") for chunk in part.chunks]
        return pa.chunked_array(chunks, pa.string()).to_pandas()

    def _signatures(self) -> Batches[bytes]:
        """With their positions among `_hashes`."""
        start = 0
        for part in self._parts("signature"):
            yield np.arange(start, start := start + len(part)), part.to_pylist()


def _absent(hashes: pd.Series, among: pd.Series) -> np.ndarray:
    return np.flatnonzero(tables.positions(hashes, among) < 0)
