"""Anyone's predictions, matched to a dataset's images and classes, as rows of the `predictions` view."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detection_assets.datasets.box_formats import share_inside
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.image_names import ImageNames
from detection_assets.datasets.label_shapes import decode_mask
from detection_assets.errors import UserError
from detection_assets.formats.base import NO_CLASS, SOLE_CLASS, as_text
from detection_assets.formats.result_files import Results, ScoreColumn, read_results, table_results
from detection_assets.formats.submission import submitted_size
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, to_xywh

_ENOUGH = 10  # boxes, to judge their convention by


def read_predictions(
    predictions: Path | pd.DataFrame,
    dataset: Dataset,
    *,
    score_column: ScoreColumn | None = None,
    skip_unknown: bool = False,
    split: str | None = None,
    numbers_are_ids: bool = False,
) -> pd.DataFrame:
    """`score_column` is where YOLO rows hold their score. `skip_unknown` drops unknown images and classes.

    An id or a name that several splits use means the image in `split`.
    With `numbers_are_ids`, class numbers are known to be the dataset's ids.
    """
    names = ImageNames(dataset.images, split)
    if isinstance(predictions, Path):
        path = predictions
        results = read_results(path, score_column, lambda name: bool(names.find(name, by_id=False)))
    else:
        path = Path("The table")
        results = table_results(predictions)
    rows = results.rows
    if not np.isfinite(rows.score).all():
        raise UserError(f"{path}: the prediction at {rows.index[~np.isfinite(rows.score)][0]} has no finite score.")
    matcher = _Matcher(path, dataset, skip_unknown, numbers_are_ids)
    rows = rows.assign(image_id=matcher.images(rows, names), class_name=matcher.classes(results))
    rows = rows.dropna(subset=["image_id", "class_name"])
    sizes = dataset.images.set_index("image_id")[["width", "height"]]
    rows = _with_geometry(rows.join(sizes, on="image_id"), dataset, path, relative=results.is_yolo)
    _check_convention(rows, path)
    if "attributes" in rows:
        attributes = [listed or () for listed in rows.attributes]
    elif "attribute_ids" in rows:
        by_id = {as_text(key): name for name, key in dataset.attribute_ids.items()}
        attributes = [[by_id.get(as_text(key), as_text(key)) for key in keys or ()] for keys in rows.attribute_ids]
    else:
        attributes = [()] * len(rows)
    rows["attributes"] = pd.Series(attributes, index=rows.index, dtype=object)
    return rows[["image_id", "class_name", "score", *XYXY, "attributes", "rle"]].reset_index(drop=True)


@dataclass(frozen=True)
class _Matcher:
    """Its methods give a value for each row, which is null for what is unknown and skipped."""

    path: Path
    dataset: Dataset
    skip_unknown: bool
    numbers_are_ids: bool

    def images(self, rows: pd.DataFrame, names: ImageNames) -> Any:
        has_names = "photo" in rows
        codes, written = _distinct(rows.photo if has_names else rows.image_id)
        if has_names and "image_id" in rows and not any(names.find(name, by_id=False) for name in written):
            return self.images(rows.drop(columns="photo"), names)
        by_id = names.are_ids(written, expected=not has_names, all_known=not self.skip_unknown)
        found = [names.find(text, by_id=by_id) for text in written]
        for text, ids in zip(written, found, strict=True):
            if len(ids) > 1:
                raise UserError(f"{self.path}: {text!r} could be {' or '.join(ids[:3])}. Choose one with `--split`.")
        hint = "If it is a photo without objects, pass `--set missing_labels=background`."
        return self._known([ids[0] if ids else None for ids in found], written, "image", hint).take(codes)

    def classes(self, results: Results) -> Any:
        classes = self.dataset.classes
        by_name = {name.casefold(): name for name in classes} | {name: name for name in classes}
        if len(classes) == 1:  # a file without classes means the only one
            by_name.setdefault(SOLE_CLASS, classes[0])
        by_id = {as_text(key): name for name, key in self.dataset.class_ids.items() if key is not None}
        has_names = "class_name" in results.rows
        codes, written = _distinct(results.rows.class_name if has_names else results.rows.class_id)
        if results.is_yolo and not self.numbers_are_ids:
            by_id = self._ids_or_places(by_id, written, first=0)
        elif self.dataset.dialect.counts_from_0 and not (has_names or self.numbers_are_ids):
            by_id = self._ids_or_places(by_id, written, first=1)
        expected, other = (by_name, by_id) if has_names else (by_id, by_name)
        fits = [text in expected for text in written]
        otherwise = not all(fits) and (not any(fits) or (not self.skip_unknown and set(written) <= set(other)))
        names = other if otherwise else expected
        found = [names.get(text) or (None if text.isdecimal() else by_name.get(text.casefold())) for text in written]
        hint = "If the model's classes were renamed, pass `--set 'rename_classes={old: new}'`."
        if any(map(str.isdecimal, written)):
            hint = "Class numbers need labels that number their classes alike, `--names` or `--first-class`."
        return self._known(found, written, "class", hint).take(codes)

    def _ids_or_places(self, by_id: dict[str, str], written: list[str], first: int) -> dict[str, str]:
        """Ultralytics numbers classes by their place: from 0 in text, and from 1 in JSON. A converter may keep ids."""
        if not all(map(str.isdecimal, by_id)):
            return by_id
        used = set(self.dataset.instances.class_name.unique())
        by_id = {key: name for key, name in by_id.items() if name in used or not NO_CLASS.fullmatch(name)}
        by_place = {str(place): by_id[key] for place, key in enumerate(sorted(by_id, key=int), first)}
        unknown_ids, unknown_places = (len(set(written) - set(names)) for names in (by_id, by_place))
        if unknown_ids == unknown_places and any(by_id.get(text) != by_place.get(text) for text in written):
            raise UserError(
                f"The class numbers in {self.path} could be the labels' ids, or count their classes from {first}. "
                "Give the model's classes with `--names`, or the first one's number with `--first-class`."
            )
        return by_place if unknown_places < unknown_ids else by_id

    def _known(self, found: list[str | None], written: list[str], what: str, hint: str) -> Any:
        if None in found and not self.skip_unknown:
            examples = self.dataset.classes if what == "class" else self.dataset.images.image_id
            raise UserError(
                f"{self.path} names the {what} {written[found.index(None)]!r}, which the labels do not have (they have "
                f"{', '.join(examples[:3])}, …). {hint} `--skip-unknown` leaves such predictions out."
            )
        return pd.array(found, dtype=str)


def _distinct(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each value's position among the distinct ones, and those as text."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    return codes, list(map(as_text, distinct.tolist()))


def _with_geometry(rows: pd.DataFrame, dataset: Dataset, path: Path, *, relative: bool) -> pd.DataFrame:
    """Add `rle`, and boxes in pixels: as given, else around the masks."""
    boxes, masks = np.array(rows.reindex(columns=XYXY), dtype=float), [None] * len(rows)
    if relative:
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
                written = (row.mask_kind, row.mask, getattr(row, "mask_height", 0), relative)
                try:
                    mask = decode_mask(row_major, *written, row.height, row.width, *size)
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


def _check_convention(rows: pd.DataFrame, path: Path) -> None:
    """Boxes in another convention would give a low AP that looks like a result."""
    boxes = rows[XYXY].to_numpy(float)
    frames = rows[["width", "height"] * 2].to_numpy(float) * [0, 0, 1, 1]
    if len(rows) and (np.abs(boxes) <= 2).all() and (boxes % 1).any() and (frames[:, 2:] > 8).all():
        raise UserError(f"The boxes in {path} are fractions of their images. They must be in pixels.")
    if (
        len(rows) >= _ENOUGH
        and share_inside(to_xywh(boxes), frames, 0.99) == 1
        and share_inside(boxes, frames, 0.9) < 0.8
    ):
        raise UserError(
            f"Many boxes in {path} overflow their images. A `bbox` is x, y, width, height: are these corners?"
        )
