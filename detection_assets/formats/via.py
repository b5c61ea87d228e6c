"""The VGG Image Annotator, versions 1 and 2: a project, or its regions as JSON or CSV."""

import math
from collections import Counter
from functools import partial
from typing import Any

from pydantic_core import from_json

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import split_named, with_suffix
from detection_assets.datasets.text import (
    Columns,
    UnreadableFile,
    cells_by_role,
    column_key,
    columns_by_role,
    csv_separator,
    csv_table,
    read_json,
)
from detection_assets.errors import UserError
from detection_assets.formats.base import NO_CLASS_ATTRIBUTE, SOLE_CLASS, LabelSet, as_text, numbers
from detection_assets.formats.shapes import MALFORMED, NoArea, Shape, add_shapes, as_points, parse_shapes
from detection_assets.formats.signatures import identify
from detection_assets.geometry.rings import ellipse, envelope

_HEADINGS = {"image": ("filename",), "shape": ("regionshapeattributes",), "attributes": ("regionattributes",)}
_CLASS_KEYS = ("class", "classes", "classname", "label", "labels", "category", "type", "name", "names", "object")

Regions = dict[str, list[Any]]  # by the photo's name


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    candidates = [chosen] if chosen else listing.files
    files = [file for file in with_suffix(candidates, ".json") if identify(file) == "via"]
    files += [file for file in with_suffix(candidates, ".csv") if csv_separator(file, _columns)]
    return [LabelSet("via", group, group) for group in listing.across_splits(files)]


def read(files: list[str], into: Annotations) -> None:
    by_file = {file: _csv_regions(file) if file.lower().endswith(".csv") else _json_regions(file) for file in files}
    regions = [region for by_photo in by_file.values() for listed in by_photo.values() for region in listed]
    parse = partial(_shape, class_key=_class_key(regions, into.settings.class_attribute, files[0]))
    for file, by_photo in by_file.items():
        split = split_named(into.listing.relative(file))
        for name, listed in by_photo.items():
            if listed:  # VIA lists every photo that was loaded, whether or not anyone has looked at it
                image = into.image(name, file, split=split)
                add_shapes(parse_shapes(listed, parse, image, file, name, into), image, file, (0, 0), into)


def _columns(header: list[str]) -> Columns:
    columns = columns_by_role(header, _HEADINGS)
    return columns if len(columns) == len(_HEADINGS) else {}


def _json_regions(file: str) -> Regions:
    document = read_json(file)
    by_photo: Regions = {}
    try:
        entries = document if isinstance(document, list) else document.get("_via_img_metadata", document).values()
        for entry in entries:
            regions = entry.get("regions") or []
            listed = regions.values() if isinstance(regions, dict) else regions  # version 1 numbers them
            by_photo.setdefault(str(entry["filename"]), []).extend(filter(None, listed))
    except MALFORMED:
        raise UnreadableFile(file, "each of its images needs a `filename` and `regions`") from None
    return by_photo


def _csv_regions(file: str) -> Regions:
    table = csv_table(file, _columns, "VIA's columns")
    by_photo: Regions = {}
    for line, cells in table.rows:
        row = cells_by_role(table.columns, cells)
        try:
            shape, attributes = (from_json(row[role] or "{}") for role in ("shape", "attributes"))
        except ValueError as error:
            raise UnreadableFile(file, f"line {line} holds no valid JSON: {error}") from None
        if shape:
            by_photo.setdefault(row["image"], []).append({"shape_attributes": shape, "region_attributes": attributes})
    return by_photo


def _class_key(regions: list[Any], setting: str | None, file: str) -> str | None:
    """The region attribute that holds the class. VIA leaves its name to the user, and there may be none."""
    if setting == NO_CLASS_ATTRIBUTE:
        return None
    attributes = (region.get("region_attributes") for region in regions if isinstance(region, dict))
    pairs = {(key, _text(value)) for each in attributes if isinstance(each, dict) for key, value in each.items()}
    value_counts = Counter(key for key, text in pairs if text)
    keys = sorted(value_counts)
    # One that never varies, beside one that does, may only hold its default.
    varying = [key for key in keys if value_counts[key] > 1]
    named = [key for key in varying or keys if column_key(key) in _CLASS_KEYS]
    likely = [key for key in keys if key == setting] if setting else named or keys
    if len(likely) == 1 or not (keys or setting):
        return likely[0] if likely else None
    raise UserError(
        f"The regions in {file} have the attributes {', '.join(keys) or '(none)'}. "
        f"Name the one that holds the class with `class_attribute`, or set it to `{NO_CLASS_ATTRIBUTE}`."
    )


def _text(value: Any) -> str:
    """A checkbox's value is a mapping of the options that are ticked."""
    if isinstance(value, dict):
        return " + ".join(option for option, ticked in value.items() if ticked)
    return "" if value is None else as_text(value).strip()


def _shape(region: dict[str, Any], class_key: str | None) -> Shape:
    drawn = region["shape_attributes"]
    kind = drawn["name"]

    def values(*keys: str) -> list[float]:
        return numbers([str(drawn[key]) for key in keys])

    shape = Shape(_text(region["region_attributes"].get(class_key)) if class_key else SOLE_CLASS)
    if kind == "rect":
        x, y, width, height = values("x", "y", "width", "height")
        shape.box = envelope(as_points([[x, y], [x + width, y + height]]))
    elif kind == "circle":
        shape.ring = ellipse(values("cx", "cy"), values("r", "r"))
    elif kind == "ellipse":
        shape.ring = ellipse(values("cx", "cy"), values("rx", "ry"), math.degrees(float(drawn.get("theta", 0))))
    elif kind in ("polygon", "polyline"):
        shape.ring = points = as_points(list(zip(drawn["all_points_x"], drawn["all_points_y"], strict=True)))
        x1, y1, x2, y2 = envelope(points)
        # People outline objects with either tool. A line that ends near its start is an outline.
        if kind == "polyline" and math.dist(points[0], points[-1]) > math.hypot(x2 - x1, y2 - y1) / 3:
            raise NoArea(kind)
    elif kind == "point":
        raise NoArea(kind)
    else:
        raise ValueError(f"the shape {kind!r} is not read")
    return shape
