"""The split that each image has been given."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from detection_assets.datasets.splits import Assignment
from detection_assets.settings.datasets import SplitSettings
from detection_assets.state.folder import State
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.fingerprints import fingerprint


@dataclass(frozen=True)
class SplitMemory:
    """Assignments made under other settings would cut through the new groups, so each has its own memory."""

    state: State
    settings: SplitSettings

    @property
    def _path(self) -> Path:
        # Spelt out, so that a new setting cannot lose an existing memory by changing its name.
        name = self.settings.model_dump(mode="json", include={"group_by", "split_seed", "duplicates"})
        name |= {"resplit": True} if self.settings.resplit else {}
        return self.state.folder / f"splits-{fingerprint(name)}.parquet"

    @property
    def _keys_path(self) -> Path:
        return self.state.folder / f"groups-{fingerprint(self.settings.group_by)}.parquet"

    def snapshot(self) -> HashedFile | None:
        return HashedFile.of(self._path) if self._path.exists() else None

    def group_keys(self) -> HashedFile | None:
        return HashedFile.of(self._keys_path) if self._keys_path.exists() else None

    def remember_group_keys(self, keys: Mapping[str, str]) -> None:
        """By content hash. They outlive their files, so that a group's later images know its split."""
        with self.state.locked("memory"):
            known = dict(tables.read_state_rows(self._keys_path)) if self._keys_path.exists() else {}
            if not keys.items() <= known.items():
                tables.write_table(self._keys_path, tables.from_rows({**known, **keys}.items(), tables.GROUP_KEYS))

    def remember(self, assignments: Iterable[Assignment]) -> None:
        """Append those that are new or have changed. Of two rows for one file, the later counts."""
        with self.state.locked("memory"):
            rows = list(map(Assignment._make, tables.read_state_rows(self._path))) if self._path.exists() else []
            splits = {row.content_hash: row.split for row in rows}
            if news := [row for row in assignments if splits.get(row.content_hash) != row.split]:
                tables.write_table(self._path, tables.from_rows(rows + news, tables.ASSIGNMENTS))


def has_memory(state: State) -> bool:
    return any(state.folder.glob("splits-*.parquet"))


def remembered_hashes(state: State) -> set[str]:
    """The content hashes in any of a dataset's memories."""
    paths = state.folder.glob("splits-*.parquet")
    return {Assignment(*row).content_hash for path in paths for row in tables.read_state_rows(path)}
