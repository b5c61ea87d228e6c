"""The images and labels that each version was made from, so that `diff` can say what has changed since."""

from dataclasses import dataclass

from pydantic import BaseModel

from detection_assets.datasets.changes import Snapshot
from detection_assets.stages.subsets import SplitDataset
from detection_assets.state.folder import State
from detection_assets.store import tables
from detection_assets.store.atomic import publishing
from detection_assets.store.files import HashedFile
from detection_assets.store.fingerprints import fingerprint


class _Record(BaseModel):
    snapshot: str  # its folder, which versions share


@dataclass(frozen=True)
class Snapshots:
    state: State

    def keep(self, version: str, data: SplitDataset) -> None:
        """A version's first snapshot stands."""
        with self.state.locked("memory"):
            if self.name_of(version) or self.state.store.read_only:
                return
            dataset = data.stream(self.state.folder)
            name = fingerprint([fingerprint(*Snapshot.of(part)) for part in dataset.parts()])
            if not (folder := self.state.folder / "snapshots" / name).exists():
                with publishing(folder) as draft:
                    images = dataset.images.dropna(subset="split")
                    labels = (Snapshot.of(part).labels for part in dataset.parts())
                    tables.write_table(draft / "images.parquet", images, tables.SNAPSHOT_IMAGES)
                    tables.write_frames(draft / "labels.parquet", labels, tables.SNAPSHOT_LABELS)
            self.state.write(f"snapshots/{version}.json", _Record(snapshot=name))

    def name_of(self, version: str) -> str | None:
        """None for a version of a release that kept none."""
        record = self.state.read(f"snapshots/{version}.json", _Record)
        return record.snapshot if record else None

    def files(self, version: str) -> list[HashedFile] | None:
        if not (name := self.name_of(version)):
            return None
        return [HashedFile.of(self.state.folder / "snapshots" / name / f"{part}.parquet") for part in Snapshot._fields]
