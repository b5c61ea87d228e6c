"""One dataset's artifacts: each is checked when it is read, and made again if it is damaged."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from detection_assets.errors import DamagedError, Outdated, UserError
from detection_assets.store.atomic import (
    discard,
    discard_drafts,
    explaining_full_disk,
    publishing,
    subfolders,
    withdraw,
    write_text,
)
from detection_assets.store.files import HashedFile, unchanged
from detection_assets.store.root import Store
from detection_assets.store.seals import Manifest, read_manifest, seal, verify
from detection_assets.store.stage import FACTS_FILE, Artifact, Facts, FactsT, Placement, Stage, Workspace, parts_of

logger = logging.getLogger(__name__)

POINTER = "CURRENT"
SPARE_VERSIONS = 2  # kept beside those in use, so that undoing an edit or an override costs nothing


@dataclass(frozen=True)
class Cache:
    """Names are those of assets within the dataset, such as `splits` and `grid/model`."""

    store: Store
    dataset: str
    part: str = ""  # the folder of one source among several, whose memos are its own

    @property
    def memos(self) -> Path:
        return self.store.root / "cache" / self.dataset / self.part

    @property
    def mirror(self) -> Path:
        """For the copies of objects in buckets, which a dataset's sources share."""
        return self.store.root / "cache" / self.dataset / "buckets"

    def home(self, name: str = "") -> Path:
        return self.store.root / "artifacts" / self.dataset / name

    def build(
        self, name: str, stage: Stage[FactsT], placement: Placement | None = None, *, force: bool = False
    ) -> Artifact[FactsT]:
        """Make the stage's artifact current. The stage runs only if there is no intact one, or with `force`."""
        self.store.claim()
        home = self.home(name)
        folder = home / stage.key
        if self.store.read_only:
            with suppress(DamagedError):
                if self._pointer(name) == folder:
                    return self._open(name, folder, stage.facts_type())
            raise Outdated
        with explaining_full_disk(self.store.root):
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / ".lock"):
                artifact = None if force else self._intact(name, folder, stage.facts_type())
                artifact = artifact or self._run(name, folder, stage, placement or Placement())
                self.make_current(artifact)
        return artifact

    def make_current(self, artifact: Artifact) -> None:
        if self._pointer(artifact.name) != artifact.folder:
            self.store.require_writable()
            write_text(self.home(artifact.name) / POINTER, artifact.key)

    def intact_artifacts(self, name: str, facts_type: type[Any] = Facts) -> Iterator[Artifact[Any]]:
        """All of an asset's that are kept, the current one first."""
        current = self._pointer(name)
        for folder in sorted(subfolders(self.home(name)), key=lambda folder: folder != current):
            with suppress(DamagedError):
                yield self._open(name, folder, facts_type)

    def being_built(self) -> Iterator[str]:
        locks = [lock for pattern in ("*/.lock", "*/*/.lock") for lock in self.home().glob(pattern)]
        return (lock.parent.relative_to(self.home()).as_posix() for lock in locks if is_held(lock))

    def holds(self, name: str, stage: Stage[FactsT]) -> bool:
        return (self.home(name) / stage.key).is_dir()

    def was_built(self, name: str) -> bool:
        """Whether the asset has ever been materialised, whatever has become of its artifact."""
        return (self.home(name) / POINTER).exists()

    def current(self, name: str, facts_type: type[FactsT]) -> Artifact[FactsT]:
        """The artifact that was last built. Raises `DamagedError` if it is not intact."""
        asset = f"{self.dataset}/{name}"
        if not self.was_built(name):
            raise UserError(
                f"{asset} has not been materialised in {self.store.root}. Select it with its parents: '*{asset}'."
            )
        return self._open(name, self._pointer(name), facts_type)

    def _open(self, name: str, folder: Path, facts_type: type[FactsT]) -> Artifact[FactsT]:
        """One of an asset's artifacts, for reading. A store of format 1 has no manifests until it is written to."""
        try:
            manifest = Manifest(files={}) if self.store.format() == 1 else verify(folder)
            return Artifact(name, folder, _read_facts(folder, facts_type), manifest)
        except DamagedError as error:
            raise DamagedError(f"{error}. Materialise '*{self.dataset}/{name}' to make it again.") from None

    def forget(self, name: str) -> None:
        """Leave an asset without a current artifact."""
        if self.was_built(name):
            self.store.require_writable()
            discard(self.home(name) / POINTER)

    def prune(self) -> int:
        """Remove all but the current artifacts, their ancestors and a few spares. Returns how many went."""
        pointers = [path for pattern in (f"*/{POINTER}", f"*/*/{POINTER}") for path in self.home().glob(pattern)]
        names = [pointer.parent.relative_to(self.home()).as_posix() for pointer in pointers]
        in_use: set[Path] = set()
        unvisited = list(map(self._pointer, names))
        while unvisited:
            folder = unvisited.pop()
            if folder not in in_use:
                in_use.add(folder)
                with suppress(DamagedError):
                    unvisited += map(self.home, read_manifest(folder).parents)
        removed = 0
        for name in names:
            with FileLock(self.home(name) / ".lock"):
                unused = [folder for folder in subfolders(self.home(name)) if folder not in in_use]
                unused.sort(key=lambda folder: folder.stat().st_mtime_ns)
                for folder in unused[:-SPARE_VERSIONS]:
                    withdraw(folder)
                    removed += 1
        return removed

    def _pointer(self, name: str) -> Path:
        """The folder that `CURRENT` names. A missing or damaged pointer gives one that does not exist."""
        pointer = self.home(name) / POINTER
        key = pointer.read_bytes() if pointer.is_file() else b""
        return pointer.with_name(key.decode() if key.replace(b"-", b"").isalnum() else "none")

    def _intact(self, name: str, folder: Path, facts_type: type[FactsT]) -> Artifact[FactsT] | None:
        if not folder.exists():
            return None
        try:
            manifest = verify(folder)
            return Artifact(name, folder, _read_facts(folder, facts_type), manifest)
        except DamagedError as error:
            logger.warning(f"{error}, so {self.dataset}/{name} is made again")
            return None

    def _run(self, name: str, folder: Path, stage: Stage[FactsT], placement: Placement) -> Artifact[FactsT]:
        checkpoints = self.store.root / "checkpoints" / self.dataset / name
        discard_drafts(folder.parent)
        with publishing(folder) as draft:
            draft.mkdir()
            files = list(parts_of(stage, HashedFile))
            with unchanged([file.path for file in files], [file.content_hash for file in files]):
                facts = stage.run(Workspace(draft, self.memos, checkpoints / folder.name, placement))
            (draft / FACTS_FILE).write_text(facts.model_dump_json(indent=1), encoding="utf-8")
            manifest = seal(draft, [parent.address for parent in parts_of(stage, Artifact)])
            withdraw(folder)
        discard(checkpoints)
        pa.default_memory_pool().release_unused()  # or the next stage's memory would come on top
        # Read back, so that a first run passes on exactly what later ones will.
        return Artifact(name, folder, _read_facts(folder, stage.facts_type()), manifest, reused=False)


class PublicCache(Cache):
    """The datasets that are not the user's own. Any dataset may use them."""

    @property
    def memos(self) -> Path:
        return self.store.root / "downloads"


def is_held(lock: Path) -> bool:
    """Whether a process holds a file lock at this moment."""
    if not lock.exists():
        return False
    try:
        with FileLock(lock, blocking=False):
            return False
    except Timeout:
        return True


def _read_facts(folder: Path, facts_type: type[FactsT]) -> FactsT:
    try:
        return facts_type.model_validate_json((folder / FACTS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise DamagedError(f"{folder / FACTS_FILE} is missing or damaged") from None
