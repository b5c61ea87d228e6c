"""A Kaggle submission in a dataset's own dialect."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.photos import photo_key
from detection_assets.datasets.text import column_key
from detection_assets.errors import UserError
from detection_assets.formats import rle_csv
from detection_assets.formats.base import as_text
from detection_assets.geometry import rle

_DEFAULT_HEADER = ["ImageId", "EncodedPixels", "ClassId"]


def with_competition(dataset: Dataset, named: str | None) -> Dataset:
    """Note whose rules submissions follow. Unless named, iMaterialist is known by its classes and attributes."""
    years = {(46, 92): "imaterialist2019", (46, 294): "imaterialist2020"}
    known = years.get((len(dataset.class_ids), len(dataset.attribute_ids))) if dataset.dialect.header else None
    competition = None if named == "none" else named or known
    return replace(dataset, dialect=dataset.dialect.model_copy(update={"competition": competition}))


def submitted_size(height: int, width: int, competition: str | None) -> tuple[int, int]:
    """The (height, width) at which masks are submitted."""
    if competition == "imaterialist2019":
        return 512, 512
    if competition == "imaterialist2020":
        return max(1, height * 1024 // max(height, width)), max(1, width * 1024 // max(height, width))
    return height, width


def write_submission(
    path: Path, detections: pd.DataFrame, images: pd.DataFrame, dataset: Dataset, sample: Path | None = None
) -> int:
    """Write a row or more for each of `images`, under the header and ids of `sample` if given. Returns the rows."""
    header, ids = _layout(images, dataset, sample)
    columns = rle_csv.columns_of(header)
    keys = [column_key(heading) for heading in header]
    competition = dataset.dialect.competition
    row_major = dataset.dialect.rle_order == "row"
    class_ids = _written_ids(dataset.class_ids)
    attribute_ids = _written_ids(dataset.attribute_ids)
    # Severstal takes one row an image and class, and TGS one an image: there, masks are merged.
    by_class = "imageidclassid" in keys or keys == ["imageid", "classid", "encodedpixels"]
    merged = by_class or "rlemask" in keys
    by_image = dict(list(detections.groupby("image_id")))
    count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        for image in images.loc[list(ids)].itertuples():
            height, width = submitted_size(image.height, image.width, competition)
            ranked = by_image.get(image.image_id, detections[:0]).sort_values("score", ascending=False, kind="stable")
            # iMaterialist lets a sleeve overlap its shirt; elsewhere a pixel has one owner.
            layers = [ranked]
            if "class" in columns or by_class:
                layers = [rows for _, rows in ranked.groupby("class_name", sort=False)]
            masks = [mask for layer in layers for mask in _disjoint(layer, image, (height, width), merged, row_major)]
            rows = [
                (runs, class_ids[row.class_name], [attribute_ids[name] for name in row.attributes])
                for row, runs in masks
            ]
            if by_class:
                given = {row[1]: row for row in rows}
                rows = [given.get(key, ("", key, [])) for key in class_ids.values()]
            # iMaterialist refuses an empty row, so an empty image gets one pixel.
            nothing: tuple[str, str, list[str]] = (
                ("1 1", next(iter(class_ids.values())), []) if competition else ("", "", [])
            )
            for runs, class_id, attributes in rows or [nothing]:
                cells = {
                    "image": f"{ids[image.Index]}_{class_id}" if "imageidclassid" in keys else ids[image.Index],
                    "runs": runs,
                    "class": class_id if "attributes" in columns else "_".join([class_id, *attributes]),
                    "attributes": ",".join(attributes),
                    "height": height,
                    "width": width,
                }
                by_position = {position: cells.get(role, "") for role, position in columns.items()}
                writer.writerow([by_position.get(position, "") for position in range(len(header))])
                count += 1
    return count


def _written_ids(ids: Mapping[str, Any]) -> dict[str, str]:
    return {name: name if key is None else as_text(key) for name, key in ids.items()}


def _layout(images: pd.DataFrame, dataset: Dataset, sample: Path | None) -> tuple[list[str], dict[Any, str]]:
    """The header, and the id to write for each row of `images`, in order."""
    if not sample:
        header = dataset.dialect.header or _DEFAULT_HEADER
        kept = [
            position
            for role, position in rle_csv.columns_of(header).items()
            if role in ("image", "runs", "class", "attributes")
        ]
        names = images.path.map(lambda path: Path(path).name) if dataset.dialect.id_has_suffix else images.image_id
        return [header[position] for position in sorted(kept)], names.to_dict()
    header, columns, lines = rle_csv.table(str(sample))
    rows = {photo_key(path): row for row, path in images.path.items()}
    ids = {}
    for line, cells in lines:
        name = rle_csv.parse_row(header, columns, cells)[0]["image"]
        if photo_key(name) not in rows:
            raise UserError(f"{sample}, line {line}: {name} is not among the readable `unlabelled` images.")
        ids[rows[photo_key(name)]] = name
    return header, ids


def _disjoint(
    detections: pd.DataFrame, image: Any, size: tuple[int, int], merged: bool, row_major: bool
) -> Iterator[tuple[Any, str]]:
    """Each detection, best first, with the runs that the earlier ones leave it; or the first, with their union."""
    height, width = size

    def runs(crop: np.ndarray, left: int, top: int) -> str:
        return rle.format_runs(
            rle.from_crop(crop.T, top, left, width, height)
            if row_major
            else rle.from_crop(crop, left, top, height, width)
        )

    taken = np.zeros(size, bool)
    for row in detections.itertuples():
        crop, left, top = rle.to_crop(rle.resize(row.rle, image.height, image.width, height, width), height, width)
        window = taken[top : top + crop.shape[0], left : left + crop.shape[1]]
        crop &= ~window
        window |= crop
        if crop.any() and not merged:
            yield row, runs(crop, left, top)
    if merged and taken.any():
        yield next(detections.itertuples()), runs(taken, 0, 0)
