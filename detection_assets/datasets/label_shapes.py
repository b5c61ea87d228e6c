"""From shapes as written to masks in one form, and boxes inside their images."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from detection_assets.datasets.box_formats import BoxReading, read_boxes_as
from detection_assets.datasets.image_sizes import upright
from detection_assets.datasets.problems import Problems, report
from detection_assets.datasets.run_order import plainly_row_major
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, box_area
from detection_assets.settings.datasets import BoxFormat, DecodingSettings

_SAMPLED_BOXES = 300


@dataclass
class ShapeDecoder:
    """It takes the labels in batches. The first that has runs or boxes decides how those are read."""

    settings: DecodingSettings
    prescribed: BoxFormat | None  # by which the reader took four bare numbers for a box
    problems: Problems
    clip: bool
    rle_order: Literal["column", "row"] | None = None
    reading: BoxReading | None = None

    def __call__(self, labels: pd.DataFrame) -> pd.DataFrame:
        """`labels` have the columns of `LABELS` and of `label_frames`."""
        if self.rle_order is None and (labels.mask_kind == "runs").any():
            self.rle_order = self.settings.rle_order or _run_order(labels, self.problems)
        if self.reading is None and self.prescribed:
            self.reading = _box_reading(labels, self.prescribed, self.settings.box_format, self.problems)
        labels = self.reading.applied(labels) if self.reading else labels
        return upright(_decode(labels, self.problems, row_major=self.rle_order == "row", clip=self.clip))


def _run_order(labels: pd.DataFrame, problems: Problems) -> Literal["column", "row"]:
    runs = labels[labels.mask_kind == "runs"]
    runs = runs[runs.label_width != runs.label_height].head(300)
    if not plainly_row_major(zip(runs["mask"], runs.label_height, runs.label_width, strict=True)):
        return "column"
    message = "the masks are plainly not column-major, so they are read as with `rle_order: row`"
    report(problems, runs.head(1), "row_major_runs", "repaired", message)
    return "row"


def _box_reading(
    labels: pd.DataFrame, prescribed: BoxFormat, setting: BoxFormat | None, problems: Problems
) -> BoxReading | None:
    """None if these labels have no box to judge by."""
    boxed = labels[np.isfinite(labels[XYXY].to_numpy(float)).all(axis=1)]
    sample = boxed[(boxed.label_width > 0) & (boxed.label_height > 0)]
    if sample.empty:
        return BoxReading(prescribed, setting) if setting and len(boxed) else None
    sample = sample.iloc[:: -(-len(sample) // _SAMPLED_BOXES)]
    masks_alone = sample.assign(**dict.fromkeys(XYXY, np.nan), width=sample.label_width, height=sample.label_height)
    extents = _decode(masks_alone, [], row_major=False, clip=True)[XYXY].reindex(sample.index)
    reading = read_boxes_as(sample, extents.to_numpy(float), prescribed, setting)
    if reading.repairs and not reading.doubt:
        report(problems, sample.head(1), "box_format", "repaired", str(reading))
    return reading


def _decode(labels: pd.DataFrame, problems: Problems, *, row_major: bool, clip: bool) -> pd.DataFrame:
    """Labels with `rle`, `area` and a box inside the image, less those that have no meaning."""
    sizes = labels[["width", "height"] * 2].to_numpy(float)
    label_sizes = labels[["label_width", "label_height"] * 2].to_numpy(float)
    sized = sizes > 0  # labels that are scored without their photos may give no size
    units = np.where(labels.relative.to_numpy(bool)[:, None], 1, label_sizes)
    written = labels[XYXY].to_numpy(float) * np.divide(sizes, units, out=np.ones_like(sizes), where=sized)
    labels = labels.assign(**dict(zip(XYXY, written.T, strict=True)))
    boxes = written.clip(0, np.where(sized, sizes, np.inf)) if clip else written.copy()
    unscaled = labels.relative.to_numpy(bool) & ~sized.all(axis=1)
    solid = (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & np.isfinite(written).all(axis=1) & ~unscaled
    areas = np.where(solid, box_area(np.nan_to_num(boxes, posinf=0, neginf=0)), 0)

    masks = [None] * len(labels)
    faults = [""] * len(labels)
    masked = np.flatnonzero(labels.mask_kind.notna())
    columns = ["mask_kind", "mask", "mask_height", "relative", "height", "width", "label_height", "label_width"]
    decoded: dict[int, dict[str, Any]] = {}
    for row, *values in zip(masked.tolist(), *(labels[name].iloc[masked].tolist() for name in columns), strict=True):
        try:
            decoded[row] = decode_mask(row_major, *values)
        except ValueError as error:
            faults[row] = str(error)
    if decoded:
        for row, box, area in zip(decoded, *rle.measure(list(decoded.values())), strict=True):
            if not area:
                faults[row] = "its mask has no pixels"
                continue
            masks[row] = decoded[row]["counts"]
            areas[row] = area
            if not solid[row]:  # a box that the labels give is kept, as COCO's evaluator keeps it
                boxes[row] = box

    labels = labels.assign(fault=pd.array(faults, dtype=str))
    kept = areas > 0
    faulty = (labels.fault != "").to_numpy(bool)
    box = "the box {x1:g} {y1:g} {x2:g} {y2:g}"
    report(problems, labels[faulty & ~kept], "bad_mask", "dropped", "{fault}")
    report(problems, labels[faulty & kept], "bad_mask", "dropped", "{fault}; its box is kept")
    report(problems, labels[~faulty & unscaled], "missing_size", "dropped", "its box is a fraction of an unknown size")
    report(problems, labels[~faulty & ~unscaled & ~kept], "empty_box", "dropped", f"{box} has no area inside the image")
    # A pixel's overshoot is rounding, or a tool that counts from 0 where VOC counts from 1.
    clipped = solid & (np.abs(np.nan_to_num(written, posinf=0, neginf=0) - boxes).max(axis=1, initial=0) > 1.01)
    report(problems, labels[clipped], "clipped_box", "repaired", box + " is clipped to {width}×{height}")
    labels = labels.assign(**dict(zip(XYXY, boxes.T, strict=True)), area=areas, rle=pd.array(masks, dtype=str))
    return labels[kept]


def decode_mask(
    row_major: bool,
    kind: str,
    text: str,
    mask_height: int,
    relative: bool,
    height: int,
    width: int,
    label_height: int,
    label_width: int,
) -> dict[str, Any]:
    """A written mask, measured on an image of the label's size, in COCO's form at the image's own size."""
    if not height * width:
        raise ValueError("its mask needs the image's size, which neither the labels nor an image give")
    if mask_height and mask_height != label_height:
        raise ValueError(f"its RLE is {mask_height} high, but the image {label_height}; is `size` not [height, width]?")
    if kind == "polygons":
        scale = np.array([width, height]) / (1 if relative else np.array([label_width, label_height]))
        rings = [np.fromstring(ring, sep=" ").reshape(-1, 2) * scale for ring in text.split("|")]
        return rle.as_coco(rle.from_polygons(rings, height, width), height, width)
    if kind == "runs":
        from_runs = rle.from_row_major_runs if row_major else rle.from_runs
        mask = from_runs(*rle.parse_runs(text, label_height * label_width), label_height, label_width)
    else:
        counts = rle.to_counts(text) if kind == "counts" else np.fromstring(text, dtype=np.int64, sep=" ")
        mask = rle.from_counts(counts, label_height, label_width)
    if (label_height, label_width) != (height, width):
        mask = rle.resize(mask, label_height, label_width, height, width)
    return rle.as_coco(mask, height, width)
