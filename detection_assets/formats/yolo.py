"""YOLO text: a file an image, of `class cx cy w h` or `class x y x y …` rows in fractions of the image."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ruamel.yaml import YAML, YAMLError

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import IMAGE_SUFFIXES
from detection_assets.datasets.listing import Listing, folded, split_named, stem, with_suffix
from detection_assets.datasets.photos import photo_key, shared_ending
from detection_assets.datasets.text import UnreadableFile, csv_rows, read_lines, read_text
from detection_assets.formats.base import LabelSet, cannot_hold, copy_photos, folders_of, names_by_id, numbers
from detection_assets.geometry.outlines import outline

_NAME_LISTS = ("classes", "labels", "_darknet")
_IMAGE_LISTS = ("train", "trainval", "val", "valid", "validation", "test")
_ROW = re.compile(rb"^\W*\d[\d.]*([\s,;]+-?\d*[.,]?\d[\de.-]*){4}", re.MULTILINE)
_MAPPING_ROW = re.compile(rb"\.(jpe?g|png|bmp|webp|tiff?)\W+[^\n]*\.txt\W*$", re.IGNORECASE | re.MULTILINE)
_NAMES_KEY = re.compile(rb"^\W*names\W*:", re.MULTILINE)


class _Config(NamedTuple):
    """A `data.yaml`. Both fields are empty where the dataset has none."""

    file: str
    values: dict[str, object]


def _holds(path: str, pattern: re.Pattern[bytes]) -> bool:
    with open(path, "rb") as file:
        return bool(pattern.search(file.read(20_000).replace(b"\0", b"")))


def is_label_file(path: str) -> bool:
    return path.lower().endswith(".txt") and stem(path).lower() not in (*_NAME_LISTS, *_IMAGE_LISTS)


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    stems = {folded(stem(photo)) for photo in listing.photos}
    texts = list(filter(is_label_file, listing.files))
    # A README among the labels is not one, but a label file whose photo is missing is.
    labels = [file for file in texts if folded(stem(file)) in stems or _holds(file, _ROW)]
    mappings = [file for file in with_suffix(listing.files, ".csv") if _holds(file, _MAPPING_ROW)]
    configs = [file for file in with_suffix(listing.files, ".yaml", ".yml") if _holds(file, _NAMES_KEY)]
    helpers = sorted(set(with_suffix(listing.files, ".names", ".labels", ".txt")) - set(texts))
    if chosen and chosen not in (*mappings, *configs, *helpers) and not chosen.lower().endswith(".data"):
        return []

    def label_set(entries: list[str], files: list[str]) -> LabelSet:
        folders = folders_of(files)

        def above(candidates: list[str]) -> list[str]:
            return [
                file for file in candidates if any(Path(folder).is_relative_to(Path(file).parent) for folder in folders)
            ]

        if chosen in configs:
            config = [chosen]
        else:  # `data.yaml` before other names, then the nearest
            config = sorted(above(configs), key=lambda file: (stem(file) != "data", -len(file)))[:1]
        return LabelSet("yolo", entries, [*with_suffix(entries, ".csv"), *config, *above(helpers), *files])

    if mappings and (not chosen or chosen in mappings):
        groups = listing.across_splits([chosen] if chosen else mappings)
        return [label_set(group, labels) for group in groups]
    groups = [files for files in listing.folders_across_splits(labels) if any(_holds(file, _ROW) for file in files)]
    # Without photos of their own, folders of rows are somebody's predictions.
    paired = [files for files in groups if any(folded(stem(file)) in stems for file in files)] or groups
    if len(paired) > 1 and (configs or len({_labels_folder(files[0]) for files in paired} - {None}) == 1):
        inside = [file for files in paired for file in files if _labels_folder(file)]
        if len({_labels_folder(file) for file in inside}) == 1:  # `labels/` with folders of its own
            paired = [sorted(inside)]
    return [label_set(folders_of(files), files) for files in paired]


def _labels_folder(path: str) -> str | None:
    """The folder that holds the innermost `labels/` on a path, if there is one."""
    parent, separator, _ = path.rpartition(f"{os.sep}labels{os.sep}")
    return parent if separator else None


def read(files: list[str], into: Annotations) -> None:
    names = _class_names(files)
    splits = _listed_splits(files, into)
    into.class_ids.update({name: int(key) for key, name in names.items()})
    columns = 5 if "kpt_shape" in _config(files).values else None  # a pose row is a box, then its keypoints
    for reference, file, split in _label_files(files, into):
        if photos := into.photos.find(reference, file):
            split = splits.get(photos[0]) or split
        image = into.image(reference, file, split=split)
        try:
            text = read_text(file)
        except UnreadableFile as error:
            into.set_aside(image, "unreadable_labels", error.cause)
            continue
        for line, row in enumerate(text.splitlines(), 1):
            if fields := split_row(row):
                _read_row(fields[:columns], names, image, file, line, into)


def split_row(row: str) -> list[str]:
    """A row's fields. Commas separate them only where nothing else does, since they may be decimal commas."""
    fields = row.split()
    if len(fields) == 5 and "," not in row and ";" not in row and "#" not in row:
        return fields
    row = row.partition("#")[0].strip()
    separator = r"[\s;]+|,\s+" if re.search(r"[\s;]", row) else ","
    return [field for field in re.split(separator, row) if field]


