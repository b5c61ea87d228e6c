"""Label Studio's JSON and JSON-MIN: tasks whose regions are in percent of the image."""

import json
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import IMAGE_SUFFIXES
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import folder_of, split_named, stem, with_suffix
from detection_assets.datasets.text import UnreadableFile, read_json, read_xml
from detection_assets.formats import label_studio_brush
from detection_assets.formats.base import SOLE_CLASS, LabelSet, cannot_hold, copy_photos, numbers, pixel_count
from detection_assets.formats.shapes import (
    MALFORMED,
    NoArea,
    Shape,
    Size,
    add_shapes,
    as_points,
    checked_size,
    embedded_mask,
    parse_shapes,
    placed,
)
from detection_assets.formats.signatures import identify
from detection_assets.geometry.rings import ellipse, rotated_envelope

_CONFIG_FILE = "label_config.xml"
_CLASS_CONTROLS = {f"{shape}labels" for shape in ("rectangle", "brush", "polygon", "ellipse")}
_LOCAL_FILES = "/data/local-files/?d="
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-(?=[^/]*$)")
_GEOMETRY_KEYS = {"x", "points", "rle", "imageDataURL", "vertices"}


@dataclass
class _Region:
    """The results that share an id: a shape, and its labels and choices."""

    value: dict[str, Any] = field(default_factory=dict)
    choices: list[str] = field(default_factory=list)
    size: Size = (0, 0)
    target: str = ""  # the name of what it is drawn on


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    candidates = with_suffix([chosen] if chosen else listing.files, ".json")
    files = [file for file in candidates if identify(file) == "label_studio"]
    # A target storage holds a file a task, named by its number.
    numbered = listing.folders_across_splits(file for file in files if stem(file).isdecimal())
    exports = listing.across_splits(file for file in files if not stem(file).isdecimal())
    configs = with_suffix(listing.files, os.sep + _CONFIG_FILE)

    def with_config(group: list[str]) -> list[str]:
        return group + [config for config in configs if folder_of(config) == folder_of(group[0])]

    return [LabelSet("label_studio", [folder_of(group[0])], with_config(group)) for group in numbered] + [
        LabelSet("label_studio", group, with_config(group)) for group in exports
    ]


def read(files: list[str], into: Annotations) -> None:
    for file in with_suffix(files, ".xml"):
        controls = [each for each in read_xml(file, "view").iter() if each.tag in _CLASS_CONTROLS]
        into.offered_classes += [label.get("alias") or label.get("value", "") for each in controls for label in each]
    for file in with_suffix(files, ".json"):
        document = read_json(file)
        try:
            tasks = [(task, _regions(task)) for task in (document if isinstance(document, list) else [document])]
            references = [_photo(task, regions or [], file, into) for task, regions in tasks]
        except MALFORMED as error:
            raise UnreadableFile(file, f"it is not a list of tasks with `data` and `annotations`: {error!r}") from None
        has_choices = any(region.choices for _, regions in tasks for region in regions or ())
        split = split_named(into.listing.relative(file))
        for number, ((task, regions), reference) in enumerate(zip(tasks, references, strict=True), 1):
            if regions is None:
                into.unfinished(reference, file, number, f"the task of {reference} is cancelled or unfinished")
                continue
            if (count := len(_finished(task))) > 1:
                message = f"{reference} has {count} annotations; the ground truth counts, or else the latest"
                into.report(file, number, "several_annotations", "noted", message)
            size = regions[0].size if regions else (0, 0)
            image = into.image(reference, file, number, size=size, split=split, once=True)
            shapes = parse_shapes(regions, partial(_shape, has_choices=has_choices), image, file, reference, into)
            add_shapes(shapes, image, file, size, into)


def _photo(task: dict[str, Any], regions: list[_Region], file: str, into: Annotations) -> str:
    """The path in a task's URL. An uploaded file's name gains a prefix, which the user's own copy lacks."""
    data = task.get("data", task)
    targets = {region.target for region in regions if region.target in data}
    if len(targets) > 1 or any(
        isinstance(value, list) and with_suffix(map(str, value), *IMAGE_SUFFIXES) for value in data.values()
    ):
        raise UnreadableFile(file, "tasks with several images each are not read")
    keys = sorted(data, key=lambda key: (key not in targets, key != "image"))
    urls = [data[key] for key in keys if isinstance(data[key], str)]
    paths = [unquote(url.partition("?d=")[2] or url.partition("?")[0]).replace("\\", "/") for url in urls]
    path = next(iter(with_suffix(paths, *IMAGE_SUFFIXES) or paths), "")
    return path if into.photos.find(path, file) else _UPLOAD_PREFIX.sub("", path, count=1)


