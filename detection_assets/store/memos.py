"""Work on single files, remembered so that a growing dataset pays only for what is new."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from hashlib import blake2s
from itertools import compress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import numpy as np

from detection_assets.bars import bar
from detection_assets.cores import usable_cores
from detection_assets.store.atomic import discard, read_checked, write_checked

Item = TypeVar("Item")
Result = TypeVar("Result")
Batches = Iterator[tuple[np.ndarray, list[Result]]]  # positions among the keys, and their results

_QUICK_SECONDS = 0.0003
_PART_SIZE = 8192  # results
_KEY_TYPE = "S16"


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
    """Results by key, in a folder of parts. A key must hold all that its result depends on, as a content hash does.

    New results go into new parts, and parts are read one at a time, so a large memo costs little to add to or to hold.
    Each call names all the keys that are still wanted, and the others are dropped in time.
    """

    folder: Path
    result_type: type[Result]
    misses: int = 0  # how many results this object has had to compute

    def map(self, work: Callable[[Item], Result], items: Mapping[str, Item]) -> dict[str, Result]:
        """`work(item)` by key."""
        return self.map_batch(lambda batch: in_threads(work, batch), items)

    def map_batch(self, work: Callable[[list[Item]], list[Result]], items: Mapping[str, Item]) -> dict[str, Result]:
        """The same, where `work` takes many new items at once."""
        values = list(items.values())
        return dict(zip(items, self.results(lambda rows: work([values[row] for row in rows]), items), strict=True))

    def results(self, work: Callable[[list[int]], list[Result]], keys: Iterable[str]) -> list[Result]:
        """For distinct keys, in their order. `work` takes the positions of some new ones."""
        index = _Index(keys)
        ordered = np.empty(len(index.keys), object)
        for rows, results in self._batches(work, index):
            ordered[rows] = np.fromiter(results, object, len(rows))
        return ordered.tolist()

    def batches(self, work: Callable[[list[int]], list[Result]], keys: Iterable[str]) -> Batches[Result]:
        """The same a part at a time, in no order."""
        return self._batches(work, _Index(keys))

    def _batches(self, work: Callable[[list[int]], list[Result]], index: "_Index") -> Batches[Result]:
        missing = np.ones(len(index.keys), bool)
        loose = []  # the parts that are small, or mostly unwanted
        for part in sorted(self.folder.glob("[!.]*")):
            rows, results = self._read(part, index, missing)
            missing[rows] = False
            if len(rows) < _PART_SIZE // 2:
                loose.append((part, rows))
            yield rows, results
        new = np.flatnonzero(missing)
        if len(new):
            self._merge(loose, index)
        with bar("Processing", len(new)) if len(new) > _PART_SIZE else nullcontext(lambda _: None) as update:
            for start in range(0, len(new), _PART_SIZE):
                rows = new[start : start + _PART_SIZE]
                results = work(rows.tolist())
                self.misses += len(rows)
                self._write(index.keys[rows], results)
                update(start + len(rows))
                yield rows, results

    def _merge(self, parts: list[tuple[Path, np.ndarray]], index: "_Index") -> None:
        """Rewrite what is wanted of them, at the given positions, as fewer."""
        wanted = np.zeros(len(index.keys), bool)
        rows: list[int] = []
        results: list[Result] = []
        for number, (part, own_rows) in enumerate(parts, 1):
            wanted[own_rows] = True
            more_rows, more_results = self._read(part, index, wanted)
            wanted[own_rows] = False
            rows += more_rows.tolist()
            results += more_results
            part.unlink(missing_ok=True)
            if len(rows) >= _PART_SIZE // 2 or (rows and number == len(parts)):
                self._write(index.keys[rows], results)
                rows, results = [], []

    def _read(self, part: Path, index: "_Index", wanted: np.ndarray) -> tuple[np.ndarray, list[Result]]:
        """Nothing if it is damaged, holds results of another shape, or has just been merged by another process."""
        try:
            keys, results = msgspec.msgpack.decode(read_checked(part) or b"", type=tuple[bytes, list[self.result_type]])  # type: ignore[name-defined]
        except (msgspec.DecodeError, FileNotFoundError):
            keys, results = b"", []
        rows = index.positions(np.frombuffer(keys, _KEY_TYPE))
        useful = rows >= 0
        useful[useful] = wanted[rows[useful]]
        return rows[useful], list(compress(results, useful.tolist()))

    def _write(self, keys: np.ndarray, results: list[Result]) -> None:
        if self.folder.is_file():
            discard(self.folder)
        write_checked(
            self.folder / blake2s(keys.tobytes(), digest_size=8).hexdigest(),
            msgspec.msgpack.encode((keys.tobytes(), results)),
        )


class _Index:
    """Keys as 16 bytes each, since there can be millions."""

    def __init__(self, keys: Iterable[str]) -> None:
        digests = (blake2s(key.encode(errors="surrogateescape"), digest_size=16).digest() for key in keys)
        self.keys = np.fromiter(digests, _KEY_TYPE)
        numbers = self.keys.view(np.uint64)[::2]  # which sort and search far faster than bytes
        self._order = numbers.argsort()
        self._sorted = numbers[self._order]

    def positions(self, keys: np.ndarray) -> np.ndarray:
        """-1 for one that is not here."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        rows = self._order.take(self._sorted.searchsorted(keys.view(np.uint64)[::2]), mode="clip")
        return np.where(self.keys[rows] == keys, rows, -1)
