"""Garbage collection, for the entry points, which own their process."""

import atexit
import gc


def collect_rarely() -> None:
    """Imports and label files make millions of objects, and few of them are garbage.

    Python's last collections, which take one to two seconds once PyTorch or Dagster is imported, are skipped.
    """
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