def _finished(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Drafts and predictions stand under other keys."""
    annotations = task.get("annotations") or task.get("completions") or []
    return [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]


def _results(task: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Of the annotation that counts. None if nobody has finished the task."""
    if "data" not in task:
        return _results_of_json_min(task) or None  # which shows no sign of a cancelled task
    if not (annotations := _finished(task)):
        return None
    chosen = max(
        reversed(annotations),
        key=lambda each: (bool(each.get("ground_truth")), str(each.get("updated_at") or each.get("created_at") or "")),
    )
    return chosen.get("result") or []


def _results_of_json_min(task: dict[str, Any]) -> list[dict[str, Any]]:
    """It lists values under each control's name, without ids. A region's values have the same geometry."""
    results = []
    for values in (value for value in task.values() if isinstance(value, list)):
        seen: Counter[str] = Counter()
        for value in values:
            if isinstance(value, dict) and _GEOMETRY_KEYS & value.keys():
                geometry = repr([value.get(key) for key in (*sorted(_GEOMETRY_KEYS), "y", "width", "height")])
                seen[geometry] += 1
                results.append(value | {"id": f"{geometry} {seen[geometry]}", "value": value})
    return results


def _regions(task: dict[str, Any]) -> list[_Region] | None:
    if (results := _results(task)) is None:
        return None
    regions: dict[Any, _Region] = defaultdict(_Region)
    for position, result in enumerate(results):
        value = result.get("value") or {}
        key = str(result.get("id", position))
        # Scripts that import predictions may give all their regions one id.
        if any(regions[key].value.get(name, value[name]) != value[name] for name in _GEOMETRY_KEYS & value.keys()):
            key = f"{key} {position}"
        region = regions[key]
        if isinstance(value.get("labels"), list) and _class_names(region.value):  # a second control's are attributes
            value = {"choices": value["labels"]}
        region.value |= value
        region.choices += map(str, value.get("choices") or [])
        region.size = max(region.size, _size(result))
        region.target = str(result.get("to_name"))
    return [region for region in regions.values() if _GEOMETRY_KEYS & region.value.keys()]


def _class_names(value: dict[str, Any]) -> list[Any]:
    """What each control of classes holds. Of a taxonomy, the leaves count."""
    labels = [names for key, names in value.items() if key.endswith("labels")]
    return labels or [[path[-1] for path in value[key]] for key in value.keys() & {"taxonomy"}]


def _size(record: dict[str, Any]) -> Size:
    return pixel_count(record.get("original_width")), pixel_count(record.get("original_height"))


def _shape(region: _Region, has_choices: bool) -> Shape:
    value = region.value
    if "vertices" in value or ("x" in value and not ("height" in value or "radiusX" in value)):
        raise NoArea("keypoint" if "x" in value else "vector")
    if not all(region.size):
        raise ValueError("it gives no `original_width` and `original_height`")
    x_percent = region.size[0] / 100
    y_percent = region.size[1] / 100

    def in_pixels(x_key: str, y_key: str) -> list[float]:
        x, y = numbers([str(value[x_key]), str(value[y_key])])
        return [x * x_percent, y * y_percent]

    labels = _class_names(value)
    names = [str(name) for listed in labels for name in listed] if labels else [SOLE_CLASS]
    if len(set(names)) > 1:
        raise ValueError(f"it has several classes: {', '.join(names)}")
    shape = Shape(names[0] if names else "", attributes=region.choices if has_choices else None)
    [rotation] = numbers([str(value.get("rotation") or 0)])
    if "rle" in value:
        width, height = checked_size(region.size)
        shape.mask = label_studio_brush.decode(list(value["rle"]), height, width)
    elif "imageDataURL" in value:
        shape.mask = placed(embedded_mask(value["imageDataURL"]), 0, 0, region.size)
    elif "points" in value:
        shape.ring = as_points(value["points"]) * (x_percent, y_percent)
    elif "radiusX" in value:
        shape.ring = ellipse(in_pixels("x", "y"), in_pixels("radiusX", "radiusY"), rotation)
    else:  # it turns about its first corner
        x, y = in_pixels("x", "y")
        across, down = in_pixels("width", "height")
        shape.box = rotated_envelope((x, y, x + across, y + down), rotation, pivot=(x, y))
    return shape


def write(dataset: Dataset, folder: Path) -> list[str]:
    tasks = []
    for image, copy, objects in copy_photos(dataset, folder / "images", by_split=True):
        results = [result for instance in objects for result in _written(instance, image)]
        url = _LOCAL_FILES + quote(copy.relative_to(folder).as_posix())
        tasks.append({"data": {"image": url}, "annotations": [{"was_cancelled": False, "result": results}]})
    (folder / "tasks.json").write_text(json.dumps(tasks), encoding="utf-8")
    ElementTree.ElementTree(_labelling_config(dataset)).write(folder / _CONFIG_FILE, encoding="utf-8")
    return cannot_hold(dataset, "crowd flags", "difficult flags")


def _written(instance: Any, image: Any) -> list[dict[str, Any]]:
    geometry: dict[str, Any]
    if isinstance(instance.rle, str):
        control = "brush"
        geometry = {"format": "rle", "rle": label_studio_brush.encode(instance.rle, image.height, image.width)}
    else:
        control = "rectangle"
        geometry = {
            "x": 100 * instance.x1 / image.width,
            "y": 100 * instance.y1 / image.height,
            "width": 100 * (instance.x2 - instance.x1) / image.width,
            "height": 100 * (instance.y2 - instance.y1) / image.height,
            "rotation": 0,
        }
    common = {
        "id": f"region{instance.Index}",
        "to_name": "image",
        "original_width": image.width,
        "original_height": image.height,
        "image_rotation": 0,
    }
    kind = f"{control}labels"
    results = [common | {"from_name": control, "type": kind, "value": geometry | {kind: [instance.class_name]}}]
    if len(instance.attributes):
        choices = geometry | {"choices": list(instance.attributes)}
        results.append(common | {"from_name": "attributes", "type": "choices", "value": choices})
    return results


def _labelling_config(dataset: Dataset) -> Element:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    for control in ["rectangle", "brush"] if dataset.has_masks else ["rectangle"]:
        labels = SubElement(view, f"{control.title()}Labels", name=control, toName="image")
        for name in dataset.classes:
            SubElement(labels, "Label", value=name)
    if dataset.attribute_ids:
        choices = SubElement(view, "Choices", name="attributes", toName="image", perRegion="true", choice="multiple")
        for name in dataset.attribute_ids:
            SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    return view
