"""Files that come with the hash of their content, and are checked against it when they are read."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from detection_assets.errors import TransientError
from detection_assets.store.memos import Memo, in_threads

_HASH_LENGTH = 32
# A file changed this recently could change again within one tick of its file system's clock.
_SETTLED_NANOSECONDS = 2_000_000_000


@dataclass(frozen=True)
class HashedFile:
    """It enters a key by its content alone, so moving it reruns nothing."""

    path: str
    content_hash: str

    @classmethod
    def of(cls, path: str | Path) -> Self:
        with reading(path):
            return cls(str(path), file_hash(str(path)))

    def identity(self) -> str:
        return self.content_hash

    def read_bytes(self) -> bytes:
        with reading(self.path), open(self.path, "rb", buffering=0) as file:
            content = file.read()
        if hashlib.sha256(content).hexdigest()[:_HASH_LENGTH] != self.content_hash:
            raise _changed(self.path)
        return content


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """The system's refusal to read says nothing of a file's content, so no result may rest on it."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # a decoder's complaint
            raise
        raise TransientError(f"{error.filename or path} cannot be read: {error.strerror}.") from None


@contextmanager
def unchanged(paths: Sequence[str], hashes: Iterable[str]) -> Iterator[None]:
    """Fail unless the files have these hashes throughout the block, for code that opens them by path."""

    def check_all() -> None:
        for path, listed, present in zip(paths, hashes, in_threads(_hash_now, paths), strict=True):
            if present != listed:
                raise _changed(path)
        for row in np.flatnonzero(_stamps(paths) != stamps).tolist():
            raise _changed(paths[row])

    stamps = _stamps(paths)
    try:
        yield
    except Exception:
        check_all()  # a change is the likelier cause
        raise
    check_all()


def file_hash(path: str) -> str:
    """A process reads a file once, for as long as its inode, size and times stay the same."""
    return _remembered_hash(path, _settled_stamp(path, time.time_ns()))


def content_hashes(memo: Path, paths: Sequence[str]) -> list[str]:
    """Each file's hash, remembered in `memo` between processes by the same rule."""

    def keys() -> Iterator[str]:
        now = time.time_ns()
        with reading("a file"):
            yield from (f"{_settled_stamp(path, now)} {path}" for path in paths)

    return Memo(memo, str).results(lambda rows: in_threads(_hash_now, [paths[row] for row in rows]), keys())


def _changed(path: str) -> TransientError:
    return TransientError(f"{path} has changed since it was listed. Run again, from the dataset's `files` asset.")


def _stamps(paths: Sequence[str]) -> np.ndarray:
    """A number for each file, which changes with it."""
    with reading("a file"):
        return np.fromiter((hash(_stamp(os.stat(path))) for path in paths), np.int64)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _settled_stamp(path: str, now: int) -> str:
    """A stamp that no later call repeats, unless the file has been still for a while."""
    status = os.stat(path)
    return str(_stamp(status)) if now - status.st_ctime_ns >= _SETTLED_NANOSECONDS else f"unsettled {now}"


@lru_cache(maxsize=4096)
def _remembered_hash(path: str, stamp: str) -> str:
    return _read_hash(path)


def _hash_now(path: str) -> str:
    with reading(path):
        return _read_hash(path)


def _read_hash(path: str) -> str:
    digest = hashlib.sha256()
    descriptor = os.open(path, os.O_RDONLY)  # a file object would double the cost of a small file
    try:
        while chunk := os.read(descriptor, 1 << 16):
            digest.update(chunk)
    finally:
        os.close(descriptor)
    return digest.hexdigest()[:_HASH_LENGTH]
