"""The split that each image has been given."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa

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

    def remember_group_keys(self, keys: pd.DataFrame) -> None:
        """A table of `GROUP_KEYS`. They outlive their files, so that a group's later images know its split."""
        with self.state.locked("memory"):
            known = _read(self._keys_path, tables.GROUP_KEYS)
            if len(news := _news(keys.drop_duplicates("content_hash", keep="last"), known, "key")):
                merged = pd.concat([known, news]).drop_duplicates("content_hash", keep="last")
                tables.write_table(self._keys_path, merged, tables.GROUP_KEYS)

    def remember(self, assignments: pd.DataFrame) -> None:
        """Append those `ASSIGNMENTS` that are new or have changed. Of two rows for one file, the later counts."""
        with self.state.locked("memory"):
            known = _read(self._path, tables.ASSIGNMENTS)
            if len(news := _news(assignments, known, "split")):
                tables.write_table(self._path, pd.concat([known, news]), tables.ASSIGNMENTS)


def _read(path: Path, schema: pa.Schema) -> pd.DataFrame:
    return (tables.read_state_table(path) if path.exists() else schema.empty_table()).to_pandas()


def _news(rows: pd.DataFrame, known: pd.DataFrame, column: str) -> pd.DataFrame:
    """The rows that differ in `column` from the last that is known of their file."""
    latest = known[::-1]
    before = latest[column].array.take(tables.positions(rows.content_hash, latest.content_hash), allow_fill=True)
    return rows[rows[column] != before]


def has_memory(state: State) -> bool:
    return any(state.folder.glob("splits-*.parquet"))


def remembered_hashes(state: State) -> set[str]:
    """The content hashes in any of a dataset's memories."""
    paths = state.folder.glob("splits-*.parquet")
    return {name for path in paths for name in tables.read_state_table(path)["content_hash"].to_pylist()}
