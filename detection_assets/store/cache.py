"""Work on single files, remembered so that a growing dataset pays only for what is new."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from detection_assets.errors import UserError
from detection_assets.store.fingerprints import file_hash
from detection_assets.store.tables import write_table

Item = TypeVar("Item")
Result = TypeVar("Result")

# A file changed this recently could change again within one tick of its file system's clock.
_SETTLED_NANOSECONDS = 2_000_000_000
_QUICK_SECONDS = 0.0003


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on every core, for work that releases the GIL, as decoding and hashing do.

    It stays in this thread for as long as the items are so quick that trading the GIL would double their cost.
    """
    results: list[Result] = []
    started = time.perf_counter()
    while len(results) < len(items) and time.perf_counter() - started < 0.02 + _QUICK_SECONDS * len(results):
        results.append(work(items[len(results)]))
    pieces = [items[start : start + 4] for start in range(len(results), len(items), 4)]
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return results + [result for done in pool.map(lambda piece: list(map(work, piece)), pieces) for result in done]


def cached(cache: Path, paths: Mapping[str, str], work: Callable[[str], Any]) -> tuple[dict[str, Any], int]:
    """`work(path)` for each key of `paths`, and how many were not in `cache`, which keeps just these keys."""
    known: dict[str, Any] = {}
    if cache.exists():
        table = pq.ParquetFile(cache).read()
        known = dict(zip(table["key"].to_pylist(), table["value"].to_pylist(), strict=True))
    new = [key for key in paths if key not in known]
    known.update(zip(new, in_threads(work, [paths[key] for key in new]), strict=True))
    results = {key: known[key] for key in paths}
    if new:
        write_table(cache, pa.table({"key": list(results), "value": list(results.values())}))
    return results, len(new)


def content_hashes(cache: Path, paths: Iterable[str]) -> list[str]:
    """Each file's hash, read again whenever its inode, size, modification or change time differs."""
    now = time.time_ns()

    def identity(path: str) -> str:
        status = os.stat(path)
        unsettled = now if now - status.st_ctime_ns < _SETTLED_NANOSECONDS else ""
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {unsettled} {path}"

    try:
        return list(cached(cache, {identity(path): path for path in paths}, file_hash)[0].values())
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
