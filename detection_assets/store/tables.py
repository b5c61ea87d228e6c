"""The schemas of the store's Parquet tables."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from detection_assets.errors import DamagedError
from detection_assets.geometry.boxes import XYXY
from detection_assets.store.atomic import publishing

SPLITS = ("train", "val", "test")

_ROW_GROUP = 1 << 16
_TEXT = pa.string()
_WHOLE = pa.int64()
_REAL = pa.float64()
_FLAG = pa.bool_()
_BOX = dict.fromkeys(XYXY, _REAL)
_TRAITS = {"attributes": pa.list_(_TEXT), "attributes_known": _FLAG, "is_crowd": _FLAG, "is_difficult": _FLAG}
_ORIGIN = {"file": _TEXT, "line": _WHOLE}
_SIZE = {"width": _WHOLE, "height": _WHOLE}

FILES = pa.schema({"path": _TEXT, "role": _TEXT, "content_hash": _TEXT})
LABELLED_IMAGES = pa.schema({"image_id": _TEXT, "path": _TEXT, **_SIZE, "split": _TEXT, **_ORIGIN, "lost": _WHOLE})
LABELS = pa.schema(
    {"image": _WHOLE, "class_name": _TEXT, **_ORIGIN, **_BOX, "relative": _FLAG}
    | {"mask_kind": _TEXT, "mask": _TEXT, "mask_height": _WHOLE, **_TRAITS, "stated_area": _REAL}
    | {"is_brush": _FLAG, "is_ignored": _FLAG}
)
IMAGES = pa.schema(
    {"image_id": _TEXT, "path": _TEXT, **_SIZE, "split": _TEXT, "content_hash": _TEXT}
    | {"source": _TEXT, "corrected_by": _TEXT, "unknown_classes": pa.list_(_TEXT)}
)
INSTANCES = pa.schema(
    {"image_id": _TEXT, "class_name": _TEXT, **_BOX, "area": _REAL, **_TRAITS, "rle": _TEXT, "stated_area": _REAL}
)
OWNED_INSTANCES = pa.schema([*INSTANCES, ("image", _WHOLE)])  # with a position among the images
PROBLEMS = pa.schema({**_ORIGIN, "kind": _TEXT, "action": _TEXT, "message": _TEXT})
ASSIGNMENTS = pa.schema({"image_id": _TEXT, "content_hash": _TEXT, "split": _TEXT})
# Of content hashes. The EXIF `orientation` turns the second into the first.
SIMILAR_PAIRS = pa.schema({"first": _TEXT, "second": _TEXT, "same": _FLAG, "orientation": _WHOLE})
LINKS = pa.schema({"content_hash": _TEXT, "same_as": _TEXT})
GROUP_KEYS = pa.schema({"content_hash": _TEXT, "key": _TEXT})
SIGNATURES = pa.schema({"content_hash": _TEXT, "signature": pa.binary()})
ALIASES = pa.schema({"content_hash": _TEXT, "group": _WHOLE})
EPOCHS = pa.schema(
    {"epoch": _WHOLE, "seconds": _REAL, "images_per_second": _REAL, "loss": _REAL, "val_ap": _REAL}
    | {"loss_terms": pa.map_(_TEXT, _REAL), "skipped_steps": _WHOLE}  # format 1 lacks these
)
PREDICTIONS = pa.schema(
    {"split": _TEXT, "image_id": _TEXT, "class_name": _TEXT, "score": _REAL, **_BOX}
    | {"attributes": pa.list_(_TEXT), "rle": _TEXT}
)
METRICS = pa.schema({"split": _TEXT, "metric": _TEXT, "class_name": _TEXT, "iou": _REAL, "value": _REAL})
SOURCE_METRICS = pa.schema([("source", _TEXT), *METRICS])
METRIC_HISTORY = pa.schema([*METRICS, ("version", _TEXT), ("created_at", pa.timestamp("us"))])
RELEASES = pa.schema(
    {
        "model": _TEXT,
        "version": _TEXT,
        "created_at": pa.timestamp("us"),
        "decision": _TEXT,
        "reason": _TEXT,
        "floors": _TEXT,
        "bundle": _TEXT,
    }
)
SUGGESTIONS = pa.schema({"rank": _WHOLE, "image_id": _TEXT, "path": _TEXT, "uncertainty": _REAL, "detections": _WHOLE})
SUSPECTS = pa.schema(
    {"rank": _WHOLE, "id": _TEXT, "image_id": _TEXT, "path": _TEXT, "source": _TEXT, "split": _TEXT, "kind": _TEXT}
    | {"labelled_as": _TEXT, "class_name": _TEXT, "suspicion": _REAL, **_BOX, **_SIZE, "content_hash": _TEXT}
)
SNAPSHOT_IMAGES = pa.schema({"image_id": _TEXT, "content_hash": _TEXT, "source": _TEXT, "split": _TEXT, **_SIZE})
SNAPSHOT_LABELS = pa.schema(
    {"image_id": _TEXT, "class_name": _TEXT, **_BOX, "mask": pa.uint64(), "traits": pa.uint64()}
)
DISMISSALS = pa.schema({"content_hash": _TEXT, "kind": _TEXT, "class_name": _TEXT, **_BOX})  # boxes are in fractions
MODEL_MASKS = pa.schema({"content_hash": _TEXT, "class_name": _TEXT, **_BOX, "rle": _TEXT, "made_by": _TEXT})

Action = Literal["repaired", "dropped", "noted"]


class Problem(NamedTuple):
    """A row of `PROBLEMS`."""

    file: str
    line: int | None
    kind: str
    action: Action
    message: str


def from_rows(rows: Iterable[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """A table of rows whose values stand in the schema's order."""
    columns = list(zip(*rows, strict=True))
    return pa.table(dict(zip(schema.names, columns, strict=True)), schema) if columns else schema.empty_table()


