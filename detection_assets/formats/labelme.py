"""LabelMe: a JSON file an image."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import folded, folder_of, stem, with_suffix
from detection_assets.datasets.text import UnreadableFile, read_json
from detection_assets.formats.base import LabelSet, as_text, folders_of, own_photo, pixel_count
from detection_assets.formats.shapes import (
    NoArea,
    Shape,
    Size,
    add_shapes,
    as_mask,
    as_points,
    embedded_mask,
    parse_shapes,
    placed,
)
from detection_assets.formats.signatures import identify
from detection_assets.geometry import rle
from detection_assets.geometry.rings import ellipse, envelope

_IGNORE = "__ignore__"
_BACKGROUND = "_background_"


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    candidates = with_suffix([chosen] if chosen else listing.files, ".json")
    known = {file for file in candidates if identify(file) == "labelme"}
    if not known:
        return []
    # A damaged file is known only by its company, and must not pass for a photo without labels.
    folders = set(map(folder_of, known))
    stems = {folded(stem(photo)) for photo in listing.photos}
    files = [
        file for file in candidates if file in known or (folder_of(file) in folders and folded(stem(file)) in stems)
    ]
    photo_folders = set(map(folder_of, listing.photos))
    beside_photos = [file for file in files if folder_of(file) in photo_folders]
    apart = listing.nested_sets(
        (file for file in files if folder_of(file) not in photo_folders), "labels", "annotations"
    )
    return [LabelSet("labelme", folders_of(group), group) for group in [beside_photos, *apart] if group]


def read(files: list[str], into: Annotations) -> None:
    stems = {folded(stem(file)) for file in files}
    for file in files:
        split = into.listing.split_of_folder(file)
        try:
            document = read_json(file)
            if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
                raise UnreadableFile(file, "it has no list of `shapes`")
        except UnreadableFile as error:
            into.set_aside(into.image(stem(file), file, split=split), "unreadable_labels", error.cause)
            continue
        size = pixel_count(document.get("imageWidth")), pixel_count(document.get("imageHeight"))
        reference = own_photo(file, str(document.get("imagePath") or ""), stems, into)
        image = into.image(reference, file, size=size, split=split)
        shapes = parse_shapes(document["shapes"], partial(_shape, size=size), image, file, stem(file), into)
        try:
            _cut_holes(shapes, size)
        except ValueError as error:
            into.set_aside(image, "bad_shape", f"a `{_BACKGROUND}` shape cannot be cut out: {error}")
        objects = [shape for shape in shapes if shape.class_name not in (_IGNORE, _BACKGROUND)]
        ignored = [shape for shape in shapes if shape.class_name == _IGNORE]
        if ignored and not objects:
            into.set_aside(image, "no_usable_labels", f"{stem(file)} is set aside: it has only `{_IGNORE}` shapes")
        # A crowd has a class, so such a region is a crowd of each class that is near it.
        classes = dict.fromkeys(shape.class_name for shape in objects)
        regions = [replace(shape, class_name=name, group=None, is_crowd=True) for shape in ignored for name in classes]
        add_shapes(objects + regions, image, file, size, into)


def _cut_holes(shapes: list[Shape], size: Size) -> None:
    """In place. LabelMe paints in order, so background erases the masks that were drawn before it."""
    for position, hole in enumerate(shapes):
        for shape in shapes[:position] if hole.class_name == _BACKGROUND else ():
            if not shape.box:
                shape.mask = rle.without(as_mask(shape, size), as_mask(hole, size), size[1], size[0])
                shape.ring = None


def _shape(record: dict[str, Any], size: Size) -> Shape:
    kind = record.get("shape_type") or "polygon"
    if kind in ("point", "points", "line", "linestrip"):
        raise NoArea(kind)
    points = as_points(record["points"])
    group = record.get("group_id")
    flags = record.get("flags") or {}
    shape = Shape(
        as_text(record["label"] or ""),
        group=None if group is None else as_text(group),
        attributes=[name for name, is_set in flags.items() if is_set] if flags else None,
        is_difficult=record.get("difficult") is True,  # X-AnyLabeling adds it
    )
    if kind in ("rectangle", "oriented_rectangle", "rotation"):
        shape.box = envelope(points)
    elif kind == "polygon":
        shape.ring = points
    elif kind == "circle":
        centre, on_edge = points.tolist()
        shape.ring = ellipse(centre, [math.dist(centre, on_edge)] * 2)
    elif kind == "mask":
        left, top, _, _ = envelope(points)
        shape.mask = placed(embedded_mask(record["mask"]), round(left), round(top), size)
    else:
        raise ValueError(f"the shape type {kind!r} is not read")
    return shape
