"""Kaggle's run-length CSV files: iMaterialist, Airbus, Severstal, Sartorius, Data Science Bowl and TGS."""

import csv
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset, Dialect
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import as_id, split_named, stem, with_suffix
from detection_assets.datasets.text import (
    Columns,
    CsvTable,
    UnreadableFile,
    cells_by_role,
    column_key,
    columns_by_role,
    csv_separator,
    csv_table,
    read_json,
)
from detection_assets.formats.base import (
    SOLE_CLASS,
    LabelSet,
    cannot_hold,
    copy_photos,
    names_by_id,
    numeric_ids,
    pixel_count,
    whole_number_text,
)
from detection_assets.geometry import rle

DESCRIPTIONS = "label_descriptions.json"

# Each column's headings, best first.
_HEADINGS = {
    "image": ("imageidclassid", "imageid", "id", "img", "image", "imagename", "filename"),
    "runs": ("encodedpixels", "rlemask", "annotation", "rle", "predicted"),
    "class": ("classid", "celltype", "classname", "class", "categoryid", "category", "label"),
    "attributes": ("attributesids", "attributeids"),
    "height": ("height",),
    "width": ("width",),
    "split": ("split",),
    "score": ("score", "confidence"),
}
_NO_OBJECT = {"", "-1", "nan", "na", "n/a", "null", "none"}


def columns_of(header: list[str]) -> Columns:
    """The position of each column that a header has; empty unless it has an image and runs."""
    columns = columns_by_role(header, _HEADINGS)
    is_predicts_own = {"score", "x1"} <= set(map(column_key, header))  # whose `rle` is COCO's
    return columns if {"image", "runs"} <= set(columns) and not is_predicts_own else {}


def table(path: str) -> CsvTable:
    return csv_table(path, columns_of, "image and runs columns, such as `ImageId,EncodedPixels`")


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    candidates = [chosen] if chosen else [file for file in listing.files if "submission" not in stem(file).lower()]
    files = [file for file in with_suffix(candidates, ".csv", ".tsv") if csv_separator(file, columns_of)]
    descriptions = sorted((file for file in listing.files if os.path.basename(file).lower() == DESCRIPTIONS), key=len)
    return [
        LabelSet(
            "rle_csv", group, group + [file for file in descriptions if group[0].startswith(os.path.dirname(file))][-1:]
        )
        for group in listing.across_splits(files)
    ]


def read(files: list[str], into: Annotations) -> None:
    classes: dict[str, str] = {}
    attributes: dict[str, str] = {}
    for file in with_suffix(files, ".json"):
        try:
            names = read_json(file)
            classes = names_by_id(names["categories"])
            attributes = names_by_id(names.get("attributes", []))
        except (KeyError, TypeError, AttributeError):
            raise UnreadableFile(file, "it needs `categories`, a list of objects with an `id` and a `name`") from None
    into.class_ids.update({name: as_id(key) for key, name in classes.items()})
    into.attribute_ids.update({name: as_id(key) for key, name in attributes.items()})
    tables = with_suffix(files, ".csv", ".tsv")
    for file in tables:
        header, columns, rows = table(file)
        if len(tables) == 1 or any(parse_row(header, columns, cells)[0]["runs"] for _, cells in rows):
            _read_file(file, classes, attributes, into)
        else:  # a list of test images, which are unlabelled and not empty
            into.report(file, None, "no_annotations", "noted", "it lists images but no masks, so it is passed over")


def parse_row(header: list[str], columns: Columns, cells: list[str]) -> tuple[dict[str, str], list[str] | None]:
    """A row's cells by role, with the class set apart from the image and the attribute ids (None: unknown)."""
    row = cells_by_role(columns, cells)
    if row["runs"][:5].lower() in _NO_OBJECT:
        row["runs"] = ""
    if "class" not in row and column_key(header[columns["image"]]) == "imageidclassid":
        row["image"], _, row["class"] = row["image"].rpartition("_")
    row["class"] = whole_number_text(row.get("class", SOLE_CLASS))
    if "attributes" in row:
        return row, re.findall(r"(?<![.\d])\d+", row["attributes"])
    if re.fullmatch(r"\d+(_\d+)+", row["class"]):  # iMaterialist 2019 gives attributes to only some objects
        row["class"], *attributes = row["class"].split("_")
        return row, attributes
    return row, None


