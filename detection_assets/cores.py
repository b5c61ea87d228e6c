"""Sharing the machine's processor."""

import os
from functools import cache

_SPINS = 3000


@cache
def usable_cores() -> int:
    """Those that this process may run on, within its container's quota."""
    import joblib  # it takes a twentieth of a second

    return joblib.cpu_count()


def limit_spinning() -> None:
    """Have PyTorch's idle threads sleep soon. It reads this when it is imported.

    By default they spin for milliseconds, and on a busy machine they take the time of the thread that they wait for.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
