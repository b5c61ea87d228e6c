"""Files of predictions, as written: COCO results, YOLO text, a Kaggle submission, or `predict`'s rows."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from detection_assets.datasets.limits import MAX_DOCUMENT_BYTES
from detection_assets.datasets.listing import scan
from detection_assets.datasets.paths import with_suffix
from detection_assets.datasets.text import (
    Columns,
    cells_by_role,
    column_key,
    columns_by_role,
    csv_separator,
    csv_table,
    read_text,
    unguarded,
)
from detection_assets.errors import UserError
from detection_assets.formats import coco, rle_csv, yolo, yolo_layout
from detection_assets.formats.base import numbers, whole_number_text
from detection_assets.geometry.boxes import XYXY

ScoreColumn = Literal["first", "last"]

_DETECTION_HEADINGS = {
    "photo": ("path", "filename", "image", "imageid"),
    "class_name": ("classname", "class", "label"),
    "score": ("score", "confidence"),
    **{name: (name, f"{name[0]}{'min' if name[1] == '1' else 'max'}") for name in XYXY},
    "mask": ("rle",),
    "attributes": ("attributes",),
}


class Results(NamedTuple):
    """`rows` are indexed by their place in the file.

    An image is given by `image_id` or `photo`, and a class by `class_id` or `class_name`. There may be both, and a
    writer may have put the one for the other. Then come `score`, and any of the box, `mask_kind`, `mask`,
    `mask_height`, `attribute_ids` and `attributes`.
    """

    rows: pd.DataFrame
    is_yolo: bool = False  # its coordinates are fractions, and it counts classes from 0


def read_results(
    path: Path, score_column: ScoreColumn | None = None, is_photo: Callable[[str], bool] = lambda name: False
) -> Results:
    """`is_photo` tells whether a name like `test` or `classes` is a photo's."""
    if not path.exists():
        raise UserError(f"The predictions {path} do not exist.")
    if path.is_dir() or path.suffix.lower() == ".txt":
        return Results(_yolo_rows(path, score_column, is_photo), is_yolo=True)
    if path.suffix.lower() == ".json":
        return Results(_json_rows(path))
    if path.suffix.lower() in (".csv", ".tsv"):
        return Results(_detection_rows(path) if is_detections_csv(str(path)) else _kaggle_rows(path))
    raise UserError(f"{path} is not COCO results (.json), a CSV of detections or masks, or a folder of YOLO text.")


def table_results(table: pd.DataFrame) -> Results:
    """Of a table like those that `Predictor` gives."""
    if missing := [name for name in ("image_id", "class_name", "score", *XYXY) if name not in table]:
        raise UserError(f"The table of predictions has no column `{missing[0]}`.")
    rows = table.filter(["image_id", "class_name", "score", *XYXY, "attributes"])
    if "path" in table and table.path.notna().all():
        rows["photo"] = table.path.to_numpy()
    if "rle" in table:
        rows = rows.assign(mask=table.rle.to_numpy(), mask_kind="counts")
    return Results(rows.reset_index(drop=True))


def is_detections_csv(path: str) -> bool:
    return bool(csv_separator(path, _detection_columns))


class _Result(msgspec.Struct, gc=False):
    image_id: int | float | str
    score: float
    category_id: int | float | str
    bbox: list[float] | None = None
    segmentation: dict[str, Any] | list[Any] | None = None
    attribute_ids: list[int | str] | None = None
    # `predict` adds these, and other evaluators pass over them.
    file_name: str | None = None
    category_name: str | None = None
    attribute_names: list[str] | None = None


class _Detection(msgspec.Struct, gc=False):
    """A row of `predict --json`, in the order of `_DETECTION_HEADINGS`."""

    path: str
    class_name: str
    score: float
    x1: float
    y1: float
    x2: float
    y2: float
    rle: str | None = None
    attributes: list[str] = []


class _Document(msgspec.Struct):
    annotations: list[_Result]


def _json_rows(path: Path) -> pd.DataFrame:
    """Decoded straight into typed records, which is three times as fast as into dictionaries."""
    text = read_text(str(path), MAX_DOCUMENT_BYTES)
    try:
        if '"x1"' in text[:2000] and '"class_name"' in text[:2000]:
            rows = list(map(msgspec.structs.astuple, msgspec.json.decode(text, type=list[_Detection])))
            return pd.DataFrame(rows, columns=list(_DETECTION_HEADINGS)).assign(mask_kind="counts")
        document: Any = msgspec.json.decode(text, type=list[_Result] | _Document)
        return _coco_rows(document.annotations if isinstance(document, _Document) else document)
    except (msgspec.DecodeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not COCO results, a list of objects with `image_id`, `category_id`, `score`, "
            f"and a `bbox` of four numbers or a `segmentation`: {error}."
        ) from None


