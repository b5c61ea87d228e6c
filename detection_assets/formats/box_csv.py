"""A CSV of boxes: TensorFlow's, VoTT's, Make Sense's, Global Wheat's two and Open Images'."""

import re
from collections.abc import Iterator

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import split_named, stem, with_suffix
from detection_assets.datasets.text import (
    Columns,
    cells_by_role,
    column_key,
    columns_by_role,
    csv_rows,
    csv_separator,
    csv_table,
)
from detection_assets.errors import UserError
from detection_assets.formats import rle_csv
from detection_assets.formats.base import (
    NO_CLASS_ATTRIBUTE,
    SOLE_CLASS,
    LabelSet,
    names_by_id,
    numbers,
    pixel_count,
    whole_number_text,
)
from detection_assets.settings.datasets import BoxFormat

# Each column's headings, best first.
_HEADINGS = {
    "image": ("filename", "imagename", "imagepath", "imageid", "image", "img", "file", "path", "frame", "id"),
    "class": (
        "classname",
        "class",
        "labelname",
        "label",
        "labels",
        "categoryname",
        "category",
        "celltype",
        "name",
        "classid",
        "categoryid",
    ),
    "x1": ("xmin", "x1"),
    "y1": ("ymin", "y1"),
    "x2": ("xmax", "x2"),
    "y2": ("ymax", "y2"),
    "x": ("bboxx", "x"),
    "y": ("bboxy", "y"),
    "w": ("bboxwidth", "w"),
    "h": ("bboxheight", "h"),
    "bbox": ("bbox",),
    "boxes": ("boxesstring",),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "crowd": ("isgroupof", "iscrowd"),
    "rotation": ("rotation",),
    "split": ("split", "subset"),
}
_LAYOUTS: dict[tuple[str, ...], BoxFormat] = {
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("x", "y", "w", "h"): "xywh",
    ("bbox",): "xywh",
    ("boxes",): "xyxy",
}
_WHEAT_2020 = ["imageid", "width", "height", "bbox", "source"]
_NEVER_CLASSES = {"", "unnamed0", "index", "source", "domain", "area", "confidence"}  # other columns' keys
_NO_BOX = {"", "no_box", "[]", "nan", "na", "null", "none"}


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    candidates = [chosen] if chosen else [file for file in listing.files if "submission" not in stem(file).lower()]
    files = [file for file in with_suffix(candidates, ".csv", ".tsv") if csv_separator(file, _columns)]
    descriptions = list(filter(_is_descriptions, with_suffix(listing.files, ".csv")))
    # Open Images gives only its train file a version's prefix.
    groups = listing.across_splits(files, ignoring=r"oidv\d-")
    made_from_voc = bool(with_suffix(listing.files, ".xml"))  # as TensorFlow's tutorials do
    return [LabelSet("box_csv", group, group + descriptions, last_resort=made_from_voc) for group in groups]


def read(files: list[str], into: Annotations) -> None:
    rows = (cells for file in filter(_is_descriptions, files) for _, cells in csv_rows(file, ","))
    names = names_by_id({"id": cells[0], "name": cells[1]} for cells in rows if len(cells) > 1)
    for file in files:
        if not _is_descriptions(file):
            _read_file(file, names, into)


def _is_descriptions(path: str) -> bool:
    return "class-descriptions" in stem(path).lower()


def _columns(header: list[str]) -> Columns:
    columns = columns_by_role(header, _HEADINGS)
    if {"x1", "y1"} <= set(columns) and "x2" not in columns:
        columns["x"] = columns.pop("x1")
        columns["y"] = columns.pop("y1")
    if {"x", "y", "width", "height"} <= set(columns) and "w" not in columns:  # here they are the box's
        columns["w"] = columns.pop("width")
        columns["h"] = columns.pop("height")
    has_boxes = any(set(roles) <= set(columns) for roles in _LAYOUTS)
    # A file with masks is read for those, and one with scores holds predictions.
    is_other = rle_csv.columns_of(header) or "score" in map(column_key, header)
    return columns if "image" in columns and has_boxes and not is_other else {}


