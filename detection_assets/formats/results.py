"""Anyone's predictions, as rows of the `predictions` view: COCO results, YOLO text, or a Kaggle submission."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.limits import MAX_JSON_BYTES
from detection_assets.datasets.listing import scan, stem, with_suffix
from detection_assets.datasets.masks import decode_mask
from detection_assets.datasets.photos import photo_key
from detection_assets.datasets.text import read_text
from detection_assets.errors import UserError
from detection_assets.formats import coco, rle_csv, yolo
from detection_assets.formats.base import as_id, as_text, numbers
from detection_assets.formats.submission import submitted_size
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY

ScoreColumn = Literal["first", "last"]


def read_predictions(
    path: Path, dataset: Dataset, *, score_column: ScoreColumn | None = None, skip_unknown: bool = False
) -> pd.DataFrame:
    """`score_column` is where YOLO rows hold their score. `skip_unknown` drops unknown images and classes."""
    if not path.exists():
        raise UserError(f"The predictions {path} do not exist.")
    if path.is_dir() or path.suffix.lower() == ".txt":
        rows = _yolo_rows(path, score_column)
    elif path.suffix.lower() == ".json":
        rows = _coco_rows(path)
    elif path.suffix.lower() in (".csv", ".tsv"):
        rows = _kaggle_rows(path)
    else:
        raise UserError(f"{path} is not COCO results (.json), a Kaggle submission (.csv) or a folder of YOLO text.")
    if not np.isfinite(rows.score).all():
        raise UserError(f"{path}: the prediction at {rows.index[~np.isfinite(rows.score)][0]} has no finite score.")
    images = _resolve(rows.image, _image_names(dataset), "image", path, skip_unknown)
    classes = _resolve(rows["class"], _class_names(dataset), "class", path, skip_unknown)
    rows = rows.assign(image_id=images, class_name=classes).dropna(subset=["image_id", "class_name"])
    sizes = dataset.images.set_index("image_id")[["width", "height"]]
    rows = _with_geometry(rows.join(sizes, on="image_id"), dataset, path)
    if "attribute_ids" in rows:
        names = {as_text(key): name for name, key in dataset.attribute_ids.items()}
        attributes = [[names.get(as_text(key), as_text(key)) for key in keys or ()] for keys in rows.attribute_ids]
    else:
        attributes = [()] * len(rows)  # type: ignore[list-item]
    rows["attributes"] = pd.Series(attributes, index=rows.index, dtype=object)
    return rows[["image_id", "class_name", "score", *XYXY, "attributes", "rle"]].reset_index(drop=True)


def _image_names(dataset: Dataset) -> dict[str, str]:
    ids = dataset.images.image_id.tolist()
    stems = pd.Series(
        ids, index=[photo_key(name) for name in dataset.images.path.fillna(dataset.images.image_id).tolist()]
    )
    return stems[~stems.index.duplicated(keep=False)].to_dict() | dict(zip(ids, ids, strict=True))


def _class_names(dataset: Dataset) -> dict[str, str]:
    """Classes by the labels' own ids, then by name. A file without classes means the only one."""
    by_id = {as_text(key): name for name, key in dataset.class_ids.items() if key is not None}
    sole = {rle_csv.SOLE_CLASS: dataset.classes[0]} if len(dataset.classes) == 1 else {}
    return sole | {name: name for name in dataset.classes} | by_id


def _resolve(written: pd.Series, names: Mapping[str, str], what: str, path: Path, skip_unknown: bool) -> Any:
    codes, distinct = pd.factorize(written, use_na_sentinel=False)
    found = [names.get(text) or names.get(photo_key(text)) for text in map(as_text, distinct.tolist())]
    if None in found and not skip_unknown:
        hint = " Class numbers need labels that number their classes, or `--names`." if what == "class" else ""
        raise UserError(
            f"{path} names the {what} {as_text(distinct[found.index(None)])!r}, which the labels do not have "
            f"(they have {', '.join(list(names)[-3:])}, …).{hint} `--skip-unknown` leaves such predictions out."
        )
    return pd.array(found, dtype=str).take(codes)


def _with_geometry(rows: pd.DataFrame, dataset: Dataset, path: Path) -> pd.DataFrame:
    """Add `rle`, and boxes in pixels: as given, else around the masks."""
    boxes, masks = np.array(rows.reindex(columns=XYXY), dtype=float), [None] * len(rows)
    if "relative" in rows:
        if not (rows.width > 0).all():
            raise UserError("YOLO predictions are fractions of sizes that the labels do not give. Pass `--images`.")
        boxes *= rows[["width", "height"] * 2].to_numpy(float)
    if "mask" in rows:
        row_major = dataset.dialect.rle_order == "row"
        for position, row in enumerate(rows.itertuples()):
            if isinstance(row.mask, str):
                size = (
                    submitted_size(row.height, row.width, dataset.dialect.competition)
                    if row.mask_kind == "runs"
                    else (row.height, row.width)
                )
                try:
                    mask = decode_mask(
                        row_major, row.mask_kind, row.mask, "relative" in rows, row.height, row.width, *size
                    )
                except ValueError as error:
                    raise UserError(f"{path}, prediction at {row.Index}: {error}.") from None
                masks[position] = mask["counts"]
                if np.isnan(boxes[position]).any():
                    boxes[position] = rle.measure([mask])[0][0]
    if (bad := ~np.isfinite(boxes).all(axis=1) | (boxes[:, 2:] < boxes[:, :2]).any(axis=1)).any():
        raise UserError(
            f"{path}: the prediction at {rows.index[bad][0]} has no mask, and no box with finite, ordered corners."
        )
    return rows.assign(**dict(zip(XYXY, boxes.T, strict=True)), rle=pd.array(masks, dtype=str))


