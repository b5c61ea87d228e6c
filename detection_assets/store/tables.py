"""The schemas of the store's Parquet tables."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from detection_assets.geometry.boxes import XYXY
from detection_assets.store.atomic import publishing

SPLITS = ("train", "val", "test")

_TEXT, _WHOLE, _REAL, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_BOX = dict.fromkeys(XYXY, _REAL)
_TRAITS = {"attributes": pa.list_(_TEXT), "attributes_known": _FLAG, "is_crowd": _FLAG, "is_difficult": _FLAG}
_ORIGIN = {"file": _TEXT, "line": _WHOLE}
_SIZE = {"width": _WHOLE, "height": _WHOLE}

FILES = pa.schema({"path": _TEXT, "role": _TEXT, "content_hash": _TEXT})
LABELLED_IMAGES = pa.schema({"image_id": _TEXT, "path": _TEXT, **_SIZE, "split": _TEXT, **_ORIGIN, "lost": _WHOLE})
LABELS = pa.schema(
    {"image": _WHOLE, "class_name": _TEXT, **_ORIGIN, **_BOX, "relative": _FLAG}
    | {"mask_kind": _TEXT, "mask": _TEXT, **_TRAITS, "stated_area": _REAL}
)
IMAGES = pa.schema({"image_id": _TEXT, "path": _TEXT, **_SIZE, "split": _TEXT, "content_hash": _TEXT})
INSTANCES = pa.schema(
    {"image_id": _TEXT, "class_name": _TEXT, **_BOX, "area": _REAL, **_TRAITS, "rle": _TEXT, "stated_area": _REAL}
)
PROBLEMS = pa.schema({**_ORIGIN, "kind": _TEXT, "action": _TEXT, "message": _TEXT})
ASSIGNMENTS = pa.schema({"image_id": _TEXT, "content_hash": _TEXT, "split": _TEXT})
EPOCHS = pa.schema({"epoch": _WHOLE, "seconds": _REAL, "images_per_second": _REAL, "loss": _REAL, "val_ap": _REAL})
PREDICTIONS = pa.schema(
    {"split": _TEXT, "image_id": _TEXT, "class_name": _TEXT, "score": _REAL, **_BOX}
    | {"attributes": pa.list_(_TEXT), "rle": _TEXT}
)
METRICS = pa.schema({"split": _TEXT, "metric": _TEXT, "class_name": _TEXT, "iou": _REAL, "value": _REAL})
METRIC_HISTORY = pa.schema([*METRICS, ("version", _TEXT), ("created_at", pa.timestamp("us"))])
RELEASES = pa.schema(
    {
        "model": _TEXT,
        "version": _TEXT,
        "created_at": pa.timestamp("us"),
        "decision": _TEXT,
        "reason": _TEXT,
        "floors": _TEXT,
    }
)
SUGGESTIONS = pa.schema({"rank": _WHOLE, "image_id": _TEXT, "path": _TEXT, "uncertainty": _REAL, "detections": _WHOLE})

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


def write_table(path: Path, table: pd.DataFrame | pa.Table, schema: pa.Schema | None = None) -> None:
    """Write a table atomically. With a schema, a data frame keeps just those columns."""
    if isinstance(table, pd.DataFrame):
        empty = schema is not None and table.empty
        table = from_rows([], schema) if empty else pa.Table.from_pandas(table, schema, preserve_index=False)
    with publishing(path) as draft:
        pq.write_table(table.replace_schema_metadata(), draft)


def read_table(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    return pq.ParquetFile(path).read(columns).to_pandas()


def read_rows(path: Path, column: str, values: pd.Series) -> pd.DataFrame:
    """The rows whose `column` is one of `values`, without ever holding the others."""
    file, wanted = pq.ParquetFile(path), pa.array(values, _TEXT)
    pieces = [piece.filter(pc.is_in(piece[column], wanted)) for piece in file.iter_batches(use_threads=False)]
    return pa.Table.from_batches(pieces, file.schema_arrow).to_pandas()
