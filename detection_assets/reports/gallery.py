"""Photos for a page, with their objects as shapes that the browser draws. So captions can be in any script."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.images import image_file
from detection_assets.geometry import rle
from detection_assets.geometry.outlines import rings
from detection_assets.reports import drawing
from detection_assets.reports.colours import class_colour, css

_SIDE = 720
_MASK_SIDE = 360  # at which outlines are traced
_MOST_SHAPES = 300  # of a layer
_MOST_MASKS = 60


class Shape(NamedTuple):
    """In the pixels of the photo as it is shown."""

    x: float
    y: float
    width: float
    height: float
    outline: str  # an SVG path, in units of `Card.mask_scale`
    colour: str
    caption: str
    class_name: str
    kind: str  # of a mark


class Tag(NamedTuple):
    """What a gallery's filters match."""

    class_name: str
    kind: str


@dataclass(frozen=True)
class Card:
    photo: str  # a URL
    size: tuple[int, int]
    mask_scale: float
    labels: list[Shape]
    detections: list[Shape] | None
    marks: list[Shape]
    path: str
    caption: str
    tags: list[Tag]


def card(
    image: Any,
    classes: Sequence[str],
    caption: str,
    labels: pd.DataFrame,
    detections: pd.DataFrame | None = None,
    marks: pd.DataFrame | None = None,
    *,
    kind: str = "",
) -> Card:
    """For a row of `images`. `marks` are boxes with a `class_name` and a `kind`, which the filters go by.

    A card without marks is found under its labels' classes, and `kind`.
    """
    picture = drawing.photo(image_file(image), (image.width, image.height), _SIDE)
    scale = picture.width / image.width
    mask_scale = _SIDE / _MASK_SIDE
    traced = max(1, round(picture.height / mask_scale)), max(1, round(picture.width / mask_scale))

    def shapes(objects: pd.DataFrame, *, masks: bool = True) -> list[Shape]:
        return [
            Shape(
                x=round(scale * row.x1, 1),
                y=round(scale * row.y1, 1),
                width=round(scale * (row.x2 - row.x1), 1),
                height=round(scale * (row.y2 - row.y1), 1),
                outline=_outline(row.rle, image, traced) if masks and number < _MOST_MASKS else "",
                colour=css(class_colour(row.class_name, classes)),
                caption=drawing.caption(row),
                class_name=row.class_name,
                kind=getattr(row, "kind", ""),
            )
            for number, row in enumerate(objects[:_MOST_SHAPES].itertuples())
        ]

    marked = [] if marks is None else shapes(marks, masks=False)
    tags = [Tag(shape.class_name, shape.kind) for shape in marked] or [Tag(name, kind) for name in labels.class_name]
    return Card(
        photo=drawing.data_url(drawing.encode(picture)),
        size=picture.size,
        mask_scale=mask_scale,
        labels=shapes(labels),
        detections=None if detections is None else shapes(detections),
        marks=marked,
        path=image.path,
        caption=caption,
        tags=list(dict.fromkeys(tags)) or [Tag("", kind)],
    )


def _outline(mask: object, image: Any, traced: tuple[int, int]) -> str:
    if not isinstance(mask, str):
        return ""
    paths = []
    for ring in rings(rle.resize(mask, image.height, image.width, *traced), *traced):
        corners = ring[:: max(2, len(ring) // 60)] if len(ring) > 12 else ring  # which smooths the pixels' steps
        steps = np.diff(corners, axis=0).ravel().tolist()
        paths.append(f"M{corners[0, 0]} {corners[0, 1]}l{' '.join(map(str, steps))}z")
    return "".join(paths[:20])


@dataclass(frozen=True)
class Gallery:
    cards: list[Card]
    classes: Sequence[str]
    kind_title: str = ""  # of the second filter
    marks_title: str = ""

    @property
    def key(self) -> dict[str, str]:
        """The colour of each class that is shown."""
        shapes: Iterable[Shape] = (
            shape for card in self.cards for shape in (*card.labels, *(card.detections or ()), *card.marks)
        )
        colours = {shape.class_name: shape.colour for shape in shapes}
        return {name: colours[name] for name in self.classes if name in colours}

    @property
    def filters(self) -> tuple[list[str], list[str]]:
        """The classes and the kinds that some card is found under."""
        tags = [tag for card in self.cards for tag in card.tags]
        return sorted({tag.class_name for tag in tags} - {""}), sorted({tag.kind for tag in tags} - {""})


def in_turn(rows: pd.DataFrame, groups: list[str], count: int) -> list[Any]:
    """Up to `count` of the rows' `image_id`s, from each group in turn, so that every filter finds some."""
    turns = rows.drop_duplicates([*groups, "image_id"]).groupby(groups).cumcount()
    return rows.image_id.loc[turns.sort_values(kind="stable").index].drop_duplicates()[:count].tolist()