def _coco_rows(results: list[_Result]) -> pd.DataFrame:
    boxes = pa.array([result.bbox or [np.nan] * 4 for result in results], pa.list_(pa.float64(), 4))
    xywh = boxes.flatten().to_numpy().reshape(-1, 4)
    columns: dict[str, Any] = {
        "image_id": np.array([result.image_id for result in results], object),
        "class_id": np.array([result.category_id for result in results], object),
        "score": np.array([result.score for result in results], float),
        **dict(zip(XYXY, np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).T, strict=True)),
    }
    if results and all(result.file_name for result in results):
        columns["photo"] = [result.file_name for result in results]
    if results and all(result.category_name for result in results):
        columns["class_name"] = [result.category_name for result in results]
    if any(result.segmentation for result in results):
        masks = [coco.parse_segmentation(result.segmentation or [[]])[:3] for result in results]
        columns["mask_kind"], columns["mask"], columns["mask_height"] = map(list, zip(*masks, strict=True))
    if any(result.attribute_ids for result in results):
        columns["attribute_ids"] = [result.attribute_ids for result in results]
    if any(result.attribute_names for result in results):
        columns["attributes"] = [result.attribute_names for result in results]
    return pd.DataFrame(columns)


def _detection_columns(header: list[str]) -> Columns:
    columns = columns_by_role(header, _DETECTION_HEADINGS)
    return columns if {"photo", "class_name", "score", *XYXY} <= set(columns) else {}


def _detection_rows(path: Path) -> pd.DataFrame:
    table = csv_table(str(path), _detection_columns, "a detection's columns")
    rows = {}
    for line, cells in table.rows:
        row = cells_by_role(table.columns, list(map(unguarded, cells)))
        try:
            values = numbers([row[name] for name in ("score", *XYXY)])
        except ValueError:
            raise UserError(f"{path}, line {line}: its score and box are not five numbers.") from None
        attributes = list(filter(None, row.get("attributes", "").split(";")))
        rows[f"line {line}"] = (row["photo"], row["class_name"], *values, row.get("mask") or None, attributes)
    detections = pd.DataFrame(list(rows.values()), list(rows), list(_DETECTION_HEADINGS))
    if column_key(table.header[table.columns["photo"]]) == "imageid":
        detections = detections.rename(columns={"photo": "image_id"})
    return detections.astype({"score": float}).assign(mask_kind="counts")


def _yolo_rows(path: Path, score_column: ScoreColumn | None, is_photo: Callable[[str], bool]) -> pd.DataFrame:
    files = with_suffix(scan(path), ".txt") if path.is_dir() else [str(path)]
    if not files and (others := with_suffix(scan(path), ".json", ".csv", ".xml")):
        raise UserError(f"{path} holds no YOLO text. If the predictions are in {others[0]}, give that file.")
    places = []
    rows = []
    for file in files:
        name = os.path.relpath(file, path if path.is_dir() else path.parent)
        if yolo_layout.has_helpers_name(file) and not is_photo(name[: -len(".txt")]):
            continue
        for line, text in enumerate(read_text(file).splitlines(), 1):
            if fields := yolo.split_row(text):
                try:
                    values = numbers(fields[1:])
                except ValueError:
                    values = []
                if len(values) < 5 or len(values) % 2 == 0:
                    raise UserError(f"{file}, line {line}: a row needs a class, a box or polygon, and a score.")
                if max(values) > 2:
                    raise UserError(f"{file}, line {line}: the row is in pixel units, not in fractions of the image.")
                places.append(f"{name}:{line}")
                rows.append((name[: -len(".txt")], whole_number_text(fields[0]), values))
    first = (score_column or _score_column([values for _, _, values in rows], path)) == "first"
    table = []
    for photo, class_id, values in rows:
        score, shape = (values[0], values[1:]) if first else (values[-1], values[:-1])
        geometry = [*yolo.corners(*shape), None] if len(shape) == 4 else [*[np.nan] * 4, " ".join(map(str, shape))]
        table.append((photo, class_id, score, *geometry, "polygons"))
    names = ["photo", "class_id", "score", *XYXY, "mask", "mask_kind"]
    return pd.DataFrame(table, places, names).astype({"score": float})


def _score_column(rows: Sequence[list[float]], path: Path) -> ScoreColumn:
    """The reading in which boxes stay inside their images, if only one does."""
    boxes = np.array([values for values in rows if len(values) == 5]).reshape(-1, 5)

    def inside(columns: np.ndarray) -> float:
        return float((np.abs(columns[:, :2] - 0.5) + columns[:, 2:] / 2 <= 0.52).all(axis=1).mean())

    if not rows:
        return "last"
    if len(boxes):
        first = inside(boxes[:, 1:])
        last = inside(boxes[:, :4])
        if max(first, last) > 0.95 and min(first, last) < 0.7:
            return "first" if first > last else "last"
    raise UserError(f"It is unclear whether the rows in {path} give their score first or last. Pass `--score-column`.")


def _kaggle_rows(path: Path) -> pd.DataFrame:
    """Kaggle's rows have no scores, so all are equally sure."""
    header, columns, lines = rle_csv.table(str(path))
    rows = {}
    for line, cells in lines:
        row, attribute_ids = rle_csv.parse_row(header, columns, cells)
        if row["runs"]:
            score = pd.to_numeric(row.get("score", "1").replace(",", "."), errors="coerce")
            rows[f"line {line}"] = (row["image"], row["class"], score, "runs", row["runs"], attribute_ids)
    names = ["photo", "class_id", "score", "mask_kind", "mask", "attribute_ids"]
    return pd.DataFrame(list(rows.values()), list(rows), names).astype({"score": float})
