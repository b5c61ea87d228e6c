"""From labels as written to canonical masks and boxes, checked against the photos."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from detection_assets.datasets.annotations import AnnotationFacts
from detection_assets.datasets.class_names import natural_order
from detection_assets.datasets.cleaning import Cleaner, Tally, kept_classes
from detection_assets.datasets.dataset import Dataset, Dialect, LabelIds
from detection_assets.datasets.image_sizes import check_images, label_frames
from detection_assets.datasets.label_shapes import ShapeDecoder
from detection_assets.datasets.limits import MAX_OBJECTS_AN_IMAGE
from detection_assets.datasets.plausibility import Plausibility
from detection_assets.datasets.problems import report
from detection_assets.settings.datasets import DecodingSettings
from detection_assets.store import tables
from detection_assets.store.spilling import Regrouping
from detection_assets.store.stage import Facts
from detection_assets.store.tables import Problem

_DECODED = pa.schema(
    [*map(tables.LABELS.field, ("image", "file", "line", "is_brush", "is_ignored")), *tables.INSTANCES.remove(0)]
)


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
    photos: pd.DataFrame,
    settings: DecodingSettings,
    target: Path,
    *,
    source: str | None = None,
    as_written: bool = False,
) -> DecodedFacts:
    """Turn the annotations in `written` into `images`, `lost_images`, `instances` and `problems` tables in `target`.

    `photos` has the `path`, the `content_hash` and the fields of `ImageHeader` of each one that is labelled.
    `as_written` keeps overhanging boxes, and repeated and `ignore`d objects, as the official evaluators do.
    The objects are never all in memory, and are written in their images' order.
    """
    problems = [Problem(**row) for row in pq.ParquetFile(written / "problems.parquet").read().to_pylist()]
    labels_file = written / "labels.parquet"
    images = check_images(
        tables.read_table(written / "images.parquet"), photos, settings, problems, as_written=as_written
    )
    label_counts = np.bincount(tables.read_table(labels_file, ["image"]).image, minlength=len(images))
    crowded = images.usable & (label_counts > MAX_OBJECTS_AN_IMAGE)
    report(problems, images[crowded], "too_many_objects", "dropped", f"it has over {MAX_OBJECTS_AN_IMAGE:,} objects")
    images["usable"] &= ~crowded

    decoder = ShapeDecoder(settings, annotations.box_format, problems, clip=not as_written)
    tally, parts = _decoded(labels_file, images, label_counts, decoder, target)
    cleaner = Cleaner(tally, annotations, settings, problems)
    written_classes = cleaner.class_ids()
    class_ids = kept_classes(written_classes, settings.classes) if settings.classes else written_classes
    plausibility = Plausibility(images)
    has_objects = np.zeros(len(images), bool)
    counts: Counter[str] = Counter()
    attributes: set[str] = set()
    with pq.ParquetWriter(target / "instances.parquet", tables.INSTANCES) as writer:
        for part in parts:
            instances = cleaner(_as_frame(part).sort_values("image", kind="stable"), as_written=as_written)
            has_objects[instances.image] = True
            instances = instances[instances.class_name.isin(class_ids)] if settings.classes else instances
            plausibility.add(instances)
            table = tables.from_frame(
                instances.assign(image_id=images.image_id.array.take(instances.image)), tables.INSTANCES
            )
            writer.write_table(table)
            counts.update(objects=len(table), masks=len(table) - table["rle"].null_count)
            attributes.update(pc.list_flatten(table["attributes"]).unique().to_pylist())

    emptied = images.usable & (label_counts + images.lost > 0) & ~has_objects
    message = "{image_id} is set aside: none of its labels is usable"
    report(problems, images[emptied], "no_usable_labels", "dropped", message)
    kept = images.usable & ~emptied
    tables.write_table(target / "lost_images.parquet", images.loc[~kept, ["image_id", "path"]])
    images = images[kept].assign(source=source, corrected_by=None, unknown_classes=None)
    tables.write_table(target / "images.parquet", images, tables.IMAGES)
    tables.write_table(target / "problems.parquet", tables.from_rows(problems, tables.PROBLEMS))

    undeclared = sorted(attributes - annotations.attribute_ids.keys(), key=natural_order)
    labelled_images_kept = int((images.index < annotations.images).sum())  # those kept as background come last
    reading_doubts = [decoder.reading.doubt] if decoder.reading and decoder.reading.doubt else []
    return DecodedFacts(
        images=len(images),
        objects=counts["objects"],
        with_masks=counts["masks"],
        problems=len(problems),
        losses=Losses(
            images_written=annotations.images,
            images_lost=annotations.images - labelled_images_kept,
            objects_written=annotations.objects,
            objects_lost=annotations.objects - tally.objects.total(),
        ),
        doubts=reading_doubts + plausibility.doubts(images, settings.plausible),
        class_ids=class_ids,
        attribute_ids=annotations.attribute_ids | {name: name for name in undeclared},
        dialect=annotations.dialect.model_copy(update={"rle_order": decoder.rle_order}),
        written_classes=list(written_classes),
    )


def read_decoded(folder: Path, facts: DecodedFacts) -> Dataset:
    """The dataset that `decode_labels` wrote."""
    images = tables.read_table(folder / "images.parquet")
    instances = tables.read_table(folder / "instances.parquet")
    return Dataset(images, instances, facts.class_ids, facts.attribute_ids, facts.dialect)


def _decoded(
    path: Path, images: pd.DataFrame, label_counts: np.ndarray, decoder: ShapeDecoder, scratch: Path
) -> tuple[Tally, Regrouping]:
    """The labels of usable images, in parts that hold whole images and are about as large as a row group."""
    part_of = label_counts.cumsum() * pq.ParquetFile(path).num_row_groups // (label_counts.sum() + 1)
    frames = label_frames(images)
    tally = Tally()
    parts = Regrouping(_DECODED, scratch)
    for _, batch in tables.read_batches(path):
        instances = decoder(_as_frame(batch).join(frames, on="image", how="inner"))
        tally.add(instances)
        parts.add(tables.from_frame(instances, _DECODED), part_of[instances.image])
    return tally, parts


def _as_frame(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    """Lists stay Arrow's, and do not become an object a row."""
    return table.to_pandas(types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_list(kind) else None)