def _read_file(file: str, classes: dict[str, str], attributes: dict[str, str], into: Annotations) -> None:
    header, columns, rows = table(file)
    split = split_named(into.listing.relative(file))
    handles: dict[str, tuple[int, tuple[int, int]]] = {}
    class_ids = set()
    negatives = False
    runs_come_last = columns["runs"] == len(header) - 1
    fewest_cells = columns["runs"] if runs_come_last else columns["runs"] + 1  # an empty last cell is often left off
    for line, cells in rows:
        row, attribute_ids = parse_row(header, columns, cells)
        if not row["image"]:
            into.drop(None, file, line, "bad_row", "the row names no image")
            continue
        size = pixel_count(row.get("width", 0)), pixel_count(row.get("height", 0))
        if row["image"] not in handles:
            row_split = split_named(row.get("split", "")) or split
            handles[row["image"]] = (
                into.image(row["image"], file, line, image_id=row["image"], size=size, split=row_split),
                size,
            )
        image, first_size = handles[row["image"]]
        if any(cells[len(header) :]) or len(cells) < fewest_cells:
            into.drop(image, file, line, "bad_row", f"the row has {len(cells)} cells, and the header {len(header)}")
        elif not row["runs"]:
            negatives = True
        elif not row["class"]:
            into.drop(image, file, line, "bad_row", "the row has a mask but no class")
        elif classes and "class" in columns and row["class"] not in classes and row["class"] not in into.class_ids:
            into.drop(image, file, line, "unknown_class", f"the class {row['class']} is not in {DESCRIPTIONS}")
        elif all(size) and all(first_size) and size != first_size:
            into.drop(image, file, line, "bad_row", f"the row's size {size} is not the {first_size} of earlier rows")
        else:
            class_ids.add(row["class"])
            names = (
                None if attribute_ids is None else [attributes.get(key, key) for key in dict.fromkeys(attribute_ids)]
            )
            into.add(
                image,
                classes.get(row["class"], row["class"]),
                file,
                line,
                mask_kind="runs",
                mask=row["runs"],
                attributes=names,
            )
    keys = [column_key(heading) for heading in header]
    severstal = keys in (["imageid", "classid", "encodedpixels"], ["imageidclassid", "encodedpixels"])
    into.lists_only_positives = severstal and not negatives and class_ids <= {"1", "2", "3", "4"}
    into.dialect = Dialect(header=header, id_has_suffix=any("." in name[-6:] for name in handles))


def write(dataset: Dataset, folder: Path) -> list[str]:
    classes = numeric_ids(dataset.class_ids, 0)
    attributes = numeric_ids(dataset.attribute_ids, 0)
    # The 2019 dialect is the one that can say that an object's attributes are unknown.
    joined = not dataset.instances.attributes_known.all()
    header = ["ImageId", "EncodedPixels", "Height", "Width", "ClassId", *([] if joined else ["AttributesIds"]), "Split"]
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        for image, copy, objects in copy_photos(dataset, folder / "images", by_split=False):
            for instance in objects:
                ids = [str(attributes[name]) for name in instance.attributes]
                labels = (
                    ["_".join([str(classes[instance.class_name]), *ids])]
                    if joined
                    else [classes[instance.class_name], ",".join(ids)]
                )
                mask = instance.rle if isinstance(instance.rle, str) else _filled_box(instance, image)
                writer.writerow([copy.name, rle.format_runs(mask), image.height, image.width, *labels, image.split])
            if not objects:
                writer.writerow(
                    [copy.name, "", image.height, image.width, *([""] if joined else ["", ""]), image.split]
                )
    names = {"categories": classes, "attributes": attributes}
    descriptions = {kind: [{"id": key, "name": name} for name, key in ids.items()] for kind, ids in names.items()}
    (folder / DESCRIPTIONS).write_text(json.dumps(descriptions, indent=1), encoding="utf-8")
    boxes = dataset.instances.rle.isna().sum()
    notes = [f"This format cannot hold bare boxes: {boxes} are written as filled rectangles."] if boxes else []
    return notes + cannot_hold(dataset, "crowd flags", "difficult flags")


def _filled_box(instance: Any, image: Any) -> str:
    left = min(round(instance.x1), image.width - 1)
    top = min(round(instance.y1), image.height - 1)
    crop = np.ones((max(1, round(instance.y2) - top), max(1, round(instance.x2) - left)), bool)
    return rle.from_crop(crop, left, top, image.height, image.width)
