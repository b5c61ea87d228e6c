"""Keeping in a temporary file what may be too large for memory."""

import copy
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from detection_assets.store.memos import Batches


class _Scratch:
    """It has no name, so nothing is left if the process is killed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: Any) -> int:
        """Returns where it starts."""
        start = self._file.tell()
        self._file.write(content)
        self._file.flush()
        return start

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start)


class Records(Sequence[bytes]):
    """A list of `count` byte strings, which come in any order."""

    def __init__(self, batches: Batches[bytes], count: int, folder: Path) -> None:
        self._scratch = _Scratch(folder)
        self._starts = np.zeros(count, np.int64)
        self.sizes = np.zeros(count, np.int64)
        for rows, records in batches:
            sizes = self.sizes[rows] = np.fromiter(map(len, records), np.int64)
            self._starts[rows] = self._scratch.append(b"".join(records)) + sizes.cumsum() - sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return list(map(self._scratch.read, self._starts[rows].tolist(), self.sizes[rows].tolist()))
        return self._scratch.read(self._starts[rows], self.sizes[rows])

    def take(self, rows: np.ndarray) -> Self:
        taken = copy.copy(self)
        taken._starts = self._starts[rows]
        taken.sizes = self.sizes[rows]
        return taken


class Regrouping:
    """Rows go in with a part's number each, and come out a part at a time, in the order in which they went in."""

    def __init__(self, schema: pa.Schema, folder: Path) -> None:
        self._schema = schema
        self._scratch = _Scratch(folder)
        self._places: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def add(self, table: pa.Table | pa.RecordBatch, parts: np.ndarray) -> None:
        ordered = pa.table(table).take(parts.argsort(kind="stable"))
        numbers, counts = np.unique(parts, return_counts=True)
        for number, start, count in zip(numbers.tolist(), counts.cumsum() - counts, counts, strict=True):
            for batch in ordered.slice(start, count).to_batches():
                content = batch.serialize()
                self._places[number].append((self._scratch.append(content), content.size))

    def part(self, number: int) -> pa.Table:
        contents = (pa.py_buffer(self._scratch.read(*place)) for place in self._places.get(number, ()))
        batches = [pa.ipc.read_record_batch(content, self._schema) for content in contents]
        return pa.Table.from_batches(batches, self._schema)

    def __iter__(self) -> Iterator[pa.Table]:
        return map(self.part, sorted(self._places))
