"""For the entry points, which own their process."""

import atexit
import gc


def exit_quickly() -> None:
    """Skip Python's last garbage collections, which take one to two seconds once PyTorch or Dagster is imported."""
    atexit.register(gc.freeze)
