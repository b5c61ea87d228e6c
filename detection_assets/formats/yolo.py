"""YOLO text: a file an image, of `class cx cy w h` or `class x y x y …` rows in fractions of the image."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import compress, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset, Dialect
from detection_assets.datasets.images import IMAGE_SUFFIXES
from detection_assets.datasets.paths import folded, folder_of, split_named, stem, with_suffix
from detection_assets.datasets.photos import photo_key
from detection_assets.datasets.text import UnreadableFile, csv_rows, read_text
from detection_assets.errors import UserError
from detection_assets.formats import yolo_layout
from detection_assets.formats.base import cannot_hold, copy_photos, numbers
from detection_assets.formats.yolo_layout import Layout
from detection_assets.geometry.outlines import outline
from detection_assets.geometry.rings import are_convex

REVISION = 2

_SAMPLED_FILES = 200
_BATCH = 1000  # files
_PLAIN_FILE = r"^(({classes})( [01](\.[0-9]*)?){{4}} ?(\r?\n|$))+$"

find = yolo_layout.find


class _LabelFile(NamedTuple):
    image: int
    path: str
    text: str


def read(files: list[str], into: Annotations) -> None:
    layout = Layout(files, into.listing.photos)
    class_lists = yolo_layout.class_lists(layout)
    yolo_layout.list_splits(layout, into)
    into.box_format = "cxcywh"
    into.dialect = Dialect(counts_from_0=True)
    declared = dict.fromkeys((name, int(key)) for names, _ in class_lists.values() for key, name in names.items())
    lists_agree = len(dict(declared.keys())) == len({key for _, key in declared}) == len(declared)
    into.class_ids.update({name: key if lists_agree else None for name, key in declared})
    is_pose = any(is_pose for _, is_pose in class_lists.values())
    if not is_pose and (is_pose := _looks_like_pose(layout)):
        message = "the rows are boxes with keypoints, so only the boxes are read"
        into.report(layout.labels[0], None, "pose_rows", "noted", message)
    texts = _texts(layout, into)
    for names, files_of_list in groupby(texts, lambda file: class_lists[folder_of(file.path)].names):
        while batch := list(islice(files_of_list, _BATCH)):
            for image, file, text in _add_plain_files(batch, names, into):
                for line, row in enumerate(text.splitlines(), 1):
                    if fields := split_row(row):
                        _read_row(fields[:5] if is_pose else fields, names, image, file, line, into)


def _texts(layout: Layout, into: Annotations) -> Iterator[_LabelFile]:
    for reference, file, split in _label_files(layout, into):
        image = into.image(reference, file, split=split)
        try:
            yield _LabelFile(image, file, read_text(file))
        except UnreadableFile as error:
            into.set_aside(image, "unreadable_labels", error.cause)


def _add_plain_files(files: list[_LabelFile], names: dict[str, str], into: Annotations) -> Iterable[_LabelFile]:
    """Add at once those whose every line is a sound box, as programs write them. Returns the others."""
    texts = pa.array([file.text for file in files], pa.large_string())
    classes = "|".join(names) or "0|[1-9][0-9]{0,8}"
    plain = pc.match_substring_regex(texts, _PLAIN_FILE.format(classes=classes)).to_numpy(zero_copy_only=False)
    fields = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts.filter(plain)))
    counts = pc.list_value_length(fields).to_numpy() // 5
    rows = fields.flatten().cast(pa.float64()).to_numpy().reshape(-1, 5)
    indices, codes = np.unique(rows[:, 0], return_inverse=True)
    class_names = [names.get(key, key) for key in map(str, indices.astype(int))]
    owners = np.flatnonzero(plain).repeat(counts)
    into.add_boxes(
        images=np.array([file.image for file in files])[owners],
        class_names=pa.array(class_names, pa.string()).take(codes),
        files=pa.array([file.path for file in files]).take(owners),
        lines=np.arange(1, len(rows) + 1) - (counts.cumsum() - counts).repeat(counts),
        boxes=corners(*rows[:, 1:].T),
        relative=True,
    )
    return compress(files, ~plain)


def split_row(row: str) -> list[str]:
    """A row's fields. Commas separate them only where nothing else does, since they may be decimal commas."""
    fields = row.split()
    if len(fields) == 5 and "," not in row and ";" not in row and "#" not in row:
        return fields
    row = row.partition("#")[0].strip()
    separator = r"[\s;]+|,\s+" if re.search(r"[\s;]", row) else ","
    return [field for field in re.split(separator, row) if field]


