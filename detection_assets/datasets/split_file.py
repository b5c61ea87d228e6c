"""The `splits:` file, which pins images to splits."""

from collections.abc import Collection
from typing import NamedTuple

import pandas as pd

from detection_assets.datasets.image_names import ImageNames
from detection_assets.datasets.paths import split_named
from detection_assets.datasets.photos import photo_key
from detection_assets.datasets.text import Columns, cells_by_role, column_key, columns_by_role, csv_table, unguarded
from detection_assets.errors import UserError

_HEADINGS = {
    "image": ("imageid", "filename", "imagename", "imagepath", "image", "file", "path", "id"),
    "split": ("split", "subset"),
    "hash": ("contenthash",),
}


class Assignment(NamedTuple):
    image_id: str
    content_hash: str  # empty if the file gives none
    split: str


def read_split_file(path: str, images: pd.DataFrame, unusable: Collection[str]) -> list[Assignment]:
    """Its rows, by the ids of `images`. `unusable` names the dataset's other images.

    A row with a content hash was exported, so its photo may have gone since. Any other must name an image.
    """
    table = csv_table(path, _columns, "the columns `image_id` and `split`")
    rows = [(line, cells_by_role(table.columns, cells)) for line, cells in table.rows]
    heading = column_key(table.header[table.columns["image"]])
    names = ImageNames(images)
    written = {unguarded(row["image"]) for _, row in rows}
    by_id = "hash" in table.columns or names.are_ids(written, expected=heading.endswith("id"))
    passed_over = set(map(photo_key, unusable))
    pins: dict[str, Assignment] = {}
    for line, row in rows:
        name = unguarded(row["image"])
        if not (split := split_named(row["split"])):
            raise UserError(f"{path}, line {line}: the split {row['split']!r} is not train, val or test.")
        ids = names.find(name, by_id=by_id)
        if len(ids) > 1 and not row.get("hash"):
            raise UserError(f"{path}, line {line}: {name} could be {' or '.join(ids[:3])}.")
        if not (ids or row.get("hash") or photo_key(name) in passed_over):
            raise UserError(f"{path}, line {line}: {name!r} is neither the id nor the file name of an image.")
        image_id = ids[0] if len(ids) == 1 else name
        first = pins.setdefault(image_id, Assignment(image_id, row.get("hash", ""), split))
        if first.split != split:
            raise UserError(f"{path}, line {line}: {name} is in both {first.split} and {split}.")
    return list(pins.values())


def _columns(header: list[str]) -> Columns:
    columns = columns_by_role(header, _HEADINGS)
    return columns if {"image", "split"} <= set(columns) else {}