def _read_file(file: str, names: dict[str, str], into: Annotations) -> None:
    header, columns, rows = csv_table(file, _columns, "an image's and a box's columns")
    columns = _with_class(columns, header, into.settings.class_attribute, file)
    keys = list(map(column_key, header))
    roles = next(roles for roles in _LAYOUTS if set(roles) <= set(columns))
    into.box_format = _LAYOUTS[roles]
    into.lists_only_positives = keys == _WHEAT_2020
    relative = {"ImageID", "LabelName", "XMin"} <= set(header)  # Open Images
    split = split_named(into.listing.relative(file))
    handles: dict[str, int] = {}
    for line, cells in rows:
        row = cells_by_role(columns, cells)
        if not row["image"]:
            into.drop(None, file, line, "bad_row", "the row names no image")
            continue
        row_split = split_named(row.get("split", ""))
        # Each split's folder may have a photo of that name.
        reference = f"{row['split']}/{row['image']}" if row_split else row["image"]
        if reference not in handles:
            handles[reference] = into.image(reference, file, line, size=_image_size(row), split=row_split or split)
        image = handles[reference]
        if any(cells[len(header) :]):
            into.drop(image, file, line, "bad_row", f"the row has {len(cells)} cells, and the header {len(header)}")
            continue
        class_id = whole_number_text(row.get("class", SOLE_CLASS))
        for texts in _box_texts([row[role] for role in roles]):
            try:
                x, y, third, fourth = numbers(texts)
                [rotation] = numbers([row.get("rotation") or "0"])
            except ValueError:
                into.drop(image, file, line, "bad_row", f"the box {' '.join(texts)[:60]!r} is not four numbers")
                continue
            if not class_id:
                into.drop(image, file, line, "bad_row", "the row has a box but no class")
                continue
            box = (x, y, third, fourth) if into.box_format == "xyxy" else (x, y, x + third, y + fourth)
            into.add(
                image,
                names.get(class_id, class_id),
                file,
                line,
                into.unrotated(box, rotation, file, line),
                relative=relative,
                is_crowd=row.get("crowd", "").lower() in ("1", "1.0", "true"),
            )


def _image_size(row: dict[str, str]) -> tuple[int, int]:
    """0 where there is none, or where `width` and `height` are plainly the box's."""
    width, height, x1, y1, x2, y2 = (pixel_count(row.get(role)) for role in ("width", "height", "x1", "y1", "x2", "y2"))
    is_the_boxes = abs(x2 - x1 - width) <= 1 and abs(y2 - y1 - height) <= 1
    return (0, 0) if is_the_boxes else (width, height)


def _with_class(columns: Columns, header: list[str], setting: str | None, file: str) -> Columns:
    """Under an unknown heading, all classes would become one."""
    keys = list(map(column_key, header))
    if setting == NO_CLASS_ATTRIBUTE:
        return {role: position for role, position in columns.items() if role != "class"}
    if setting and column_key(setting) in keys:
        return columns | {"class": keys.index(column_key(setting))}
    known = _NEVER_CLASSES.union(*_HEADINGS.values())
    others = [heading for heading, key in zip(header, keys, strict=True) if key not in known]
    if setting or (others and "class" not in columns):
        raise UserError(
            f"{file} has no `{setting or 'class'}` column. Name the one that holds the class with `class_attribute`, "
            f"out of {', '.join(others or header)}; or set it to `{NO_CLASS_ATTRIBUTE}`."
        )
    return columns


def _box_texts(cells: list[str]) -> Iterator[list[str]]:
    """Each box's numbers: from four cells, or from one that lists them, with `;` between boxes."""
    if all(cell.lower() in _NO_BOX for cell in cells):
        return
    if len(cells) > 1:
        yield cells
        return
    for box in filter(str.strip, cells[0].split(";")):
        yield re.findall(r"[^\s,\[\]()]+", box)
