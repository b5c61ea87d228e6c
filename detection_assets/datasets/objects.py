"""What splitting and the audit need to know of the objects, read from their file without holding it."""

import hashlib
from collections.abc import Collection, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from detection_assets.geometry.boxes import XYXY, box_area
from detection_assets.store import tables


def read_objects(path: Path, images: pd.DataFrame, classes: Collection[str]) -> pd.DataFrame:
    """A table of `INSTANCES` in about 14 bytes a row.

    `image` is a position in `images`, `class_name` is a category, and `side` is the box's geometric mean side.
    An object `is_scored` unless it is a crowd or difficult.
    """
    names = sorted(classes)
    count = tables.count_rows(path)
    codes = np.empty(count, np.int32)
    sides = np.empty(count)
    scored = np.empty(count, bool)
    ids = [pa.array([], pa.string())]
    lengths = [np.zeros(0, int)]
    for rows, batch in tables.read_batches(path, ["image_id", "class_name", *XYXY, "is_crowd", "is_difficult"]):
        codes[rows] = tables.positions(batch["class_name"], names)
        sides[rows] = np.sqrt(box_area(np.column_stack([batch[name] for name in XYXY])))
        scored[rows] = pc.invert(pc.or_(batch["is_crowd"], batch["is_difficult"]))
        runs = pc.run_end_encode(batch["image_id"])
        ids.append(runs.values)
        lengths.append(np.diff(runs.run_ends, prepend=0))
    image = tables.positions(pa.chunked_array(ids), images.image_id).repeat(np.concatenate(lengths))
    columns = {
        "image": image,
        "class_name": pd.Categorical.from_codes(codes, names),
        "side": sides,
        "is_scored": scored,
    }
    return pd.DataFrame(columns, copy=False)


def object_digests(path: Path, objects: pd.DataFrame, image_count: int) -> pd.api.extensions.ExtensionArray:
    """For each image, a hash of all that the table says of its objects, in their order, but for the image's id."""
    digests = np.zeros(image_count, "S24")
    for image, pieces in groupby(_contents(path, objects.image.to_numpy()), itemgetter(0)):
        digests[image] = hashlib.sha256(b"".join(piece for _, piece in pieces)).hexdigest()
    return pd.array(pa.array(digests).cast(pa.large_string()), dtype=str)


def attributes_of(path: Path, chosen: np.ndarray) -> set[str]:
    """Of the rows that are `chosen`."""
    names: set[str] = set()
    for rows, batch in tables.read_batches(path, ["attributes"]):
        names.update(pc.list_flatten(batch["attributes"].filter(chosen[rows])).unique().to_pylist())
    return names


def _contents(path: Path, images: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """Each image with its objects' bytes. One that spans two batches comes twice."""
    for rows, batch in tables.read_batches(path, tables.INSTANCES.names[1:]):
        own = images[rows]
        joined = pc.binary_join_element_wise(*map(_as_bytes, batch.columns), b"\0")
        _, offsets, content = (buffer and buffer.to_pybytes() for buffer in joined.buffers())
        firsts = np.flatnonzero(np.diff(own, prepend=-1))
        bounds = np.frombuffer(offsets, np.int32)[[*firsts, len(own)]].tolist()
        yield from zip(own[firsts].tolist(), map(content.__getitem__, map(slice, bounds, bounds[1:])), strict=True)


def _as_bytes(column: pa.Array) -> pa.Array:
    if pa.types.is_list(column.type):
        column = pc.binary_join(column, "\x1f")
    elif pa.types.is_floating(column.type):
        column = column.view(pa.binary(8))
    elif pa.types.is_boolean(column.type):
        column = column.cast(pa.string())
    return column.cast(pa.binary()).fill_null(b"")
