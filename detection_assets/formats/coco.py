"""COCO JSON: boxes, polygons, both RLEs and crowds, with Fashionpedia's attributes."""

import json
import mmap
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from detection_assets.datasets.annotations import Annotations, MaskKind
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import as_id, split_named, with_suffix
from detection_assets.datasets.text import UnreadableFile, read_json
from detection_assets.formats.base import (
    LabelSet,
    as_text,
    copy_photos,
    names_by_id,
    numbers,
    numeric_ids,
    pixel_count,
)
from detection_assets.formats.signatures import identify
from detection_assets.geometry import rle

REVISION = 2

_YES = (1, "1", "true", "True")


class Segmentation(NamedTuple):
    kind: MaskKind | None
    text: str | None
    height: int = 0  # that an RLE declares
    bad_ring_lengths: Sequence[int] = ()  # of the rings that are no polygons


class _PlainBox(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    id: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    image_id: int
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float = 0
    iscrowd: int = 0
    segmentation: tuple[()] = ()


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    def is_labels(path: str) -> bool:
        name = os.path.basename(path)
        if not os.path.getsize(path) or name.startswith(("captions_", "person_keypoints_", "image_info_")):
            return False
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:20].strip().startswith(b"["):  # a list of results
                return False
            keys = (b'"file_name"', b'"annotations"', '"file_name"'.encode("utf-16-le"))
            return any(data.find(key) >= 0 for key in keys)

    candidates = [
        file for file in with_suffix([chosen] if chosen else listing.files, ".json") if identify(file) in (None, "coco")
    ]
    files = candidates if chosen else filter(is_labels, candidates)
    return [LabelSet("coco", group, group) for group in listing.across_splits(files)]


def read(files: list[str], into: Annotations) -> None:
    into.box_format = "xywh"
    for file in files:
        document = read_json(file)
        try:
            annotations = list(document.get("annotations") or [])
            classes = names_by_id(_classes(document["categories"], annotations))
            attributes = names_by_id(document.get("attributes") or [])
            images = {as_text(image["id"]): image for image in document["images"]}
        except (KeyError, TypeError, AttributeError):
            raise UnreadableFile(file, "it needs `images` and `categories`, as lists of objects with an `id`") from None
        if len(images) < len(document["images"]):
            raise UnreadableFile(
                file, "two of its `images` have the same `id`, so their annotations cannot be told apart"
            )
        if not annotations:  # a list of test images, which are unlabelled and not empty
            into.report(
                file, None, "no_annotations", "noted", "it lists images but no annotations, so it is passed over"
            )
            continue
        for ids, names in ((into.class_ids, classes), (into.attribute_ids, attributes)):
            for key in sorted(names, key=lambda key: (len(key), key)):
                ids.setdefault(names[key], as_id(key))
        split = split_named(into.listing.relative(file))
        handles = {
            key: into.image(
                str(image.get("file_name") or image.get("coco_url") or key),
                file,
                image_id=key,
                size=(pixel_count(image.get("width")), pixel_count(image.get("height"))),
                split=split,
            )
            for key, image in images.items()
        }
        if not _add_plain_boxes(annotations, file, handles, classes, into):
            for position, annotation in enumerate(annotations):
                _read_annotation(annotation, position, file, handles, classes, attributes, into)


def _add_plain_boxes(
    annotations: list[Any], file: str, images: dict[str, int], classes: dict[str, str], into: Annotations
) -> bool:
    """Add them at once if all are sound boxes and no more, as programs write them. Returns whether they were."""
    try:
        boxes = msgspec.convert(annotations, list[_PlainBox])
        handles = [images[str(box.image_id)] for box in boxes]
        names = [classes[str(box.category_id)] for box in boxes]
    except (msgspec.ValidationError, KeyError):
        return False
    x, y, width, height = np.fromiter(chain.from_iterable(box.bbox for box in boxes), float).reshape(-1, 4).T
    into.add_boxes(
        images=handles,
        class_names=names,
        files=pa.repeat(file, len(boxes)),
        lines=[box.id for box in boxes],
        boxes=(x, y, x + width, y + height),
        is_crowd=[box.iscrowd == 1 for box in boxes],
        stated_area=[box.area if box.area > 0 else None for box in boxes],
    )
    return True


def _classes(categories: list[dict[str, Any]], annotations: list[Any]) -> list[dict[str, Any]]:
    """Roboflow lists the classes' parent as one more category, often under the very name of a child."""
    parents = {entry.get("supercategory") for entry in categories}
    dummies = [entry for entry in categories if entry.get("supercategory") == "none" and entry.get("name") in parents]
    used = {as_text(each.get("category_id")) for each in annotations if isinstance(each, dict)} if dummies else set()
    return [entry for entry in categories if entry not in dummies or as_text(entry["id"]) in used]


