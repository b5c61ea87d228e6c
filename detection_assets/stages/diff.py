"""What changed between two versions."""

from dataclasses import dataclass

from detection_assets.datasets.changes import Snapshot, changes
from detection_assets.datasets.splits import connected_components
from detection_assets.evaluation.diff import AccuracyDiff, DataDiff, Diff
from detection_assets.stages.evaluation import Predictions
from detection_assets.stages.subsets import SplitDataset, Subset
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.stage import Stage, Workspace


@dataclass(frozen=True)
class Side:
    data: list[HashedFile] | SplitDataset | None  # a snapshot's files, or today's data; None if none was kept
    predictions: Predictions | None  # on today's val; None if its weights have gone

    def snapshot(self) -> Snapshot:
        if isinstance(self.data, SplitDataset):
            return Snapshot.of(self.data.load())
        return Snapshot(
            *(tables.read_state_table(file.path, file.read_bytes()).to_pandas() for file in self.data or ())
        )


@dataclass(frozen=True)
class DiffVersions(Stage[Diff]):
    old: Side
    new: Side
    val: Subset
    links: HashedFile | None  # a table of `LINKS`

    def run(self, work: Workspace) -> Diff:
        return Diff(data=self._data(), accuracy=self._accuracy())

    def _data(self) -> DataDiff | None:
        if not (self.old.data and self.new.data):
            return None
        if self.old.data == self.new.data:
            return DataDiff(images=[], labels=[])
        links = tables.read_state_rows(self.links.path, self.links.read_bytes()) if self.links else []
        return DataDiff.of(changes(self.old.snapshot(), self.new.snapshot(), connected_components(links)))

    def _accuracy(self) -> AccuracyDiff | None:
        old = self.old.predictions
        new = self.new.predictions
        if not (old and new and (val := old.covered(new.covered(self.val.load()))).has_scored_objects):
            return None
        return AccuracyDiff.of(old.eval_set(val), new.eval_set(val))
