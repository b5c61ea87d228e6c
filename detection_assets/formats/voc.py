"""Pascal VOC: an XML file an image, with splits in `ImageSets` and masks in `SegmentationObject`."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from detection_assets.datasets.annotations import Annotations, MaskKind
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import UnreadableImage
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import folded, folder_of, split_named, stem, with_suffix
from detection_assets.datasets.text import UnreadableFile, read_head, read_lines, read_xml
from detection_assets.formats.base import (
    NO_CLASS,
    SOLE_CLASS,
    LabelSet,
    cannot_hold,
    copy_photos,
    folders_of,
    numbers,
    own_photo,
    pixel_count,
    with_texts,
)
from detection_assets.formats.mask_images import class_names_by_value, name_files
from detection_assets.formats.voc_masks import Segments, match_boxes, read_segments
from detection_assets.geometry.rings import Box

REVISION = 2

_CLASS_LIST = "labelmap.txt"  # as CVAT writes it
_LISTS = ("trainval", "train", "val", "valid", "validation", "test")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_OBJECT_MAPS = "segmentationobject"
_CLASS_MAPS = "segmentationclass"


class _Object(NamedTuple):
    position: int
    class_name: str
    box: Sequence[float]
    is_difficult: bool


class _Place(NamedTuple):
    """Of a file in VOC's layout."""

    home: str  # which holds `Annotations` and the others
    folder: str  # one of those, in lower case
    name: str  # the rest, without its suffix


def _place(file: str) -> _Place:
    """CVAT keeps a task's subfolders inside each of VOC's folders."""
    parts = file.split(os.sep)
    usual = [level for level, part in enumerate(parts) if part.lower() in ("annotations", _OBJECT_MAPS, _CLASS_MAPS)]
    level = max(usual, default=len(parts) - 2)
    return _Place(
        os.sep.join(parts[:level]), parts[level].lower(), folded(os.sep.join([*parts[level + 1 : -1], stem(file)]))
    )


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    def is_voc(path: str) -> bool:
        head = read_head(path, 2000).lower()
        return b"<annotation" in head and b"<annotations" not in head

    maps = defaultdict(list)
    for file in with_suffix([] if chosen else listing.files, ".png"):
        if (place := _place(file)).folder in (_OBJECT_MAPS, _CLASS_MAPS) and place.home.startswith(listing.root):
            maps[place.home].append(file)
    maps_by_home = {
        home: files + name_files([file for file in listing.files if folder_of(file) == home])
        for home, files in maps.items()
        if any(_place(file).folder == _OBJECT_MAPS for file in files)
    }
    label_sets = []
    for files in listing.nested_sets(with_suffix([chosen] if chosen else listing.files, ".xml"), "annotations"):
        if any(map(is_voc, files[:20])):
            homes = sorted({_place(file).home for file in files}) if maps_by_home else []
            masks = [file for home in homes for file in maps_by_home.pop(home, [])]
            class_list = {os.path.join(folder_of(folder_of(files[0])), _CLASS_LIST)}.intersection(listing.files)
            lists = [*split_lists(files[0], listing.files), *class_list.difference(masks)]
            label_sets.append(LabelSet("voc", folders_of(files), files + masks + lists))
    for homes in listing.across_splits(maps_by_home):
        files = [file for home in homes for file in maps_by_home[home]]
        label_sets.append(LabelSet("voc", homes, files + split_lists(files[0], listing.files)))
    return label_sets


def split_lists(label_file: str, files: list[str]) -> list[str]:
    """Those of `files` that list splits, in the `ImageSets` beside a label file's folder."""
    lists = [file for file in with_suffix(files, ".txt") if stem(file).lower() in _LISTS]
    image_sets = os.path.join(folder_of(folder_of(label_file)), "imagesets").lower()
    tasks = ["main", "", "segmentation"] if label_file.lower().endswith(".xml") else ["segmentation", "main", ""]
    for task in tasks:
        folder = os.path.join(image_sets, task).rstrip(os.sep)
        if inside := [file for file in lists if folder_of(file).lower() == folder]:
            return inside
    return []


