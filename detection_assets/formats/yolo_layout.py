"""Which of a folder's files are YOLO labels, and what the others say of their classes and splits."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.images import IMAGE_SUFFIXES
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import (
    PHOTO_FOLDER,
    folded,
    folder_of,
    shared_ending,
    split_named,
    stem,
    with_suffix,
)
from detection_assets.datasets.text import UnreadableFile, read_head, read_lines, read_text
from detection_assets.formats.base import LabelSet, folders_of, names_by_id

_NAME_LISTS = ("classes", "labels", "_darknet")
_IMAGE_LISTS = ("trainval", "train", "val", "valid", "validation", "test")
_SUFFIX = "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES).encode()
_ROW = re.compile(rb"^\W*\d[\d.]*([\s,;]+-?\d*[.,]?\d[\de.-]*){4}", re.MULTILINE)
_PHOTO_LINE = re.compile(rb"\A[^\n]*\.(%b)\s*$" % _SUFFIX, re.IGNORECASE | re.MULTILINE)
_MAPPING_ROW = re.compile(rb"\.(%b)\W+[^\n]*\.txt\W*$" % _SUFFIX, re.IGNORECASE | re.MULTILINE)
_CONFIG_KEYS = re.compile(rb"^\W*names\W*:|\A(?=.*^nc:)(?=.*^train:)", re.MULTILINE | re.DOTALL)
_LABELS = f"{os.sep}labels{os.sep}"


class ClassList(NamedTuple):
    names: dict[str, str]  # by index, as text
    is_pose: bool = False


def has_helpers_name(path: str) -> bool:
    return stem(path).lower() in (*_NAME_LISTS, *_IMAGE_LISTS)


def _holds(path: str, pattern: re.Pattern[bytes]) -> bool:
    return bool(pattern.search(read_head(path)))


@dataclass(frozen=True)
class Layout:
    """Some files by their roles, given the photos."""

    files: list[str]
    photos: list[str]

    @cached_property
    def labels(self) -> list[str]:
        """A README among the labels is not one, but a label file whose photo is missing is."""

        def is_labels(file: str) -> bool:
            has_photo = folded(stem(file)) in self._stems
            if has_helpers_name(file):  # there may be both a photo and a list named `test`
                return has_photo and (_holds(file, _ROW) or not read_head(file).strip())
            return has_photo or (_holds(file, _ROW) and not _holds(file, _PHOTO_LINE))

        return list(filter(is_labels, with_suffix(self.files, ".txt")))

    @cached_property
    def name_lists(self) -> list[str]:
        named = [file for file in self._other_texts if stem(file).lower() in _NAME_LISTS]
        return with_suffix(self.files, ".names", ".labels") + named

    @cached_property
    def image_lists(self) -> list[str]:
        return [file for file in self._other_texts if stem(file).lower() in _IMAGE_LISTS or _holds(file, _PHOTO_LINE)]

    @cached_property
    def configs(self) -> list[str]:
        return [file for file in with_suffix(self.files, ".yaml", ".yml") if _holds(file, _CONFIG_KEYS)]

    @cached_property
    def mappings(self) -> list[str]:
        """The `img,label` CSVs."""
        return [file for file in with_suffix(self.files, ".csv") if _holds(file, _MAPPING_ROW)]

    def own_photo(self, label_file: str) -> str | None:
        """The photo beside a label file, or at the same place under `images`."""
        above, labels, below = label_file.rpartition(_LABELS)
        places = [label_file, f"{above}{os.sep}images{os.sep}{below}"] if labels else [label_file]
        return next(filter(None, (self._by_place.get(place.rpartition(".")[0]) for place in places)), None)

    def has_photos(self, files: Iterable[str]) -> bool:
        return any(folded(stem(file)) in self._stems for file in files)

    @cached_property
    def _other_texts(self) -> list[str]:
        return sorted(set(with_suffix(self.files, ".txt")) - set(self.labels))

    @cached_property
    def _stems(self) -> set[str]:
        return {folded(stem(photo)) for photo in self.photos}

    @cached_property
    def _by_place(self) -> dict[str, str | None]:
        """None where photos differ only in their suffixes."""
        photos: dict[str, str | None] = {}
        for photo in self.photos:
            place = photo.rpartition(".")[0]
            photos[place] = None if place in photos else photo
        return photos


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    if chosen and not chosen.lower().endswith((".txt", ".csv", ".yaml", ".yml", ".names", ".labels", ".data")):
        return []
    layout = Layout(listing.files, listing.photos)
    if inner := _own_folder([chosen] if chosen in layout.configs else layout.configs, layout.labels):
        others = set(layout.labels) - {file for file in layout.labels if file.startswith(inner + os.sep)}
        layout = Layout([file for file in listing.files if file not in others], listing.photos)
    helpers = [*layout.name_lists, *layout.image_lists]
    if chosen and chosen not in (*layout.mappings, *layout.configs, *helpers) and not chosen.lower().endswith(".data"):
        return []

    def label_set(entries: list[str], files: list[str]) -> LabelSet:
        folders = folders_of(files)
        configs = [chosen] if chosen in layout.configs else _nearest_configs(layout.configs, folders)
        # A `data.yaml` may name a list that lies anywhere.
        lists = layout.image_lists if configs else _above(layout.image_lists, folders)
        names = _above(layout.name_lists, folders)
        return LabelSet("yolo", entries, [*with_suffix(entries, ".csv"), *configs, *names, *lists, *files])

    if layout.mappings and (not chosen or chosen in layout.mappings):
        return [
            label_set(group, layout.labels) for group in listing.across_splits([chosen] if chosen else layout.mappings)
        ]
    groups = [
        files for files in listing.nested_sets(layout.labels, "labels") if any(_holds(file, _ROW) for file in files)
    ]
    # Without photos of their own, folders of rows are somebody's predictions.
    groups = list(filter(layout.has_photos, groups)) or groups
    return [label_set(folders_of(files), files) for files in _joined(groups, layout)]


def _own_folder(configs: list[str], labels: list[str]) -> str | None:
    """The folder that the only `data.yaml` gives as its `path`, if that holds labels."""
    if len(configs) != 1:
        return None
    try:
        folder = os.path.normpath(os.path.join(folder_of(configs[0]), str(_read_config(configs[0]).get("path"))))
    except UnreadableFile:  # it may not be this format's, and reading will say so if it is
        return None
    return folder if any(file.startswith(folder + os.sep) for file in labels) else None


def _joined(groups: list[list[str]], layout: Layout) -> list[list[str]]:
    """Folders that label different photos are one dataset, if their classes are named and no `data.yaml` parts them."""
    at_home = [files for files in groups if any(map(layout.own_photo, files))]
    configs = {tuple(_nearest_configs(layout.configs, folders_of(files))) for files in at_home}
    all_named = all(_above([*layout.configs, *layout.name_lists], folders_of(files)) for files in at_home)
    if len(at_home) < 2 or len(configs) > 1 or not all_named:
        in_labels = [files for files in groups if _LABELS in files[0]]
        return in_labels if layout.configs and len(in_labels) == 1 else groups
    return [sorted(file for files in at_home for file in files), *(files for files in groups if files not in at_home)]


def _above(files: Iterable[str], folders: Collection[str]) -> list[str]:
    """Those that lie in or above any of the folders."""
    ancestors = _with_ancestors(folders)
    return [file for file in files if folder_of(file) in ancestors]


def _with_ancestors(folders: Iterable[str]) -> set[str]:
    return {str(ancestor) for folder in folders for ancestor in (folder, *Path(folder).parents)}


def _nearest_configs(configs: list[str], folders: Collection[str]) -> list[str]:
    """At most one: `data.yaml` before other names, then the nearest."""
    return sorted(_above(configs, folders), key=lambda file: (stem(file) != "data", -len(file)))[:1]


def class_lists(layout: Layout) -> dict[str, ClassList]:
    """For each folder of labels: the list nearest above it, a `data.yaml` before another in its folder."""
    configs = {file: _read_config(file) for file in layout.configs}
    is_pose = any("kpt_shape" in config for config in configs.values())
    names = {file: read_names(file) for file in (*configs, *layout.name_lists)}
    names = {file: listed for file, listed in names.items() if listed}
    lists = {}
    for folder in folders_of(layout.labels):
        candidates = _above(names, [folder]) or list(names)
        nearest = max(candidates, key=lambda file: len(folder_of(file)), default=None)
        lists[folder] = ClassList(names[nearest] if nearest else {}, is_pose)
    return lists


def read_names(file: str) -> dict[str, str]:
    """The classes by index, from a `data.yaml` or a list with a name a line."""
    is_config = file.lower().endswith((".yaml", ".yml"))
    return _names(_read_config(file).get("names", []) if is_config else read_lines(file), file)


def _read_config(file: str) -> dict[str, Any]:
    try:
        config = YAML(typ="base").load(read_text(file))  # this loader leaves `007` and `no` as text
    except (YAMLError, RecursionError) as error:
        raise UnreadableFile(file, f"it is not valid YAML: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("names", []), list | dict):
        raise UnreadableFile(file, "its `names` is not a list or a mapping")
    return config


def _names(written: list[Any] | dict[Any, Any], file: str) -> dict[str, str]:
    names = dict(enumerate(written)) if isinstance(written, list) else written
    if not all(str(key).isdecimal() and isinstance(name, str) for key, name in names.items()):
        raise UnreadableFile(file, "its `names` must map whole numbers to names")
    return names_by_id({"id": int(key), "name": name} for key, name in names.items())


def list_splits(layout: Layout, into: Annotations) -> None:
    """By `data.yaml`, or else by lists that are named for their splits."""
    photos: dict[str, set[str]] = defaultdict(set)
    for config in layout.configs:
        values = _read_config(config)
        start = _own_folder([config], layout.labels) or folder_of(config)
        for key in ("train", "val", "valid", "validation", "test"):
            entries = values.get(key) or []
            for entry in entries if isinstance(entries, list) else [entries]:
                photos[str(split_named(key))].update(_entry_photos(str(entry), start, layout, into))
    if any(photos.values()):
        into.list_splits(photos, layout.configs[0])
        return
    lists = [file for file in layout.image_lists if split_named(stem(file))]
    for file in lists:
        photos["trainval" if "trainval" in stem(file).lower() else str(split_named(stem(file)))] |= _listed(file, into)
    photos["train"] |= photos["trainval"] - photos["val"]
    if lists:
        into.list_splits(photos, lists[0])


def _entry_photos(entry: str, start: str, layout: Layout, into: Annotations) -> Iterable[str]:
    """An entry is a photo, a list of photos or a folder to search. It leads from `start`, or is another machine's."""
    if entry.lower().endswith(IMAGE_SUFFIXES):
        return into.photos.find(entry, os.path.join(start, ""))
    if entry.lower().endswith(".txt"):
        listed = _best_fit(layout.image_lists, entry, start)
        return _listed(listed, into) if listed else ()
    inside = [
        folder for folder in _with_ancestors(folders_of(layout.photos)) if folder.startswith(into.listing.image_root)
    ]
    folder = _best_fit(inside, entry, start)
    return [photo for photo in layout.photos if photo.startswith(folder + os.sep)] if folder else ()


def _best_fit(paths: Collection[str], entry: str, start: str) -> str | None:
    """The path that an entry leads to, or else the only one that ends most like it."""
    entry = entry.replace("\\", "/")
    if (exact := os.path.normpath(os.path.join(start, entry))) in paths:
        return exact
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    fits = {path: shared_ending(path.split(os.sep), parts) for path in paths}
    most = max(fits.values(), default=0)
    best = [path for path, fit in fits.items() if fit == most]
    # A missing `valid/images` is not `train/images`.
    only_the_usual_name = most == 1 and len(parts) > 1 and PHOTO_FOLDER.fullmatch(parts[-1]) and split_named(parts[-2])
    return best[0] if most and len(best) == 1 and not only_the_usual_name else None


def _listed(file: str, into: Annotations) -> set[str]:
    return {photo for reference in read_lines(file) for photo in into.photos.find(reference, file)}
