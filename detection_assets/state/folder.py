"""One dataset's `state` folder, and the locks that guard it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from detection_assets.errors import DamagedError
from detection_assets.store.atomic import explaining_full_disk, write_text
from detection_assets.store.cache import is_held
from detection_assets.store.root import Store

logger = logging.getLogger(__name__)

ACCEPTED_FILE = "accepted.json"  # the census of the last version that passed its audit

Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class State:
    store: Store
    dataset: str

    @property
    def folder(self) -> Path:
        return self.store.root / "state" / self.dataset

    @contextmanager
    def locked(self, name: Literal["run", "memory", "releases"]) -> Iterator[None]:
        """Hold a file lock, which the system frees if the process dies. A thread may take one that it holds.

        `run` is held for a whole run. `releases` is apart from `memory`, so that a rollback never waits for ingest.
        """
        if self.store.read_only:
            yield
            return
        self.store.claim()
        lock = FileLock(self.folder / f"{name}.lock", is_singleton=True)
        with explaining_full_disk(self.store.root):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                if name == "run":
                    logger.info(f"Waiting for another run of {self.dataset} to end")
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def is_running(self) -> bool:
        return is_held(self.folder / "run.lock")

    def read(self, name: str, record_type: type[Record]) -> Record | None:
        path = self.folder / name
        try:
            return record_type.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError:
            raise DamagedError(f"{path} is damaged, and cannot be made again. Restore it from a backup.") from None

    def write(self, name: str, record: BaseModel) -> None:
        text = record.model_dump_json(indent=1)
        path = self.folder / name
        with self.locked("memory"):
            if not (path.exists() and path.read_bytes() == text.encode()):
                self.store.require_writable()
                write_text(path, text)
