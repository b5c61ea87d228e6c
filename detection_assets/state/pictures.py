"""Every picture that a dataset has held, so that it is known again under another name, encoding or size."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from detection_assets.datasets.duplicates import closest_matches
from detection_assets.datasets.splits import connected_components
from detection_assets.state.folder import State
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.fingerprints import fingerprint


@dataclass(frozen=True)
class Pictures:
    """A signature for each file's content, and links between the files that have held one picture. Both only grow.

    Signatures are given and kept by content hash.
    """

    state: State

    def snapshot(self) -> HashedFile | None:
        """Of the links."""
        return HashedFile.of(self._links_file) if self._links_file.exists() else None

    def picture_of(self) -> dict[str, str]:
        """For each content hash that has a link: one name for all that have held its picture."""
        return connected_components(self._links())

    def learn(self, present: Mapping[str, bytes], copies: Iterable[tuple[str, str]] = ()) -> None:
        """Take in today's signatures and copies. A new file is also linked to the one that it has replaced."""
        with self.state.locked("memory"):
            known = self._signatures()
            links = self._links()
            if new_links := {*copies, *_replacements(present, known, links).items()} - set(links):
                # First, so that a kill leaves the files new, to be linked again.
                tables.write_table(self._links_file, tables.from_rows(sorted([*links, *new_links]), tables.LINKS))
            if new := _new(present, known):
                part = self.state.folder / "signatures" / f"{fingerprint(list(new))}.parquet"
                tables.write_table(part, tables.from_rows(new.items(), tables.SIGNATURES))

    def replacements(self, present: Mapping[str, bytes]) -> dict[str, str]:
        """For each new file that holds the picture of one that has gone: that one."""
        return _replacements(present, self._signatures(), self._links())

    @property
    def _links_file(self) -> Path:
        return self.state.folder / "same_pictures.parquet"

    def _links(self) -> list[tuple[str, str]]:
        return tables.read_state_rows(self._links_file) if self._links_file.exists() else []

    def _signatures(self) -> dict[str, bytes]:
        parts = sorted(self.state.folder.glob("signatures/[!.]*.parquet"))
        return dict(row for part in parts for row in tables.read_state_rows(part))


def _new(present: Mapping[str, bytes], known: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: signature for name, signature in present.items() if signature and name not in known}


def _replacements(
    present: Mapping[str, bytes], known: Mapping[str, bytes], links: list[tuple[str, str]]
) -> dict[str, str]:
    new = _new(present, known)
    if not new or known.keys() <= present.keys():
        return {}
    # The files that are still there compete too: to a fixed camera, every frame is much like one that has gone.
    new_hashes = list(new)
    known_hashes = sorted(known)
    picture_of = connected_components(links)
    pictures = [picture_of.get(name, name) for name in known_hashes]
    matches = closest_matches(list(new.values()), [known[name] for name in known_hashes], pictures)
    pairs = ((new_hashes[match.first], known_hashes[match.second]) for match in matches)
    return {new_hash: known_hash for new_hash, known_hash in pairs if known_hash not in present}
