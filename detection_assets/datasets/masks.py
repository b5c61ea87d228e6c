"""From labels as written to canonical masks and boxes, checked against the photos."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from pydantic import BaseModel

from detection_assets.datasets import class_names
from detection_assets.datasets.annotations import AnnotationFacts
from detection_assets.datasets.box_formats import BoxReading, read_boxes_as
from detection_assets.datasets.crowds import true_crowds
from detection_assets.datasets.dataset import Dataset, Dialect, LabelIds
from detection_assets.datasets.image_sizes import check_images, label_frames, upright
from detection_assets.datasets.images import ImageHeader
from detection_assets.datasets.limits import MAX_OBJECTS_AN_IMAGE
from detection_assets.datasets.plausibility import doubts
from detection_assets.datasets.problems import Problems, report
from detection_assets.datasets.run_order import plainly_row_major
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, box_area
from detection_assets.settings.datasets import BoxFormat, DecodingSettings
from detection_assets.store import tables
from detection_assets.store.stage import Facts
from detection_assets.store.tables import Problem

_SAMPLED_BOXES = 300


class Losses(BaseModel):
    """How much of what was written could not be used."""

    images_written: int
    images_lost: int
    objects_written: int
    objects_lost: int


class SourceFacts(BaseModel):
    classes: list[str]  # that it is labelled for
    corrections: int  # the earlier sources' images whose labels it replaces
    losses: Losses


class DecodedFacts(Facts):
    images: int
    objects: int
    with_masks: int
    problems: int
    losses: Losses
    doubts: list[str]  # why the labels are implausible
    class_ids: LabelIds
    attribute_ids: LabelIds
    dialect: Dialect
    written_classes: list[str]  # with those that `classes` leaves out
    sources: dict[str, SourceFacts] = {}  # of a dataset that lists them


def decode_labels(
    written: Path,
    annotations: AnnotationFacts,
    headers: Mapping[str, ImageHeader],
    settings: DecodingSettings,
    target: Path,
    *,
    content_hashes: Mapping[str, str] | None = None,
    source: str | None = None,
    as_written: bool = False,
) -> DecodedFacts:
    """Turn the annotations in `written` into `images`, `lost_images`, `instances` and `problems` tables in `target`.

    `headers` and `content_hashes` are by path.
    `as_written` keeps overhanging boxes, and repeated and `ignore`d objects, as the official evaluators do.
    """
    problems = [Problem(**row) for row in pq.ParquetFile(written / "problems.parquet").read().to_pylist()]
    images = tables.read_table(written / "images.parquet")
    images = check_images(images, headers, settings, problems, as_written=as_written)
    images["content_hash"] = pd.array(list(map((content_hashes or {}).get, images.path.tolist())), dtype=str)
    label_counts = np.bincount(tables.read_table(written / "labels.parquet", ["image"]).image, minlength=len(images))
    crowded = images.usable & (label_counts > MAX_OBJECTS_AN_IMAGE)
    report(problems, images[crowded], "too_many_objects", "dropped", f"it has over {MAX_OBJECTS_AN_IMAGE:,} objects")
    images["usable"] &= ~crowded

    rle_order = None
    reading = None
    decoded = []
    for labels in _usable_labels(written / "labels.parquet", images):
        if rle_order is None and (labels.mask_kind == "runs").any():
            rle_order = settings.rle_order or _run_order(labels, problems)
        if reading is None and annotations.box_format:
            reading = _box_reading(labels, annotations.box_format, settings.box_format, problems)
        labels = reading.applied(labels) if reading else labels
        labels = upright(_decode(labels, problems, row_major=rle_order == "row", clip=not as_written))
        decoded.append(labels[["image", "file", "line", "is_brush", "is_ignored", *tables.INSTANCES.names[1:]]])
    instances = pd.concat(decoded, ignore_index=True).sort_values("image", kind="stable")
    class_ids = _settle_classes(instances, annotations, settings.rename_classes, problems)
    instances["is_crowd"] = true_crowds(instances, settings.crowds, problems)
    usable_objects = len(instances)
    if not as_written:
        message = "it is marked `ignore`, so it is neither learnt nor scored"
        report(problems, instances[instances.is_ignored], "ignored_object", "noted", message)
        instances["is_crowd"] |= instances.is_ignored
        instances = _without_repeats(instances, problems)
    if instances.rle.notna().any():
        report(problems, instances[instances.rle.isna()], "box_without_mask", "noted", "it has a box but no mask")

    emptied = images.usable & (label_counts + images.lost > 0) & ~images.index.isin(instances.image)
    message = "{image_id} is set aside: none of its labels is usable"
    report(problems, images[emptied], "no_usable_labels", "dropped", message)
    kept = images.usable & ~emptied
    tables.write_table(target / "lost_images.parquet", images.loc[~kept, ["image_id", "path"]])
    images = images[kept].assign(source=source, corrected_by=None, unknown_classes=None)
    written_classes = list(class_ids)
    if settings.classes:
        class_ids = _kept_classes(class_ids, settings.classes)
        instances = instances[instances.class_name.isin(class_ids)]
    instances["image_id"] = images.image_id.loc[instances.image].array
    tables.write_table(target / "images.parquet", images, tables.IMAGES)
    tables.write_table(target / "instances.parquet", instances, tables.INSTANCES)
    tables.write_table(target / "problems.parquet", tables.from_rows(problems, tables.PROBLEMS))

    attributes = sorted(instances.attributes.explode().dropna().unique(), key=class_names.natural_order)
    undeclared: LabelIds = {name: name for name in attributes if name not in annotations.attribute_ids}
    labelled_images_kept = int((images.index < annotations.images).sum())  # those kept as background come last
    return DecodedFacts(
        images=len(images),
        objects=len(instances),
        with_masks=int(instances.rle.notna().sum()),
        problems=len(problems),
        losses=Losses(
            images_written=annotations.images,
            images_lost=annotations.images - labelled_images_kept,
            objects_written=annotations.objects,
            objects_lost=annotations.objects - usable_objects,
        ),
        doubts=([reading.doubt] if reading and reading.doubt else []) + doubts(images, instances, settings.plausible),
        class_ids=class_ids,
        attribute_ids=annotations.attribute_ids | undeclared,
        dialect=annotations.dialect.model_copy(update={"rle_order": rle_order}),
        written_classes=written_classes,
    )


def read_decoded(folder: Path, facts: DecodedFacts) -> Dataset:
    """The dataset that `decode_labels` wrote."""
    images = tables.read_table(folder / "images.parquet")
    instances = tables.read_table(folder / "instances.parquet")
    return Dataset(images, instances, facts.class_ids, facts.attribute_ids, facts.dialect)


def _usable_labels(path: Path, images: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """The labels of usable images, with those images' sizes, a row group at a time."""
    file = pq.ParquetFile(path)
    frames = label_frames(images)
    for group in range(file.num_row_groups):
        yield file.read_row_group(group).to_pandas().join(frames, on="image", how="inner")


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


