"""Pascal VOC: an XML file an image, with splits in `ImageSets/Main`."""

import os
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.listing import Listing, folded, split_named, stem, with_suffix
from detection_assets.datasets.photos import photo_key
from detection_assets.datasets.text import UnreadableFile, read_bytes, read_text
from detection_assets.formats.base import LabelSet, cannot_hold, copy_photos, folders_of, numbers, pixel_count

# In rising order of precedence: an image listed twice is kept out of the earlier split.
_LISTS = ("trainval", "train", "val", "valid", "validation", "test")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    def is_voc(path: str) -> bool:
        with open(path, "rb") as file:
            head = file.read(2000).replace(b"\0", b"").lower()
        return b"<annotation" in head and b"<annotations" not in head

    lists = [file for file in with_suffix(listing.files, ".txt") if stem(file).lower() in _LISTS]
    label_sets = []
    for files in listing.folders_across_splits(with_suffix([chosen] if chosen else listing.files, ".xml")):
        if any(map(is_voc, files[:20])):
            label_sets.append(LabelSet("voc", folders_of(files), files + _split_lists_for(files[0], lists)))
    return label_sets


def _split_lists_for(xml_file: str, lists: list[str]) -> list[str]:
    """Those of `lists` in the `ImageSets/Main` beside an XML file's folder, or else in `ImageSets` itself."""
    image_sets = os.path.join(os.path.dirname(os.path.dirname(xml_file)), "imagesets").lower()
    for folder in (os.path.join(image_sets, "main"), image_sets):
        if inside := [file for file in lists if os.path.dirname(file).lower() == folder]:
            return inside
    return []


def read(files: list[str], into: Annotations) -> None:
    splits: dict[str, str | None] = {}
    for file in sorted(with_suffix(files, ".txt"), key=lambda file: _LISTS.index(stem(file).lower())):
        splits |= {photo_key(name): split_named(stem(file)) for name in read_text(file).splitlines()}
    stems = {folded(stem(file)) for file in with_suffix(files, ".xml")}
    for file in with_suffix(files, ".xml"):
        name = stem(file)
        split = splits.get(folded(name)) or into.listing.split_of_folder(file)
        try:
            root = _parse(file)
        except UnreadableFile as error:
            into.set_aside(into.image(name, file, split=split), "unreadable_labels", error.cause)
            continue
        size = _declared_size(root)
        # Files get renamed and `<filename>` does not, so it counts only where it agrees or nothing else does.
        filename = (root.findtext("filename") or "").strip()
        only_lead = photo_key(filename) not in stems and not into.photos.find(name, file)
        trusted = (stem(filename) == name or only_lead) and into.photos.find(filename, file)
        image = into.image(filename if trusted else name, file, size=size, split=split)
        if not all(size):
            into.report(file, None, "missing_size", "repaired", "<size> is missing or 0, so the image's own is used")
        for position, element in enumerate(root.findall("object"), 1):
            _read_object(element, image, file, position, into)


def _parse(file: str) -> Element:
    data = read_bytes(file)
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise UnreadableFile(file, "it defines XML entities, which are refused")
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UnreadableFile(file, f"it is not valid XML: {error}") from None
    if root.tag != "annotation":  # in capitals or a namespace, its objects would go unseen
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise UnreadableFile(file, f"its root is <{root.tag}>, not <annotation>")
    if root.find("object") is None and root.find(".//bndbox") is not None:
        raise UnreadableFile(file, "its boxes are not in <object> elements directly under <annotation>")
    return root


def _declared_size(root: Element) -> tuple[int, int]:
    """The (width, height) in `<size>`, with 0 for what is missing."""
    size = root.find("size")
    if size is None:
        return 0, 0
    return pixel_count(size.findtext("width")), pixel_count(size.findtext("height"))


def _read_object(element: Element, image: int, file: str, position: int, into: Annotations) -> None:
    name = element.findtext("name") or ""
    box = element.find("bndbox")  # `find` passes over a <part>'s own
    if box is None or not name.strip():
        into.drop(image, file, position, "bad_object", f"object {position} has no <name> or no <bndbox>")
        return
    corners = [box.findtext(corner) or "" for corner in _CORNERS]
    try:
        xmin, ymin, xmax, ymax = numbers(corners)
    except ValueError:
        message = f"object {position} has the corners {corners}, which are not four numbers"
        into.drop(image, file, position, "bad_object", message)
        return
    if xmax == xmin and ymax == ymin:
        into.drop(image, file, position, "empty_box", f"object {position} is a single point: a stray click")
        return
    if xmax < xmin - 1 or ymax < ymin - 1:
        into.report(file, position, "swapped_corners", "repaired", f"object {position} has its corners swapped")
        xmin, xmax = sorted((xmin, xmax))
        ymin, ymax = sorted((ymin, ymax))
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true", "yes")
    # VOC counts pixels from 1 and includes the last, so only the first corner moves; some tools write 0.
    x1 = xmin - 1 if xmin else 0
    y1 = ymin - 1 if ymin else 0
    into.add(image, name, file, position, (x1, y1, xmax, ymax), is_difficult=difficult)


def write(dataset: Dataset, folder: Path) -> list[str]:
    def fill(parent: Element, **texts: object) -> Element:
        for tag, text in texts.items():
            SubElement(parent, tag).text = f"{text:.10g}" if isinstance(text, float) else str(text)
        return parent

    (folder / "Annotations").mkdir()
    lists = defaultdict(list)
    for image, copy, objects in copy_photos(dataset, folder / "JPEGImages", by_split=False):
        root = fill(Element("annotation"), filename=copy.name)
        fill(SubElement(root, "size"), width=image.width, height=image.height, depth=3)
        for instance in objects:
            element = fill(SubElement(root, "object"), name=instance.class_name, difficult=int(instance.is_difficult))
            fill(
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
    return cannot_hold(dataset, "masks", "attributes", "crowd flags")