def list_splits(files: list[str], into: Annotations) -> None:
    lists = [file for file in with_suffix(files, ".txt") if stem(file).lower() in _LISTS]
    photos: dict[str, set[str]] = defaultdict(set)
    for file in lists:
        split = "trainval" if stem(file).lower() == "trainval" else str(split_named(stem(file)))
        photos[split].update(photo for name in read_lines(file) for photo in into.photos.find(name, file) or [name])
    photos["train"] |= photos["trainval"] - photos["val"]
    if lists:
        into.list_splits(photos, lists[0])


def read(files: list[str], into: Annotations) -> None:
    list_splits(files, into)
    xml_files = with_suffix(files, ".xml")
    for file in with_suffix(files, os.sep + _CLASS_LIST):
        into.offered_classes += [name for name in _listed_classes(file) if not NO_CLASS.fullmatch(name)]
    stems = {folded(stem(file)) for file in xml_files}
    maps = _Maps(files, numbered=not xml_files)
    for file in xml_files:
        split = into.listing.split_of_folder(file)
        try:
            root = _parse(file)
            segments = maps.take(file, read=into.wants_masks)
        except (UnreadableFile, UnreadableImage) as error:
            cause = error.cause if isinstance(error, UnreadableFile) else str(error)
            into.set_aside(into.image(stem(file), file, split=split), "unreadable_labels", cause)
            continue
        size = _declared_size(root)
        if not all(size):
            into.report(file, None, "missing_size", "repaired", "<size> is missing or 0, so the image's own is used")
        reference = own_photo(file, (root.findtext("filename") or "").strip(), stems, into)
        image = into.image(reference, file, size=size if all(size) or not segments else segments.size, split=split)
        objects = [
            found
            for position, element in enumerate(root.findall("object"), 1)
            for found in _objects(element, image, file, position, into)
        ]
        _add(objects, segments, image, file, into)
    for file in maps.untaken():
        split = into.listing.split_of_folder(file)
        try:
            segments = maps.take(file, read=True)
        except UnreadableImage as error:
            into.set_aside(into.image(stem(file), file, split=split), "unreadable_labels", str(error))
            continue
        assert segments
        _add([], segments, into.image(stem(file), file, size=segments.size, split=split), file, into)


def _listed_classes(file: str) -> list[str]:
    """Lines of `name:colour:parts:actions`."""
    return [line.rsplit(":", 3)[0] for line in read_lines(file) if not line.startswith("#")]


class _Maps:
    """The segmentation maps, each of which goes with the label file of its stem in a neighbouring folder."""

    def __init__(self, files: list[str], numbered: bool) -> None:
        self._names = class_names_by_value(files)
        self._numbered = numbered
        self._objects, self._classes = (
            {self._key(file): file for file in with_suffix(files, ".png") if _place(file).folder == folder}
            for folder in (_OBJECT_MAPS, _CLASS_MAPS)
        )

    def take(self, file: str, *, read: bool) -> Segments | None:
        object_file = self._objects.pop(self._key(file), None) if self._objects else None
        if not (object_file and read):
            return None
        segments = read_segments(object_file, self._classes.get(self._key(file)), self._names, numbered=self._numbered)
        has_no_classes = self._numbered and not self._classes
        return segments._replace(class_names=[SOLE_CLASS] * len(segments.masks)) if has_no_classes else segments

    def untaken(self) -> list[str]:
        return list(self._objects.values())

    @staticmethod
    def _key(file: str) -> tuple[str, str]:
        home, _, name = _place(file)
        return home, name


def _add(objects: list[_Object], segments: Segments | None, image: int, file: str, into: Annotations) -> None:
    masks = dict(enumerate(segments.masks)) if segments else {}
    matches = match_boxes(segments, [found.box for found in objects]) if segments else {}
    for row, (position, class_name, box, is_difficult) in enumerate(objects):
        mask = masks.pop(matches[row]) if row in matches else None
        kind: MaskKind | None = "counts" if mask else None
        into.add(image, class_name, file, position, box, mask_kind=kind, mask=mask, is_difficult=is_difficult)
    for index, mask in masks.items():
        if segments and (name := segments.class_names[index]):
            into.add(image, name, file, None, mask_kind="counts", mask=mask)
        else:
            into.drop(
                image, file, None, "bad_object", "a mask has no <object>, and no named class in SegmentationClass"
            )