def _settle_classes(
    instances: pd.DataFrame, annotations: AnnotationFacts, renames: Mapping[str, str], problems: Problems
) -> LabelIds:
    """Give each object its class's one spelling, in place. Returns the classes in order, with their ids."""
    declared = annotations.class_ids
    names = class_names.spellings(instances.class_name.value_counts().to_dict(), declared, renames)
    for unused in class_names.check_renames(renames, names):
        message = f"`rename_classes` names `{unused}`, which no label has"
        problems.append(Problem(annotations.root, None, "unused_rename", "noted", message))
    written = instances.class_name
    instances["class_name"] = written.map(names).astype(str)
    respelt = (written != instances.class_name) & ~written.isin(renames)
    report(
        problems,
        instances.assign(written=written)[respelt],
        "class_spelling",
        "repaired",
        "{written!r} is read as {class_name!r}",
    )
    for rare, common in class_names.look_alikes(instances.class_name.value_counts().to_dict()):
        rows = instances[instances.class_name == rare].head(20).assign(common=common)
        message = "{class_name!r} looks like {common!r}; if it is a typo, `rename_classes` mends it"
        report(problems, rows, "look_alike_class", "noted", message)
    class_ids: LabelIds = {}
    for name in [*declared, *sorted(set(names) - set(declared), key=class_names.natural_order)]:
        class_ids.setdefault(names[name], declared.get(names[name], declared.get(name)))
    offered = [renames.get(name, name) for name in map(class_names.tidy, annotations.offered_classes)]
    return class_ids | dict.fromkeys(class_names.absent_from(offered, class_ids))


def _kept_classes(class_ids: LabelIds, kept: list[str]) -> LabelIds:
    """A kept class that no label has is declared all the same: the images have none of it."""
    present = class_names.kept_among(kept, class_ids)
    return {name: class_ids[name] for name in present} | dict.fromkeys(class_names.absent_from(kept, present))


def _without_repeats(instances: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """The instances less exact copies, which no detector could find twice."""
    keys = ["image", "class_name", *XYXY, "area", "is_crowd", "is_difficult"]
    suspects = instances[instances.duplicated(keys, keep=False)]
    repeats = suspects[
        suspects.assign(attributes=suspects.attributes.map(tuple)).duplicated([*keys, "rle", "attributes"])
    ]
    report(problems, repeats, "repeated_object", "repaired", "a second, identical {class_name} is removed")
    return instances.drop(repeats.index)
