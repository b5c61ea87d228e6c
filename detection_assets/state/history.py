"""Each version's metrics as they were first measured, and each champion's report. A file is written once."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from detection_assets.stages.evaluation import Evaluation
from detection_assets.state.folder import State
from detection_assets.store import tables
from detection_assets.store.atomic import copy_file
from detection_assets.store.files import HashedFile


@dataclass(frozen=True)
class History:
    state: State

    @property
    def folder(self) -> Path:
        return self.state.store.root / "history" / self.state.dataset

    def add_metrics(self, model: str, evaluation: Evaluation) -> None:
        provenance = evaluation.model.provenance
        path = self.folder / model / f"{provenance.version}.parquet"
        with self.state.locked("memory"):
            if not path.exists():
                rows = evaluation.table().assign(version=provenance.version, created_at=provenance.created_at)
                tables.write_table(path, rows, tables.METRIC_HISTORY)

    def metrics(self) -> dict[str, list[HashedFile]]:
        """The files, by model."""
        files = defaultdict(list)
        for path in sorted(self.folder.glob("*/[!.]*.parquet")):
            files[path.parent.name].append(HashedFile.of(path))
        return dict(files)

    def versions(self) -> list[tuple[str, str]]:
        """Each model and version that has been measured."""
        return [(path.parent.name, path.stem) for path in sorted(self.folder.glob("*/[!.]*.parquet"))]

    def versions_by_age(self) -> list[tuple[str, str]]:
        """The same, the oldest first."""

        def created_at(key: tuple[str, str]) -> Any:
            return tables.read_state_table(self.folder / key[0] / f"{key[1]}.parquet")["created_at"][0].as_py()

        return sorted(self.versions(), key=created_at)

    def metrics_of(self, model: str, version: str) -> pd.DataFrame | None:
        path = self.folder / model / f"{version}.parquet"
        return tables.read_state_table(path).select(tables.METRICS.names).to_pandas() if path.exists() else None

    def report(self, model: str, version: str) -> Path:
        return self.folder / model / f"{version}.html"

    def add_report(self, model: str, version: str, page: Path) -> None:
        with self.state.locked("releases"):
            if not self.report(model, version).exists():
                copy_file(page, self.report(model, version))