def _parse(file: str) -> Element:
    root = read_xml(file, "annotation")
    if root.find("object") is None and root.find(".//bndbox") is not None:
        raise UnreadableFile(file, "its boxes are not in <object> elements directly under <annotation>")
    return root


def _declared_size(root: Element) -> tuple[int, int]:
    """The (width, height) in `<size>`, with 0 for what is missing."""
    size = root.find("size")
    if size is None:
        return 0, 0
    return pixel_count(size.findtext("width")), pixel_count(size.findtext("height"))


def _objects(element: Element, image: int, file: str, position: int, into: Annotations) -> Iterator[_Object]:
    """One for each box of an <object>. A <part>'s own are not among them."""
    name = element.findtext("name") or ""
    boxes = element.findall("bndbox") or element.findall("robndbox")
    if not boxes or not name.strip():
        into.drop(image, file, position, "bad_object", f"object {position} has no <name> or no <bndbox>")
        return
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true", "yes")
    for box in boxes:
        try:
            if box.tag == "robndbox":  # roLabelImg's
                x, y, width, height, radians = _numbers(box, ("cx", "cy", "w", "h", "angle"))
                corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
                yield _Object(position, name, into.unrotated(corners, math.degrees(radians), file, position), difficult)
            elif upright := _corners(box, image, file, position, into):
                yield _Object(position, name, into.unrotated(upright, _rotation(element), file, position), difficult)
        except ValueError as error:
            into.drop(image, file, position, "bad_object", f"object {position} has {error}")


def _numbers(parent: Element, tags: Sequence[str]) -> list[float]:
    texts = [parent.findtext(tag) or "" for tag in tags]
    try:
        return numbers(texts)
    except ValueError:
        raise ValueError(f"{texts} for {', '.join(tags)}, which are not all numbers") from None


def _rotation(element: Element) -> float:
    """CVAT writes it among an object's attributes."""
    for attribute in element.iterfind("attributes/attribute"):
        if attribute.findtext("name") == "rotation":
            return _numbers(attribute, ["value"])[0]
    return 0


def _corners(box: Element, image: int, file: str, position: int, into: Annotations) -> Box | None:
    xmin, ymin, xmax, ymax = _numbers(box, _CORNERS)
    if xmax == xmin and ymax == ymin:
        into.drop(image, file, position, "empty_box", f"object {position} is a single point: a stray click")
        return None
    if xmax < xmin - 1 or ymax < ymin - 1:
        into.report(file, position, "swapped_corners", "repaired", f"object {position} has its corners swapped")
        xmin, xmax = sorted((xmin, xmax))
        ymin, ymax = sorted((ymin, ymax))
    # VOC counts pixels from 1 and includes the last, so only the first corner moves; some tools write 0.
    return xmin - 1 if xmin else 0, ymin - 1 if ymin else 0, xmax, ymax


def write(dataset: Dataset, folder: Path) -> list[str]:
    (folder / "Annotations").mkdir()
    lists = defaultdict(list)
    for image, copy, objects in copy_photos(dataset, folder / "JPEGImages", by_split=False):
        root = with_texts(Element("annotation"), filename=copy.name)
        with_texts(SubElement(root, "size"), width=image.width, height=image.height, depth=3)
        for instance in objects:
            element = with_texts(
                SubElement(root, "object"), name=instance.class_name, difficult=int(instance.is_difficult)
            )
            with_texts(
                SubElement(element, "bndbox"),
                xmin=instance.x1 + 1,
                ymin=instance.y1 + 1,
                xmax=instance.x2,
                ymax=instance.y2,
            )
        ElementTree.indent(root)
        ElementTree.ElementTree(root).write(folder / "Annotations" / f"{copy.stem}.xml", encoding="utf-8")
        lists[image.split].append(f"{copy.stem}\n")
    for split, names in lists.items():
        if split:
            (folder / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
            (folder / "ImageSets/Main" / f"{split}.txt").write_text("".join(names), encoding="utf-8")
    (folder / _CLASS_LIST).write_text("".join(f"{name}:::\n" for name in dataset.classes), encoding="utf-8")
    return cannot_hold(dataset, "masks", "attributes", "crowd flags")