def from_frame(frame: pd.DataFrame, schema: pa.Schema) -> pa.Table:
    """With just the schema's columns."""
    if frame.empty:
        return schema.empty_table()
    return pa.Table.from_pandas(frame, schema, preserve_index=False, nthreads=1).replace_schema_metadata()


def write_table(path: Path, table: pd.DataFrame | pa.Table, schema: pa.Schema | None = None) -> None:
    """Write a table atomically. With a schema, a data frame keeps just those columns."""
    if isinstance(table, pd.DataFrame):
        table = from_frame(table, schema) if schema else pa.Table.from_pandas(table, preserve_index=False)
    with publishing(path) as draft:
        pq.write_table(table.replace_schema_metadata(), draft, _ROW_GROUP)


def write_frames(path: Path, frames: Iterable[pd.DataFrame], schema: pa.Schema) -> None:
    """The same for a table that may be too large to hold."""
    with publishing(path) as draft, pq.ParquetWriter(draft, schema) as writer:
        for frame in frames:
            writer.write_table(from_frame(frame, schema))


def read_table(path: Path | str, columns: list[str] | None = None) -> pd.DataFrame:
    # Rows are taken from a column of several chunks only after they have been joined, each time.
    return pq.ParquetFile(path).read(columns, use_threads=False).combine_chunks().to_pandas()


def read_rows(path: Path, column: str, values: Any, columns: list[str] | None = None) -> pd.DataFrame:
    """The rows whose `column` is one of `values`, without ever holding the others."""
    wanted = positions(pq.ParquetFile(path).read([column])[column], values) >= 0
    pieces = [batch.filter(wanted[rows]) for rows, batch in read_batches(path, columns)]
    schema = pq.ParquetFile(path).schema_arrow
    table = pa.Table.from_batches(pieces, pa.schema(map(schema.field, columns or schema.names)))
    return table.combine_chunks().to_pandas()


def count_rows(path: Path) -> int:
    return pq.read_metadata(path).num_rows


def read_batches(path: Path, columns: list[str] | None = None) -> Iterator[tuple[slice, pa.RecordBatch]]:
    """A table that may be too large to hold, with the rows that each batch is of it."""
    file = pq.ParquetFile(path)
    start = 0
    for group in range(file.num_row_groups):  # left to itself, Arrow reads ahead without a limit
        for batch in file.read_row_group(group, columns, use_threads=False).to_batches():
            yield slice(start, start + len(batch)), batch
            start += len(batch)


def positions(values: Any, among: Any) -> np.ndarray:
    """Where each text first stands `among` others, or -1. A null stands nowhere."""
    found = pc.index_in(_texts(values), _texts(among), skip_nulls=True)
    return found.fill_null(-1).to_numpy(zero_copy_only=False)


def _texts(values: Any) -> Any:
    return (values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)).cast(pa.large_string())


def read_state_table(path: Path | str, content: bytes | None = None, columns: list[str] | None = None) -> pa.Table:
    """A table that cannot be made again, from its `content` if that has been read."""
    try:
        with open(path, "rb") if content is None else pa.BufferReader(content) as file:
            return pq.ParquetFile(file).read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the system's refusal, and not Arrow's
            raise
        raise DamagedError(f"{path} is damaged, and cannot be made again. Restore it from a backup.") from None


def read_state_rows(path: Path | str, content: bytes | None = None) -> list[Any]:
    """The same, as a tuple a row."""
    return list(zip(*(column.to_pylist() for column in read_state_table(path, content).columns), strict=True))
