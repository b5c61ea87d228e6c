"""Writes that are seen whole or not at all."""

import errno
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detection_assets.errors import TransientError

DRAFT_PREFIX = ".draft-"

_CHECKSUM_BYTES = 4


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yield a free path beside `target`. The file or folder made there becomes `target` on success."""
    draft = target.with_name(f"{DRAFT_PREFIX}{uuid.uuid4().hex[:12]}{target.suffix}")
    with explaining_full_disk(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            for path in draft.rglob("*") if draft.is_dir() else [draft]:
                if path.is_file():
                    with path.open("rb") as file:
                        os.fsync(file.fileno())  # or a power cut could leave the new name on empty files
            draft.replace(target)
        finally:
            discard(draft)


@contextmanager
def explaining_full_disk(folder: Path) -> Iterator[None]:
    """DuckDB, Arrow and `copytree` each wrap the system's error in their own, but all quote its text."""
    try:
        yield
    except Exception as error:
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise TransientError(
            f"The disk is full at {folder}. Nothing that was published is harmed: free some space and run again."
        ) from None


def write_text(target: Path, text: str) -> None:
    with publishing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def copy_file(source: Path, target: Path) -> None:
    with publishing(target) as draft:
        shutil.copyfile(source, draft)


def write_checked(target: Path, content: bytes) -> None:
    """Write a file that starts with its own checksum."""
    with publishing(target) as draft, draft.open("wb") as file:
        file.write(_checksum(content))
        file.write(content)


def read_checked(path: Path) -> bytes | None:
    """What `write_checked` wrote, or None if the file is missing or damaged."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        checksum = file.read(_CHECKSUM_BYTES)
        content = file.read()
    return content if checksum == _checksum(content) else None


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def withdraw(path: Path) -> None:
    """Remove what was published. It is renamed first, so that a kill leaves a draft and never half of it."""
    if os.path.lexists(path):
        discard(path.rename(path.with_name(DRAFT_PREFIX + uuid.uuid4().hex[:12])))


def discard_drafts(folder: Path) -> None:
    """Remove what killed writers left. The caller holds the folder's lock."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        discard(draft)


def subfolders(parent: Path) -> list[Path]:
    """The published folders in `parent`, which may not exist."""
    return sorted(path for path in parent.glob("[!.]*") if path.is_dir())
