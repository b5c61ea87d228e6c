"""The split that each image has been given."""

from collections.abc import Iterable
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
        return self.state.folder / f"splits-{fingerprint(name)}.parquet"

    def snapshot(self) -> HashedFile | None:
        return HashedFile.of(self._path) if self._path.exists() else None

    def remember(self, assignments: Iterable[Assignment]) -> None:
        """Append those that are new or have changed. Of two rows for one file, the later counts."""
        with self.state.locked("memory"):
            rows = list(map(Assignment._make, tables.read_state_rows(self._path))) if self._path.exists() else []
            splits = {row.content_hash: row.split for row in rows}
            if news := [row for row in assignments if splits.get(row.content_hash) != row.split]:
                tables.write_table(self._path, tables.from_rows(rows + news, tables.ASSIGNMENTS))


def remembered_hashes(state: State) -> set[str]:
    """The content hashes in any of a dataset's memories."""
    paths = state.folder.glob("splits-*.parquet")
    return {Assignment(*row).content_hash for path in paths for row in tables.read_state_rows(path)}
