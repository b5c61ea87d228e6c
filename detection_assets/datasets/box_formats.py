"""Telling what a box's four numbers mean, where they are not what their file format prescribes."""

from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from detection_assets.geometry.boxes import XYXY, box_area, box_iou, to_xywh
from detection_assets.settings.datasets import BoxFormat

_ENOUGH = 10  # boxes; fewer prove nothing
_MEANINGS: dict[BoxFormat, str] = {
    "xyxy": "two corners",
    "xywh": "a corner and a size",
    "cxcywh": "a centre and a size",
}


class BoxReading(NamedTuple):
    prescribed: BoxFormat
    actual: BoxFormat
    fractions: bool = False  # of the image, where pixels are prescribed
    doubt: str = ""  # why no reading can be trusted

    @property
    def repairs(self) -> bool:
        return self.fractions or self.actual != self.prescribed

    def __str__(self) -> str:
        units = ", in fractions of the image" if self.fractions else ""
        return f"the boxes are read as {_MEANINGS[self.actual]}{units}; `box_format` decides"

    def applied(self, labels: pd.DataFrame) -> pd.DataFrame:
        if not self.repairs:
            return labels
        boxes = _as_corners(_as_written(labels[XYXY].to_numpy(float), self.prescribed), self.actual)
        if self.fractions:
            boxes *= _scales(labels)
            labels = labels.assign(stated_area=np.nan)
        return labels.assign(**dict(zip(XYXY, boxes.T, strict=True)))


def read_boxes_as(
    sample: pd.DataFrame, extents: np.ndarray, prescribed: BoxFormat, setting: BoxFormat | None
) -> BoxReading:
    """`sample` holds labels with finite boxes on images of known size. `extents` are their masks' boxes, or NaN."""
    numbers = _as_written(sample[XYXY].to_numpy(float), prescribed)
    relative = bool(sample.relative.any())
    fractions = not relative and (np.abs(numbers) <= 1.1).all(axis=1).mean() > 0.95 and bool((numbers % 1).any())
    scales = _scales(sample) if fractions or relative else 1
    readings = {name: _as_corners(numbers, name) * scales for name in get_args(BoxFormat)}
    frames = _scales(sample) * [0, 0, 1, 1]
    if setting:
        likely = [setting]
    elif (masked := np.isfinite(extents[:, 0])).sum() >= _ENOUGH:
        fits = {name: (box_iou(boxes, extents)[masked] > 0.5).mean() for name, boxes in readings.items()}
        if max(fits.values()) < 0.5:
            return BoxReading(prescribed, prescribed, doubt=_doubt("most boxes do not lie on their masks", []))
        likely = [prescribed if fits[prescribed] >= 0.5 else max(fits, key=fits.__getitem__)]
    else:
        likely = _with_stated_areas(readings, sample.stated_area.to_numpy(float))
    possible = [
        name for name in likely if setting or len(likely) == 1 or share_inside(readings[name], frames, 0.99) >= 0.99
    ]

    if len(likely) == 1 or (len(possible) == 1 and (fractions or prescribed not in likely)):
        return BoxReading(prescribed, possible[0], fractions)
    if fractions:
        # Two corners are in order by nature, and another reading's numbers only by chance.
        if len(np.unique(numbers, axis=0)) < _ENOUGH and prescribed != "xyxy":
            possible = [name for name in possible if name != "xyxy"]
        if possible == [prescribed] or (prescribed == "xyxy" and prescribed in possible):
            return BoxReading(prescribed, prescribed, fractions)
        return BoxReading(prescribed, prescribed, True, _doubt("the boxes are fractions of the image", possible))
    if len(sample) >= _ENOUGH and possible and share_inside(readings[prescribed], frames, 0.9) < 0.8:
        return BoxReading(prescribed, prescribed, doubt=_doubt("many boxes do not fit their images", possible))
    too_large = sample.stated_area.between(2 * box_area(readings[prescribed]), 0.99 * box_area(frames))
    if len(sample) >= _ENOUGH and too_large.mean() > 0.8 and sample.stated_area.nunique() > 1:  # else a placeholder
        return BoxReading(prescribed, prescribed, doubt=_doubt("most boxes are far smaller than their `area`", []))
    return BoxReading(prescribed, prescribed)


def _with_stated_areas(readings: dict[BoxFormat, np.ndarray], areas: np.ndarray) -> list[BoxFormat]:
    """The readings that give the stated areas. All of them if none does, since an area may be a mask's."""
    exact = [name for name, boxes in readings.items() if np.isclose(box_area(boxes), areas, rtol=0.01).mean() > 0.95]
    # An area that was computed from the wrong numbers proves nothing for them.
    return exact if exact == ["xyxy"] and len(areas) >= _ENOUGH else list(readings)


def share_inside(boxes: np.ndarray, frames: np.ndarray, least: float) -> float:
    """The share of boxes with at least that much of their area in their images, give or take a pixel."""
    ordered = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    shown = box_iou(boxes, frames + np.array([-1, -1, 1, 1]), of_first=True)
    return float((ordered & ((shown >= least) | (box_area(boxes) == 0))).mean())


def _doubt(finding: str, possible: list[BoxFormat]) -> str:
    guesses = " or ".join(f"{_MEANINGS[name]} (`box_format: {name}`)" for name in possible)
    if guesses:
        return f"{finding}, and their numbers may be {guesses}."
    return (
        f"{finding}. Were they measured on images of another size? If the boxes are right, set `box_format`; "
        "and if the masks are mere placeholders, give each model `masks: false`."
    )


def _scales(labels: pd.DataFrame) -> np.ndarray:
    return labels[["label_width", "label_height"] * 2].to_numpy(float)


def _as_written(xyxy: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    if box_format == "xyxy":
        return xyxy
    xywh = to_xywh(xyxy)
    return xywh if box_format == "xywh" else np.hstack([xywh[:, :2] + xywh[:, 2:] / 2, xywh[:, 2:]])


def _as_corners(numbers: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    if box_format == "xyxy":
        return numbers.copy()
    corner = numbers[:, :2] if box_format == "xywh" else numbers[:, :2] - numbers[:, 2:] / 2
    return np.hstack([corner, corner + numbers[:, 2:]])
