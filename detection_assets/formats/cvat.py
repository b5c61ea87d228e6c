"""CVAT's XML for images, version 1.1."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.limits import MAX_DOCUMENT_BYTES
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import split_named, with_suffix
from detection_assets.datasets.text import UnreadableFile, read_head, read_xml
from detection_assets.formats.base import LabelSet, copy_photos, numbers, pixel_count, with_texts
from detection_assets.formats.shapes import (
    NoArea,
    Shape,
    Size,
    add_shapes,
    as_points,
    checked_size,
    parse_shapes,
    placed,
)
from detection_assets.geometry import rle
from detection_assets.geometry.rings import ellipse, rotated_envelope

_CORNERS = ("xtl", "ytl", "xbr", "ybr")
# Checkboxes that CVAT's own converters take for these flags
_CROWD = "is_crowd"
_DIFFICULT = "difficult"


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    candidates = with_suffix([chosen] if chosen else listing.files, ".xml")
    # A folder of VOC files can be vast, and a few of them tell what it holds.
    groups = [group for group in listing.folders_across_splits(candidates) if any(map(_is_cvat, group[:20]))]
    files = filter(_is_cvat, (file for group in groups for file in group))
    return [LabelSet("cvat", group, group) for group in listing.across_splits(files)]


def _is_cvat(path: str) -> bool:
    return bool(re.search(rb"<annotations[\s>].*<(version|meta|image\s)", read_head(path, 2000).lower(), re.DOTALL))


def read(files: list[str], into: Annotations) -> None:
    for file in files:
        root = read_xml(file, "annotations", MAX_DOCUMENT_BYTES)
        if root.find("track") is not None:
            raise UnreadableFile(file, "CVAT XML for video is not read; export the task as `CVAT for images`")
        labels = [label for label in root.iterfind("meta//labels/label") if label.findtext("parent") is None]
        into.class_ids.update(dict.fromkeys(filter(None, (label.findtext("name") for label in labels))))
        input_types = {
            attribute.findtext("name", ""): attribute.findtext("input_type", "")
            for label in labels
            for attribute in label.iterfind("attributes/attribute")
        }
        begun = {element.get("subset", "") for element in root.iterfind("image") if len(element)}
        for element in root.iterfind("image"):
            name = element.get("name", "")
            subset = element.get("subset", "")
            # A project's photos lie in a folder for each subset.
            reference = f"{subset}/{name}" if subset else name
            if begun and subset not in begun:
                into.unfinished(
                    reference, file, None, f"nothing is drawn in the subset {subset}, so {name} is set aside"
                )
                continue
            size = pixel_count(element.get("width")), pixel_count(element.get("height"))
            split = split_named(subset) or split_named(into.listing.relative(file))
            image = into.image(reference, file, size=size, split=split, once=True)
            drawn = [child for child in element if child.tag != "tag"]
            shapes = parse_shapes(drawn, partial(_shape, size=size, input_types=input_types), image, file, name, into)
            add_shapes(shapes, image, file, size, into)


def _shape(element: Element, size: Size, input_types: dict[str, str]) -> Shape:
    def values(*names: str) -> list[float]:
        return numbers([element.attrib[name] for name in names])

    if element.tag in ("points", "polyline", "skeleton", "cuboid"):
        raise NoArea(element.tag)
    ticked = _attributes(element, input_types)
    has_attributes = any(kind in ("checkbox", "select", "radio") for name, kind in input_types.items() if _is_own(name))
    shape = Shape(
        element.get("label", ""),
        group=None if element.get("group_id") in (None, "0") else element.get("group_id"),
        attributes=list(filter(_is_own, ticked)) if has_attributes else None,
        is_crowd=_CROWD in ticked,
        is_difficult=_DIFFICULT in ticked,
    )
    [rotation] = numbers([element.get("rotation", "0")])
    if element.tag == "box":
        shape.box = rotated_envelope(values(*_CORNERS), rotation)
    elif element.tag == "polygon":
        shape.ring = as_points([point.split(",") for point in element.attrib["points"].split(";") if point.strip()])
    elif element.tag == "ellipse":
        shape.ring = ellipse(values("cx", "cy"), values("rx", "ry"), rotation)
    elif element.tag == "mask":
        left, top, width, height = map(round, values("left", "top", "width", "height"))
        shape.mask = placed(_patch(element.attrib["rle"], checked_size((width, height))), left, top, size)
    else:
        raise ValueError(f"<{element.tag}> is not read")
    return shape


def _is_own(attribute: str) -> bool:
    return attribute not in (_CROWD, _DIFFICULT)


def _attributes(element: Element, input_types: dict[str, str]) -> list[str]:
    """A ticked checkbox gives its name, and a choice `name=value`. Free text and numbers give nothing."""
    names = []
    for attribute in element.iterfind("attribute"):
        name = attribute.get("name", "")
        value = (attribute.text or "").strip()
        if input_types.get(name, "checkbox") == "checkbox" and value.lower() == "true":
            names.append(name)
        elif input_types.get(name) in ("select", "radio") and value not in ("", "__undefined__"):
            names.append(f"{name}={value}")
    return names


def _patch(text: str, size: Size) -> np.ndarray:
    """The runs go along the rows of the mask's own box, and start with background."""
    counts = [int(count) for count in text.split(",")]
    if sum(counts) != size[0] * size[1] or min(counts) < 0:
        raise ValueError(f"its runs sum to {sum(counts)}, not to {size[0]} × {size[1]}")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size[1], size[0])


