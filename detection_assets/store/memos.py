"""Work on single files, remembered so that a growing dataset pays only for what is new."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from detection_assets.bars import bar
from detection_assets.cores import usable_cores
from detection_assets.store.atomic import read_checked, write_checked

Item = TypeVar("Item")
Result = TypeVar("Result")

_QUICK_SECONDS = 0.0003


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on every core, for work that releases the GIL, as decoding and hashing do.

    It stays in this thread for as long as the items are so quick that trading the GIL would double their cost.
    """
    results: list[Result] = []
    started = time.perf_counter()
    while len(results) < len(items) and time.perf_counter() - started < 0.02 + _QUICK_SECONDS * len(results):
        results.append(work(items[len(results)]))
    if len(results) == len(items):
        return results
    size = min(4, math.ceil((len(items) - len(results)) / usable_cores()))
    pieces = [items[start : start + size] for start in range(len(results), len(items), size)]
    with ThreadPoolExecutor(min(16, usable_cores())) as pool, bar("Reading files", len(items)) as update:
        for done in pool.map(lambda piece: list(map(work, piece)), pieces):
            results += done
            update(len(results))
    return results


@dataclass
class Memo(Generic[Result]):
    """Results by key, in one file. A key must hold all that its result depends on, as a content hash does."""

    path: Path
    result_type: type[Result]
    misses: int = 0  # how many results this object has had to compute

    def map(self, work: Callable[[Item], Result], items: Mapping[str, Item]) -> dict[str, Result]:
        """`work(item)` by key. Afterwards the file holds just these keys."""
        return self.map_batch(lambda batch: in_threads(work, batch), items)

    def map_batch(self, work: Callable[[list[Item]], list[Result]], items: Mapping[str, Item]) -> dict[str, Result]:
        """The same, where `work` takes all the new items at once."""
        known = self._read()
        missing = [key for key in items if key not in known]
        if missing:
            known.update(zip(missing, work([items[key] for key in missing]), strict=True))
            self.misses += len(missing)
        results = {key: known[key] for key in items}
        if missing:
            write_checked(self.path, msgspec.msgpack.encode(results))
        return results

    def _read(self) -> dict[str, Result]:
        """Empty if the file is missing, damaged, or holds results of another shape."""
        with suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(read_checked(self.path) or b"", type=dict[str, self.result_type])  # type: ignore[name-defined]
        return {}
