"""A dataset's decisions, the bundles that have been in service, and the link to the present one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from detection_assets.errors import DamagedError, UserError
from detection_assets.release.bundle import Bundle
from detection_assets.release.format_1 import check_files, is_format_1
from detection_assets.release.model import now
from detection_assets.settings.card import Calibration
from detection_assets.state.folder import State
from detection_assets.store import tables
from detection_assets.store.atomic import DRAFT_PREFIX, discard, discard_drafts, publishing, withdraw
from detection_assets.store.cache import Cache
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.seals import MANIFEST, list_files, seal, verify

logger = logging.getLogger(__name__)

# `updated` gives the champion's weights new thresholds or ids.
Decision = Literal["promoted", "rejected", "updated", "rolled_back"]


class Release(NamedTuple):
    """A row of the `releases` view."""

    model: str
    version: str
    created_at: datetime
    decision: Decision
    reason: str
    floors: str | None = None  # a fingerprint of the checks that rejected it, if it never got to a comparison
    bundle: str | None = None  # the folder under `releases/` that it puts in service


@dataclass
class Reign:
    """One version's time as champion."""

    release: Release  # its latest
    seen_off: int = 0  # the challengers that were compared with it, and lost


def bundle_name(model: str, version: str, calibration: Calibration) -> str:
    return f"{model}-{version}-{fingerprint(calibration)[:6]}"


class Registry:
    """The list of decisions is the truth. The link follows it, and is mended whenever it does not."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.link = state.store.root / "champions" / state.dataset
        self.bundles = state.store.root / "releases" / state.dataset
        self.file = state.folder / "releases.parquet"

    def releases(self) -> list[Release]:
        if not self.file.exists() and self.link.exists():
            raise DamagedError(
                f"{self.file} is missing, though {self.link} is in service. "
                "Restore it from a backup, or delete that link to go on without a champion."
            )
        rows = tables.read_state_table(self.file).to_pylist() if self.file.exists() else []
        for row in rows:
            if row["decision"] == "promoted":
                row.setdefault("bundle", f"{row['model']}-{row['version']}")  # as format 1 named it
        return [Release(**row) for row in rows]

    def reigns(self) -> list[Reign]:
        """Those that have not been rolled back, the champion's last."""
        standing: list[Reign] = []
        for release in self.releases():
            if release.decision == "promoted":
                standing.append(Reign(release))
            elif release.decision == "updated":
                standing[-1].release = release
            elif release.decision == "rolled_back":
                standing.pop()
            elif standing and not release.floors:
                standing[-1].seen_off += 1
        return standing

    def lineage(self) -> list[Release]:
        return [reign.release for reign in self.reigns()]

    def champion(self) -> Release | None:
        return next(reversed(self.lineage()), None)

    def folder(self, release: Release) -> Path:
        assert release.bundle
        return self.bundles / release.bundle

    def open(self, release: Release) -> Bundle:
        """A release's bundle, checked file by file. A damaged one is mended, if an intact copy can be found."""
        try:
            return _checked(self.folder(release))
        except DamagedError as error:
            if not (copy := self._spare_copy(release)):
                raise DamagedError(
                    f"The release of {release.model} {release.version} cannot be used: {error}. Restore "
                    f"{self.folder(release)} from a backup. If it is the champion, "
                    f"`detection-assets rollback {self.state.dataset}` takes it out of service."
                ) from None
            logger.warning(f"{error}, so the release is copied again from {copy.folder}")
        with self.state.locked("releases"):
            self.keep(release, copy, copy.calibration)
        return _checked(self.folder(release))

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """Hold the registry while decisions are made."""
        with self.state.locked("releases"):
            discard_drafts(self.bundles)
            self.relink()
            yield

    def keep(self, release: Release, bundle: Bundle, calibration: Calibration) -> None:
        """Copy a bundle to where nothing is pruned, before its release is recorded."""
        with publishing(self.folder(release)) as draft:
            bundle.copy_to(draft, calibration)
            seal(draft)
            withdraw(self.folder(release))

    def record(self, decisions: list[Release]) -> None:
        if decisions:
            tables.write_table(self.file, tables.from_rows(self.releases() + decisions, tables.RELEASES))
            self.relink()

    def rollback(self) -> Release | None:
        """Put the previous champion back in service, and return it. A damaged champion goes even if there is none."""
        with self.deciding():
            lineage = self.lineage()
            if len(lineage) > 1:
                previous = lineage[-2]
                self.open(previous)
                reason = f"rolled back to {previous.model} {previous.version}"
            elif lineage and not self.is_intact(lineage[-1]):
                previous = None
                reason = "its release was damaged, and there is no earlier champion"
            else:
                raise UserError(f"{self.state.dataset} has no earlier champion to roll back to.")
            self.record([Release(lineage[-1].model, lineage[-1].version, now(), "rolled_back", reason)])
        return previous

    def is_intact(self, release: Release) -> bool:
        with suppress(DamagedError):
            return bool(self.open(release))
        return False

    def _spare_copy(self, release: Release) -> Bundle | None:
        """The same bundle among the exports, or where unzipping has turned the link into a folder."""
        exports = Cache(self.state.store, self.state.dataset).home().glob("*/export/[!.]*/")
        for folder in [*exports, self.link]:
            with suppress(DamagedError):
                copy = _checked(folder)
                names = [
                    bundle_name(release.model, copy.model.version, copy.calibration),
                    f"{release.model}-{copy.model.version}" if is_format_1(folder) else None,
                ]
                if release.bundle in names:
                    return copy
        return None

    def relink(self) -> None:
        """Point the link at the champion, whatever stands in its place."""
        champion = self.champion()
        if not champion:
            withdraw(self.link)
            return
        target = os.path.relpath(self.folder(champion), self.link.parent)
        if self.link.is_symlink() and os.readlink(self.link) == target:
            return
        self.link.parent.mkdir(exist_ok=True)
        draft = self.link.with_name(DRAFT_PREFIX + self.state.dataset)
        discard(draft)
        draft.symlink_to(target, target_is_directory=True)
        if self.link.is_dir() and not self.link.is_symlink():  # `zip -r` and `cp -L` copy what a link points at
            self.is_intact(champion)  # which mends it from that copy, if that is the only intact one
            withdraw(self.link)
        draft.replace(self.link)


def _checked(folder: Path) -> Bundle:
    if not (folder / MANIFEST).exists() and is_format_1(folder):
        check_files(folder)
        return Bundle.open(folder, list_files(folder))
    return Bundle.open(folder, verify(folder, thorough=True))