def write(dataset: Dataset, folder: Path) -> list[str]:
    """A file a split, since Datumaro takes a file's name for its subset."""
    roots: dict[str, Element] = defaultdict(lambda: _header(dataset))
    for number, (image, copy, objects) in enumerate(copy_photos(dataset, folder / "images", by_split=True)):
        subset = {"subset": image.split} if image.split else {}
        size = {"width": image.width, "height": image.height}
        element = _child(roots[image.split], "image", id=number, name=copy.name, **subset, **size)
        for group, instance in enumerate(objects, 1):
            _write_object(element, instance, image, group)
    for split, root in roots.items():
        ElementTree.indent(root)
        path = folder / f"{split or 'annotations'}.xml"
        ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    unknown = (~dataset.instances.attributes_known).sum() if dataset.attribute_ids else 0
    return [f"This format cannot say that attributes are unknown: {unknown} objects get none."] if unknown else []


def _header(dataset: Dataset) -> Element:
    """The root, with the classes and their checkboxes."""
    instances = dataset.instances
    flags = [name for name, flag in ((_CROWD, instances.is_crowd), (_DIFFICULT, instances.is_difficult)) if flag.any()]
    root = with_texts(Element("annotations"), version="1.1")
    task = with_texts(SubElement(SubElement(root, "meta"), "task"), mode="annotation")
    labels = SubElement(task, "labels")
    for class_name in dataset.classes:
        attributes = SubElement(with_texts(SubElement(labels, "label"), name=class_name, type="any"), "attributes")
        for name in [*dataset.attribute_ids, *flags]:
            values = {"mutable": "False", "input_type": "checkbox", "default_value": "false", "values": "false"}
            with_texts(SubElement(attributes, "attribute"), name=name, **values)
    return root


def _write_object(parent: Element, instance: Any, image: Any, group: int) -> None:
    """A mask whose box is not its own extent is grouped with that box."""
    box = [instance.x1, instance.y1, instance.x2, instance.y2]
    shapes: dict[str, dict[str, Any]] = {"box": dict(zip(_CORNERS, box, strict=True))}
    if isinstance(instance.rle, str):
        crop, left, top = rle.to_crop(instance.rle, image.height, image.width)
        height, width = crop.shape
        counts = rle.to_counts(rle.from_crop(crop.T, 0, 0, width, height)).tolist()
        shapes["mask"] = {
            "rle": ", ".join(map(str, counts)),
            "left": left,
            "top": top,
            "width": width,
            "height": height,
        }
        if np.allclose(box, [left, top, left + width, top + height], rtol=0, atol=0.01):
            del shapes["box"]
    ticked = [*instance.attributes, *[_CROWD] * instance.is_crowd, *[_DIFFICULT] * instance.is_difficult]
    grouping = {"group_id": group} if len(shapes) > 1 else {}
    for tag, geometry in shapes.items():
        element = _child(parent, tag, label=instance.class_name, occluded=0, **geometry, z_order=0, **grouping)
        for name in ticked:
            _child(element, "attribute", name=name).text = "true"


def _child(parent: Element, tag: str, /, **attributes: object) -> Element:
    texts = {name: f"{value:.10g}" if isinstance(value, float) else str(value) for name, value in attributes.items()}
    return SubElement(parent, tag, texts)
