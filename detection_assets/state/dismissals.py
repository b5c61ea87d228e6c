"""The suspects that a person has looked at, and found to be labelled rightly."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from detection_assets.state.folder import State
from detection_assets.state.pictures import Pictures
from detection_assets.store import tables


@dataclass(frozen=True)
class Dismissals:
    state: State

    def add(self, rows: pd.DataFrame) -> None:
        with self.state.locked("memory"):
            tables.write_table(self._path, pd.concat([self._rows(), rows]).drop_duplicates(), tables.DISMISSALS)

    def for_files(self, content_hashes: pd.Series) -> pd.DataFrame:
        """Under the hashes of the files that hold their pictures today."""
        rows = self._rows()
        if rows.empty:
            return rows
        picture_of = Pictures(self.state).picture_of()
        files = pd.DataFrame({"content_hash": content_hashes.unique()})
        files["picture"] = [picture_of.get(name, name) for name in files.content_hash]
        rows["picture"] = [picture_of.get(name, name) for name in rows.pop("content_hash")]
        return rows.merge(files)[tables.DISMISSALS.names]

    @property
    def _path(self) -> Path:
        return self.state.folder / "dismissed_suspects.parquet"

    def _rows(self) -> pd.DataFrame:
        table = tables.read_state_table(self._path) if self._path.exists() else tables.DISMISSALS.empty_table()
        return table.to_pandas()
