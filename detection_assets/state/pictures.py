"""Every picture that a dataset has held, so that it is known again under another name, encoding or size."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from detection_assets.datasets.duplicates import closest_matches
from detection_assets.state.folder import State
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.fingerprints import fingerprint


@dataclass(frozen=True)
class Pictures:
    """A signature for each file's content, and links between the files that have held one picture. Both only grow."""

    state: State

    @property
    def _links(self) -> Path:
        return self.state.folder / "same_pictures.parquet"

    def links(self) -> HashedFile | None:
        return HashedFile.of(self._links) if self._links.exists() else None

    def signatures(self) -> dict[str, bytes]:
        """By content hash."""
        parts = sorted(self.state.folder.glob("signatures/[!.]*.parquet"))
        return dict(row for part in parts for row in tables.read_state_rows(part))

    def learn(self, present: Mapping[str, bytes], copies: Iterable[tuple[str, str]] = ()) -> None:
        """Take in today's signatures and copies. A new file is also linked to the one that it has replaced."""
        with self.state.locked("memory"):
            known = self.signatures()
            new = {name: signature for name, signature in present.items() if signature and name not in known}
            gone = {name: signature for name, signature in known.items() if name not in present}
            links = set(tables.read_state_rows(self._links)) if self._links.exists() else set()
            new_links = {*copies, *replacements(new, gone).items()} - links
            if new_links:  # first, so that a kill leaves the files new, to be linked again
                tables.write_table(self._links, tables.from_rows(sorted(links | new_links), tables.LINKS))
            if new:
                part = self.state.folder / "signatures" / f"{fingerprint(list(new))}.parquet"
                tables.write_table(part, tables.from_rows(new.items(), tables.SIGNATURES))


def replacements(new: Mapping[str, bytes], old: Mapping[str, bytes]) -> dict[str, str]:
    """For each of the `new` signatures whose picture is among the `old`: that one's content hash."""
    if not (new and old):
        return {}
    new_hashes = list(new)
    old_hashes = sorted(old)
    matches = closest_matches(list(new.values()), [old[content_hash] for content_hash in old_hashes])
    return {new_hashes[new_row]: old_hashes[old_row] for new_row, old_row in matches.items()}
