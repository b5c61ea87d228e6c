"""Writes that are seen whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_PREFIX = ".draft-"


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yield a free path beside `target`. The file or folder made there becomes `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{DRAFT_PREFIX}{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        yield draft
        for path in draft.rglob("*") if draft.is_dir() else [draft]:
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())  # or a power cut could leave the new name on empty files
        draft.replace(target)
    finally:
        discard(draft)


def write_text(target: Path, text: str) -> None:
    with publishing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def copy_file(source: Path, target: Path) -> None:
    with publishing(target) as draft:
        shutil.copyfile(source, draft)


def discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