def _read_annotation(
    annotation: Any,
    position: int,
    file: str,
    images: dict[str, int],
    classes: dict[str, str],
    attributes: dict[str, str],
    into: Annotations,
) -> None:
    """`images` maps ids to handles; `classes` and `attributes` map ids to names.

    Problems give the annotation's id as their line, or its `position` where it has no usable id.
    """
    image = None
    line = position
    try:
        annotation_id = annotation.get("id")
        if isinstance(annotation_id, int) and abs(annotation_id) < 2**63:
            line = annotation_id
        image_id = as_text(annotation["image_id"])
        class_id = as_text(annotation["category_id"])
        if (image := images.get(image_id)) is None:
            raise ValueError(f"its image_id {image_id} is not in `images`")
        if class_id not in classes:
            raise ValueError(f"its category_id {class_id} is not in `categories`")
        segmentation = annotation.get("segmentation")
        bbox = annotation.get("bbox")
        cvat_attributes = annotation.get("attributes")
        if not isinstance(cvat_attributes, dict):
            cvat_attributes = {}
        mask = Segmentation(None, None)
        if segmentation and (into.wants_masks or not bbox):
            mask = parse_segmentation(segmentation)
            for length in mask.bad_ring_lengths:
                message = f"annotation {line} has a ring of {length} numbers; a polygon needs three points or more"
                into.report(file, line, "short_polygon", "dropped", message)
        if bbox:
            x, y, width, height = map(float, bbox)
            # The box of a turned ellipse is its mask's already.
            rotation = 0 if segmentation else cvat_attributes.get("rotation") or annotation.get("rotation") or 0
            [degrees] = numbers([str(rotation)]) if rotation else [0]
            box: Sequence[float | None] = into.unrotated((x, y, x + width, y + height), degrees, file, line)
        elif mask.kind:
            box = (None,) * 4
        else:
            raise ValueError("it has neither a bbox nor a segmentation")
        attribute_ids = annotation.get("attribute_ids")
        attribute_names = None
        if attribute_ids is not None:
            attribute_names = [attributes.get(key, key) for key in dict.fromkeys(map(as_text, attribute_ids))]
        area = annotation.get("area")
        into.add(
            image,
            classes[class_id],
            file,
            line,
            box,
            mask_kind=mask.kind,
            mask=mask.text,
            mask_height=mask.height,
            attributes=attribute_names,
            is_crowd=annotation.get("iscrowd") in _YES,
            is_difficult=annotation.get("difficult") in _YES,
            stated_area=float(area) if isinstance(area, int | float) and area > 0 else None,
            is_brush=isinstance(segmentation, dict) and "occluded" in cvat_attributes,
            is_ignored=annotation.get("ignore") in _YES,
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        into.drop(image, file, line, "bad_annotation", f"annotation {line}: {cause}")


def parse_segmentation(segmentation: Any) -> Segmentation:
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        height = pixel_count((segmentation.get("size") or [0])[0])
        if isinstance(counts, str):
            return Segmentation("counts", counts, height)
        return Segmentation("count_list", " ".join(map(as_text, counts)), height)
    rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
    bad_lengths = [len(ring) for ring in rings if ring and (len(ring) < 6 or len(ring) % 2 == 1)]
    text = "|".join(" ".join(map(str, ring)) for ring in rings if ring and len(ring) not in bad_lengths)
    return Segmentation("polygons" if text else None, text or None, bad_ring_lengths=bad_lengths)


def write(dataset: Dataset, folder: Path) -> list[str]:
    classes = numeric_ids(dataset.class_ids, 1)
    attributes = numeric_ids(dataset.attribute_ids, 0)
    image_ids = numeric_ids({name: as_id(name) for name in dataset.images.image_id}, 1)
    documents: dict[str, dict[str, list[Any]]] = defaultdict(lambda: {"images": [], "annotations": []})
    for image, copy, objects in copy_photos(dataset, folder / "images", by_split=True):
        document = documents[image.split]
        image_id = image_ids[image.image_id]
        document["images"].append(
            {"id": image_id, "file_name": copy.name, "width": image.width, "height": image.height}
        )
        for instance in objects:
            annotation = {
                "id": instance.Index + 1,
                "image_id": image_id,
                "category_id": classes[instance.class_name],
                "bbox": [instance.x1, instance.y1, instance.x2 - instance.x1, instance.y2 - instance.y1],
                "area": instance.stated_area if instance.stated_area > 0 else instance.area,
                "iscrowd": int(instance.is_crowd),
            }
            if isinstance(instance.rle, str):
                annotation["segmentation"] = rle.as_coco(instance.rle, image.height, image.width)
            if instance.attributes_known:
                annotation["attribute_ids"] = [attributes[name] for name in instance.attributes]
            if instance.is_difficult:
                annotation["difficult"] = 1
            document["annotations"].append(annotation)
    names = {"categories": classes, "attributes": attributes}
    listed = {kind: [{"id": key, "name": name} for name, key in ids.items()] for kind, ids in names.items() if ids}
    (folder / "annotations").mkdir()
    for split, document in documents.items():
        name = f"instances_{split}.json" if split else "instances.json"
        (folder / "annotations" / name).write_text(json.dumps({"info": {}, **document, **listed}))
    if difficult := dataset.instances.is_difficult.sum():
        return [f"COCO has no difficult flag: {difficult} objects get a `difficult` key that other tools ignore."]
    return []