def corners(x: float, y: float, width: float, height: float) -> tuple[float, ...]:
    """The xyxy box around the centre (x, y), in the same units."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _read_row(fields: list[str], names: dict[str, str], image: int, file: str, line: int, into: Annotations) -> None:
    try:
        index, *values = numbers(fields)
    except ValueError:
        into.drop(image, file, line, "bad_row", f"{' '.join(fields)[:60]!r} is not a row of numbers")
        return
    key = str(int(index))
    if len(values) != 4 and (len(values) < 6 or len(values) % 2 == 1):
        message = f"{len(values)} numbers follow the class: a box has 4, a polygon 6 or more in pairs"
        into.drop(image, file, line, "bad_row", message)
    elif index < 0 or not index.is_integer() or (names and key not in names):
        message = f"the class {fields[0]} is not one of the {len(names) or 'whole-number'} classes"
        into.drop(image, file, line, "unknown_class", message)
    elif max(values) > 2:
        into.drop(image, file, line, "pixel_units", "the row is in pixel units, not in fractions of the image")
    elif len(values) == 4:
        into.add(image, names.get(key, key), file, line, corners(*values), relative=True)
    else:
        polygon = " ".join(map(str, values))
        into.add(image, names.get(key, key), file, line, relative=True, mask_kind="polygons", mask=polygon)


def _label_files(files: list[str], into: Annotations) -> Iterator[tuple[str, str, str | None]]:
    """Each image's reference, label file and split: by the `img,label` CSVs if there are any."""
    labels = list(filter(is_label_file, files))
    mappings = with_suffix(files, ".csv")
    if not mappings:
        for file in labels:
            yield stem(file), file, into.listing.split_of_folder(file)
    # Where two folders hold the same name, the one nearest the CSV wins.
    by_name = {folded(stem(file)): file for file in sorted(labels, key=len, reverse=True)}
    for mapping in mappings:
        split = split_named(stem(mapping))
        for line, cells in csv_rows(mapping):
            photo_cells = with_suffix(cells, *IMAGE_SUFFIXES)
            if not photo_cells:
                continue
            photo = photo_cells[0]
            label_cells = with_suffix(cells, ".txt")
            if label_cells and (label_file := by_name.get(photo_key(label_cells[0][: -len(".txt")]))):
                yield photo, label_file, split
            else:
                image = into.image(photo, mapping, line, split=split)
                into.set_aside(image, "missing_labels", f"the label file of {photo} was not found")


def _config(files: list[str]) -> _Config:
    for file in with_suffix(files, ".yaml", ".yml"):
        try:
            config = YAML(typ="safe").load(read_text(file))
        except (YAMLError, RecursionError) as error:
            raise UnreadableFile(file, f"it is not valid YAML: {error}") from None
        if not isinstance(config, dict) or not isinstance(config.get("names"), list | dict):
            raise UnreadableFile(file, "its `names` is not a list or a mapping")
        return _Config(file, config)
    return _Config("", {})


def _class_names(files: list[str]) -> dict[str, str]:
    """The names by class index as text: from `data.yaml`, or else from a list of names. Empty without either."""
    config = _config(files)
    names = config.values.get("names")
    lists = with_suffix(files, ".names", ".labels")
    lists += [file for file in with_suffix(files, ".txt") if stem(file).lower() in _NAME_LISTS]
    if names is None and lists:
        names = read_lines(lists[0])
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        names = {}
    if not all(str(key).isdecimal() and not isinstance(name, list | dict) for key, name in names.items()):
        raise UnreadableFile(config.file, "its `names` must map whole numbers to names")
    return names_by_id({"id": int(key), "name": str(name)} for key, name in names.items())


def _listed_splits(files: list[str], into: Annotations) -> dict[str, str]:
    """Photos' splits by `train.txt` lists, and by the folders in `data.yaml`, which may be another machine's."""
    splits = {}
    config = _config(files).values
    folders = folders_of(into.listing.photos)
    splits_by_folder: dict[str, list[str]] = {}
    for split in ("train", "val", "test"):
        entries = config.get(split) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            parts = re.split(r"[\\/]+", entry.rstrip("/\\") if isinstance(entry, str) else "")
            fits = [shared_ending(folder.split(os.sep), parts) for folder in folders]
            if any(fits) and fits.count(max(fits)) == 1:
                splits_by_folder.setdefault(folders[fits.index(max(fits))], []).append(split)
    if splits_by_folder:
        for photo in into.listing.photos:
            folder_splits = splits_by_folder.get(os.path.dirname(photo), [])
            if len(folder_splits) == 1:
                splits[photo] = folder_splits[0]
    lists = [file for file in with_suffix(files, ".txt") if stem(file).lower() in _IMAGE_LISTS]
    for file in sorted(lists, key=lambda file: _IMAGE_LISTS.index(stem(file).lower())):
        for reference in read_lines(file):
            splits |= dict.fromkeys(into.photos.find(reference, file), str(split_named(stem(file))))
    return splits


def write(dataset: Dataset, folder: Path) -> list[str]:
    classes = {name: index for index, name in enumerate(dataset.classes)}
    splits = set()
    for image, copy, objects in copy_photos(dataset, folder / "images", by_split=True):
        rows = []
        for instance in objects:
            if isinstance(instance.rle, str):
                points = outline(instance.rle, image.height, image.width)
            else:
                ends = np.array([[instance.x1, instance.y1], [instance.x2, instance.y2]])
                points = np.stack([ends.mean(axis=0), ends[1] - ends[0]])  # centre, size
            values = (points / [image.width, image.height]).ravel()
            rows.append(f"{classes[instance.class_name]} {' '.join(f'{value:.8g}' for value in values)}\n")
        (folder / "labels" / image.split).mkdir(parents=True, exist_ok=True)
        (folder / "labels" / image.split / f"{copy.stem}.txt").write_text("".join(rows))
        splits.add(image.split)
    config = {split: f"images/{split}" for split in sorted(splits) if split} or {"train": "images", "val": "images"}
    YAML().dump(config | {"names": dict(enumerate(classes))}, folder / "data.yaml")
    return cannot_hold(dataset, "attributes", "crowd flags", "difficult flags")
