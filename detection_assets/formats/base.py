"""What the formats share."""

import math
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from xml.etree.ElementTree import Element, SubElement

import pandas as pd

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import image_file
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import folded, stem
from detection_assets.datasets.photos import photo_key
from detection_assets.store.files import HashedFile

SOLE_CLASS = "object"  # where the labels name none
NO_CLASS_ATTRIBUTE = "none"  # the value of `class_attribute` that says so
NO_CLASS = re.compile(r"_*(background|bg|void|unlabell?ed|none)_*", re.IGNORECASE)  # names that lists give the ground


@dataclass(frozen=True)
class LabelSet:
    """One dataset's labels in one format."""

    format: str
    entries: list[str]  # what a user would give as `path` to choose this set
    files: list[str]  # every file that its reader opens
    last_resort: bool = False  # it counts only where there is no other


class Reader(Protocol):
    """A format's module. It may also have `write(dataset, folder)`, and a `REVISION` that counts from 1."""

    def find(self, listing: Listing, chosen: str | None) -> list[LabelSet]:
        """The label sets in a listing; with `chosen`, those that this file stands for."""

    def read(self, files: list[str], into: Annotations) -> None:
        """Report what is written in a label set's files. Checking it against the images is shared."""


def folders_of(files: Iterable[str]) -> list[str]:
    return sorted({file.rpartition(os.sep)[0] for file in files})


def own_photo(file: str, written: str, label_stems: Collection[str], into: Annotations) -> str:
    """The reference to the photo of a file that labels one, and names it as `written`.

    Files get renamed and the names in them do not, so such a name counts only where it agrees or nothing else does.
    """
    name = stem(file)
    key = photo_key(written)
    if key != folded(name).strip() and (key in label_stems or into.photos.find(name, file)):
        return name
    folders, _, own_name = written.replace("\\", "/").rpartition("/")
    if folders:  # unless they lead to a photo, they are those of the machine that it was labelled on
        path = os.path.normpath(os.path.join(os.path.dirname(file), folders, own_name))
        if into.photos.find(path, file) == [path]:
            return path
    return own_name if into.photos.find(own_name, file) else name


def names_by_id(entries: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """`{id, name}` entries as a mapping from the id as text. Ids tell apart entries that share a name."""
    names = {as_text(entry["id"]): as_text(entry.get("name") or entry["id"]) for entry in entries}
    counts = pd.Series(list(names.values())).value_counts()
    return {key: name if counts[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def as_text(value: Any) -> str:
    """An id as text, so that `7`, `7.0` and `"7"` are one."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def whole_number_text(text: str) -> str:
    """`7.0` as `7`. pandas writes ids so beside blanks."""
    return re.sub(r"^(\d+)\.0+$", r"\1", text)


def numbers(texts: Sequence[str]) -> list[float]:
    """Finite numbers, with a decimal point or comma."""
    try:
        values = list(map(float, texts))
    except ValueError:
        values = [float(text.replace(",", ".")) for text in texts]
    if not math.isfinite(sum(values)):
        raise ValueError(f"{texts} are not all finite")
    return values


def pixel_count(value: Any) -> int:
    """A declared width or height, or 0 where there is none. Absurd ones stay absurd, for the limit to refuse."""
    try:
        return max(0, min(round(value if isinstance(value, int) else numbers([str(value)])[0]), 2**31))
    except ValueError:
        return 0


def numeric_ids(ids: Mapping[str, Any], first: int) -> dict[str, int]:
    """The labels' own ids if they are all distinct whole numbers, else a count from `first`."""
    if all(isinstance(value, int) for value in ids.values()) and len(set(ids.values())) == len(ids):
        return dict(ids)
    return {name: position for position, name in enumerate(ids, first)}


def copy_photos(dataset: Dataset, folder: Path, *, by_split: bool) -> Iterator[tuple[Any, Path, list[Any]]]:
    """Copy each photo under a stem of its own, and yield its row, its copy and its objects' rows."""
    objects: dict[str, list[Any]] = {image_id: [] for image_id in dataset.images.image_id}
    for instance in dataset.instances.itertuples():
        objects[instance.image_id].append(instance)
    taken: set[str] = set()
    for image in dataset.images.assign(split=dataset.images.split.fillna("")).itertuples():
        name = stem(image.path).strip().lstrip("=+-@") or "image"  # a spreadsheet would run those as formulas
        while name.lower() in taken:
            name = f"{name}_{image.Index}"
        taken.add(name.lower())
        copy = folder / (image.split if by_split else "") / (name + Path(image.path).suffix)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file := image_file(image), HashedFile):
            copy.write_bytes(file.read_bytes())
        else:
            shutil.copyfile(file, copy)
        yield image, copy, objects[image.image_id]


def with_texts(parent: Element, /, **texts: object) -> Element:
    """`parent`, with a child for each tag."""
    for tag, text in texts.items():
        SubElement(parent, tag).text = f"{text:.10g}" if isinstance(text, float) else str(text)
    return parent


def cannot_hold(dataset: Dataset, *features: str) -> list[str]:
    """A sentence for each of a format's missing `features` that the dataset uses."""
    instances = dataset.instances
    counts = {
        "masks": instances.rle.notna().sum(),
        "attributes": (instances.attributes.map(len) > 0).sum(),
        "crowd flags": instances.is_crowd.sum(),
        "difficult flags": instances.is_difficult.sum(),
    }
    return [f"This format cannot hold {name}: {counts[name]} objects lose theirs." for name in features if counts[name]]