class _Result(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    score: float
    bbox: list[float] | None = None
    segmentation: dict[str, Any] | list[Any] | None = None
    attribute_ids: list[int | str] | None = None


class _Document(msgspec.Struct):
    annotations: list[_Result]


def _coco_rows(path: Path) -> pd.DataFrame:
    """Decoded straight into typed records, which is three times as fast as into dictionaries."""
    try:
        document: Any = msgspec.json.decode(read_text(str(path), MAX_JSON_BYTES), type=list[_Result] | _Document)
        results = document.annotations if isinstance(document, _Document) else document
        boxes = pa.array([result.bbox or [np.nan] * 4 for result in results], pa.list_(pa.float64(), 4))
        xywh = boxes.flatten().to_numpy().reshape(-1, 4)
        columns: dict[str, Any] = {
            "image": np.array([result.image_id for result in results], object),
            "class": np.array([result.category_id for result in results], object),
            "score": np.array([result.score for result in results], float),
            **dict(zip(XYXY, np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).T, strict=True)),
        }
        if any(result.segmentation for result in results):
            masks = [coco.parse_segmentation(result.segmentation or [[]])[:2] for result in results]
            columns["mask_kind"], columns["mask"] = map(list, zip(*masks, strict=True))
        if any(result.attribute_ids for result in results):
            columns["attribute_ids"] = [result.attribute_ids for result in results]
        return pd.DataFrame(columns)
    except (msgspec.DecodeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not COCO results, a list of objects with `image_id`, `category_id`, `score`, "
            f"and a `bbox` of four numbers or a `segmentation`: {error}."
        ) from None


def _yolo_rows(path: Path, score_column: ScoreColumn | None) -> pd.DataFrame:
    places, rows = [], []
    for file in with_suffix(scan(path), ".txt") if path.is_dir() else [str(path)]:
        for line, text in enumerate(read_text(file).splitlines() if yolo.is_label_file(file) else (), 1):
            if fields := yolo.split_row(text):
                try:
                    values = numbers(fields[1:])
                except ValueError:
                    values = []
                if len(values) < 5 or len(values) % 2 == 0:
                    raise UserError(f"{file}, line {line}: a row needs a class, a box or polygon, and a score.")
                if max(values) > 2:
                    raise UserError(f"{file}, line {line}: the row is in pixel units, not in fractions of the image.")
                places.append(f"{Path(file).name}:{line}")
                rows.append((stem(file), fields[0], values))
    first = (score_column or _score_column([values for _, _, values in rows], path)) == "first"
    table = []
    for image, class_name, values in rows:
        score, shape = (values[0], values[1:]) if first else (values[-1], values[:-1])
        geometry = [*yolo.corners(*shape), None] if len(shape) == 4 else [*[np.nan] * 4, " ".join(map(str, shape))]
        table.append((image, class_name, score, *geometry, "polygons", True))
    return pd.DataFrame(table, places, ["image", "class", "score", *XYXY, "mask", "mask_kind", "relative"]).astype(
        {"score": float}
    )


def _score_column(rows: Sequence[list[float]], path: Path) -> ScoreColumn:
    """The reading in which boxes stay inside their images, if only one does."""
    boxes = np.array([values for values in rows if len(values) == 5]).reshape(-1, 5)

    def inside(columns: np.ndarray) -> float:
        return float((np.abs(columns[:, :2] - 0.5) + columns[:, 2:] / 2 <= 0.52).all(axis=1).mean())

    if not rows:
        return "last"
    if len(boxes):
        first, last = inside(boxes[:, 1:]), inside(boxes[:, :4])
        if max(first, last) > 0.95 and min(first, last) < 0.7:
            return "first" if first > last else "last"
    raise UserError(f"It is unclear whether the rows in {path} give their score first or last. Pass `--score-column`.")


def _kaggle_rows(path: Path) -> pd.DataFrame:
    """Kaggle's rows have no scores, so all are equally sure."""
    header, lines = rle_csv.table(str(path))
    columns, rows = rle_csv.columns_of(header), {}
    for line, cells in lines:
        row, attribute_ids = rle_csv.parse_row(header, columns, cells)
        if row["runs"]:
            score = pd.to_numeric(row.get("score", "1").replace(",", "."), errors="coerce")
            rows[f"line {line}"] = (row["image"], row["class"], score, "runs", row["runs"], attribute_ids)
    names = ["image", "class", "score", "mask_kind", "mask", "attribute_ids"]
    return pd.DataFrame(list(rows.values()), list(rows), names).astype({"score": float})


def coco_results(
    detections: pd.DataFrame,
    sizes: Mapping[str, tuple[int, int]],
    class_ids: Mapping[str, int],
    attribute_ids: Mapping[str, int],
) -> list[dict[str, Any]]:
    """Detections as COCO results, under the labels' original ids. `sizes` are each image's (width, height)."""
    results = []
    for row in detections.itertuples():
        result = {
            "image_id": as_id(row.image_id),
            "category_id": class_ids[row.class_name],
            "bbox": [row.x1, row.y1, row.x2 - row.x1, row.y2 - row.y1],
            "score": row.score,
        }
        if isinstance(row.rle, str):
            result["segmentation"] = rle.as_coco(row.rle, *sizes[row.image_id][::-1])
        if attribute_ids:
            result["attribute_ids"] = [attribute_ids[name] for name in row.attributes]
        results.append(result)
    return results
