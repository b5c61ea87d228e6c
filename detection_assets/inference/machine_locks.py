"""Locks that every account on a machine shares, and that the system frees if their holder dies.

Each is a folder, which anyone can open. filelock refuses a file that belongs to another account.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.2


@contextmanager
def first_free(names: list[str], on_wait: Callable[[], None]) -> Iterator[int]:
    """Hold the first of the named locks to come free, and yield its position."""
    if not (taken := _take_one(names)):
        on_wait()
    while not taken:
        time.sleep(_POLL_SECONDS)
        taken = _take_one(names)
    index, descriptor = taken
    try:
        yield index
    finally:
        os.close(descriptor)


def _take_one(names: list[str]) -> tuple[int, int] | None:
    """Its position, and the descriptor that holds it."""
    for index, name in enumerate(names):
        folder = Path(tempfile.gettempdir(), f"detection-assets-{name}")
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o755)  # whatever the umask
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
            return index, descriptor
    return None
