"""What the labelling tools share: drawn shapes, of which several may make one object."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from PIL import Image

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.limits import MAX_PIXELS
from detection_assets.geometry import rle
from detection_assets.geometry.rings import Box, envelope, rectangle

Drawn = TypeVar("Drawn")
Size = tuple[int, int]  # width, height

# What parsing a malformed record can raise
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


class NoArea(Exception):
    """A point or a line. It is no object, and no fault either. The argument is the tool's name for it."""


@dataclass
class Shape:
    """It has one of `box`, `ring` and `mask`, in pixels."""

    class_name: str
    box: Box | None = None
    ring: np.ndarray | None = None
    mask: str | None = None  # an RLE of the image's declared size
    group: Hashable = None  # shapes of one class and group are one object
    attributes: Sequence[str] | None = None
    is_crowd: bool = False
    is_difficult: bool = False
    number: int = field(default=0, init=False)  # within its image, from 1


def parse_shapes(
    records: Sequence[Drawn], parse: Callable[[Drawn], Shape], image: int, file: str, name: str, into: Annotations
) -> list[Shape]:
    """The shapes of the image that is called `name`. The others are reported."""
    shapes = []
    without_area = 0
    for number, record in enumerate(records, 1):
        try:
            shape = parse(record)
            _check(shape)
        except NoArea as kind:
            without_area += 1
            into.report(file, number, "shape_without_area", "noted", f"shape {number} of {name} is a {kind}: no object")
        except MALFORMED as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            into.drop(image, file, number, "bad_shape", f"shape {number} of {name}: {cause}")
        else:
            shape.number = number
            shapes.append(shape)
    if records and without_area == len(records):
        into.set_aside(image, "no_usable_labels", f"{name} is set aside: it has only points and lines")
    return shapes


def add_shapes(shapes: Sequence[Shape], image: int, file: str, size: Size, into: Annotations) -> None:
    objects = defaultdict(list)
    for position, shape in enumerate(shapes):
        objects[position if shape.group is None else (shape.class_name, shape.group)].append(shape)
    for parts in objects.values():
        first = parts[0]
        boxes = [part.box for part in parts if part.box]
        rings = [part.ring for part in parts if part.ring is not None]
        masks = [part.mask for part in parts if part.mask]
        if len(boxes) > 1:
            message = f"{len(boxes)} boxes of one class and group are one {first.class_name}"
            into.report(file, first.number, "grouped_boxes", "noted", message)
        if masks and rings:
            try:
                masks.append(rle.from_polygons(rings, size[1], size[0]))
            except ValueError as error:
                into.drop(image, file, first.number, "bad_shape", str(error))
                continue
        polygons = "|".join(" ".join(map(str, ring.ravel().tolist())) for ring in rings)
        into.add(
            image,
            first.class_name,
            file,
            first.number,
            _around(boxes),
            mask_kind="counts" if masks else "polygons" if rings else None,
            mask=rle.union(masks, size[1], size[0]) if masks else polygons or None,
            attributes=first.attributes,
            is_crowd=first.is_crowd,
            is_difficult=first.is_difficult,
        )


def as_mask(shape: Shape, size: Size) -> str:
    width, height = checked_size(size)
    ring = rectangle(shape.box) if shape.box else shape.ring
    return str(shape.mask) if ring is None else rle.from_polygons([ring], height, width)


def as_points(values: object) -> np.ndarray:
    """(n, 2) finite numbers."""
    points = np.array(values, float)
    if points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all():
        raise ValueError("its points are not pairs of numbers")
    return points


def placed(patch: np.ndarray, left: int, top: int, size: Size) -> str:
    """The mask that is a boolean `patch` at (left, top), less what lies outside the image."""
    width, height = checked_size(size)
    visible = patch[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    return rle.from_crop(visible, min(max(left, 0), width), min(max(top, 0), height), height, width)


def embedded_mask(text: str) -> np.ndarray:
    """The pixels that are set in a PNG that is given in base 64, or as a `data:` URL."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])), formats=["PNG"]) as image:
            checked_size(image.size)
            values = np.asarray(image.getchannel("A") if "A" in image.getbands() else image.convert("L"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"its mask is not a PNG image: {error}") from None
    return values > values.max() / 2


def checked_size(size: Size) -> Size:
    if not 0 < size[0] * size[1] <= MAX_PIXELS or min(size) < 0:
        raise ValueError(f"a mask needs a size of at most {MAX_PIXELS:,} pixels, and not {size[0]}×{size[1]}")
    return size


def _around(boxes: Sequence[Box]) -> Sequence[float | None]:
    if len(boxes) > 1:
        return envelope(np.reshape(boxes, (-1, 2)))
    return boxes[0] if boxes else (None,) * 4


def _check(shape: Shape) -> None:
    if not isinstance(shape.class_name, str) or not shape.class_name.strip():
        raise ValueError("it has no class")
    if shape.ring is not None and len(shape.ring) < 3:
        raise ValueError("a polygon needs three points or more")
