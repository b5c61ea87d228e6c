"""A dataset's decisions, and the link to the bundle in service."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow.parquet as pq
from filelock import FileLock

from detection_assets.errors import UserError
from detection_assets.store import tables
from detection_assets.store.artifacts import Store
from detection_assets.store.atomic import DRAFT_PREFIX, discard, publishing


class Release(NamedTuple):
    """A row of the `releases` view."""

    model: str
    version: str
    created_at: datetime
    decision: Literal["promoted", "rejected", "rolled_back"]
    reason: str
    floors: str | None = None  # a fingerprint of the floors, if it was they that rejected it


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


class Registry:
    """The list of decisions is the truth. The link follows it, and is mended if a crash came between the two."""

    def __init__(self, store: Store, dataset: str) -> None:
        self.dataset = dataset
        self.link = store.root / "champions" / dataset
        self._file = store.root / "state" / dataset / "releases.parquet"
        self._bundles = store.root / "releases" / dataset

    def releases(self) -> list[Release]:
        return [Release(**row) for row in pq.ParquetFile(self._file).read().to_pylist()] if self._file.exists() else []

    def lineage(self) -> list[Release]:
        """The promotions that have not been rolled back, the champion's last."""
        standing: list[Release] = []
        for release in self.releases():
            if release.decision == "promoted":
                standing.append(release)
            elif release.decision == "rolled_back":
                standing.pop()
        return standing

    def champion(self) -> Release | None:
        return next(reversed(self.lineage()), None)

    def bundle(self, release: Release) -> Path:
        return self._bundles / f"{release.model}-{release.version}"

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """Hold the registry while decisions are made, then point the link at the champion."""
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._file.with_suffix(".lock")):
            for abandoned in self._bundles.glob(f"{DRAFT_PREFIX}*"):
                discard(abandoned)
            yield
            if champion := self.champion():
                self.link.parent.mkdir(exist_ok=True)
                draft = self.link.with_name(DRAFT_PREFIX + self.dataset)
                discard(draft)
                draft.symlink_to(os.path.relpath(self.bundle(champion), self.link.parent), target_is_directory=True)
                draft.replace(self.link)

    def keep(self, release: Release, export: Path) -> None:
        """Copy a bundle to where nothing is pruned."""
        if not self.bundle(release).exists():
            with publishing(self.bundle(release)) as draft:
                shutil.copytree(export, draft)

    def record(self, decisions: list[Release]) -> None:
        tables.write_table(self._file, tables.from_rows(self.releases() + decisions, tables.RELEASES))

    def rollback(self) -> Release:
        """Put the previous champion back in service, and return it."""
        with self.deciding():
            lineage = self.lineage()
            if len(lineage) < 2:
                raise UserError(f"{self.dataset} has no earlier champion to roll back to.")
            previous, current = lineage[-2:]
            reason = f"rolled back to {previous.model} {previous.version}"
            self.record([Release(current.model, current.version, now(), "rolled_back", reason)])
        return previous