def corners(x: Any, y: Any, width: Any, height: Any) -> tuple[Any, ...]:
    """The xyxy box around the centre (x, y), in the same units. It takes numbers or arrays."""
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


def _looks_like_pose(layout: Layout) -> bool:
    """Whether every row is a box and then as many keypoints, each with or without a flag for its visibility."""
    rows = []
    for file in layout.labels[:: len(layout.labels) // _SAMPLED_FILES + 1]:
        with suppress(UnreadableFile, ValueError):
            rows += [numbers(fields[1:]) for fields in map(split_row, read_text(file).splitlines()) if fields]
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 6:
        return False
    centres, sizes, rest = np.split(np.array(rows), [2, 4], axis=1)
    if (np.abs(centres - 0.5) + sizes / 2 <= 0.52).all(axis=1).mean() < 0.95:
        return False
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all() and rest[:, 2::3].any():
        return True
    if rest.shape[1] % 2:
        return False

    def in_box(points: np.ndarray) -> np.ndarray:
        return (np.abs(points - centres[:, None]) <= 0.55 * sizes[:, None]).all(axis=2)

    points = rest.reshape(len(rows), -1, 2)
    shown = points.any(axis=2)
    if in_box(points)[shown].sum() <= 0.95 * shown.sum():
        return False
    # Taken for a box, a small polygon's first two corners hold its others too, but then also the second itself.
    if in_box(sizes[:, None]).mean() < 0.5:
        return True
    # A `data.yaml` would have a `kpt_shape`.
    if layout.configs or are_convex(np.reshape(rows, (len(rows), -1, 2))).mean() > 0.95:
        return False
    raise UserError(
        f"The rows in {layout.labels[0]} could be polygons, or boxes with keypoints. "
        "Add a `data.yaml` with their `names`, and with `kpt_shape` if they are keypoints."
    )


def _label_files(layout: Layout, into: Annotations) -> Iterator[tuple[str, str, str | None]]:
    """Each image's reference, label file and split: by the `img,label` CSVs if there are any."""
    if not layout.mappings:
        for file in layout.labels:
            yield layout.own_photo(file) or stem(file), file, into.listing.split_of_folder(file)
        return
    # Where two folders hold the same name, the one nearest the CSV wins.
    by_name = {folded(stem(file)): file for file in sorted(layout.labels, key=len, reverse=True)}
    for mapping in layout.mappings:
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


def write(dataset: Dataset, folder: Path) -> list[str]:
    classes = {name: index for index, name in enumerate(dataset.classes)}
    splits = set()
    lost_masks = 0
    for image, copy, objects in copy_photos(dataset, folder / "images", by_split=True):
        masks = sum(isinstance(instance.rle, str) for instance in objects)
        as_polygons = masks == len(objects)  # Ultralytics takes all of a file's rows for polygons if one is
        lost_masks += 0 if as_polygons else masks
        rows = [f"{classes[instance.class_name]} {_shape_text(instance, image, as_polygons)}\n" for instance in objects]
        (folder / "labels" / image.split).mkdir(parents=True, exist_ok=True)
        (folder / "labels" / image.split / f"{copy.stem}.txt").write_text("".join(rows))
        splits.add(image.split)
    config = {split: f"images/{split}" for split in sorted(splits) if split}
    notes = cannot_hold(dataset, "attributes", "crowd flags", "difficult flags")
    if lost_masks:
        notes.append(f"A file cannot mix boxes and polygons: {lost_masks} objects beside bare boxes lose their masks.")
    if "val" not in config:
        config["val"] = config.setdefault("train", "images")
        notes.append("The labels give no val, so `val:` names the training photos.")
    config.setdefault("train", config["val"])
    names = {index: DoubleQuotedScalarString(name) for name, index in classes.items()}  # or YAML 1.1 retypes `no`
    YAML().dump(config | {"names": names}, folder / "data.yaml")
    return notes


def _shape_text(instance: Any, image: Any, as_polygon: bool) -> str:
    if as_polygon:
        points = outline(instance.rle, image.height, image.width)
    else:
        ends = np.array([[instance.x1, instance.y1], [instance.x2, instance.y2]])
        points = np.stack([ends.mean(axis=0), ends[1] - ends[0]])  # centre, size
    return " ".join(f"{value:.8g}" for value in (points / [image.width, image.height]).ravel())
