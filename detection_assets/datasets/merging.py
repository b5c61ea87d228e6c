"""Several sources as one dataset. Where two hold the same picture, the later one corrects the earlier."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from detection_assets.datasets.class_names import kept_among
from detection_assets.datasets.corrections import FLAGS, Correction, moved, same_pictures
from detection_assets.datasets.dataset import LabelIds
from detection_assets.datasets.objects import read_objects
from detection_assets.datasets.problems import Problems
from detection_assets.datasets.streaming import part_numbers
from detection_assets.store import tables
from detection_assets.store.spilling import Regrouping

# With the number of the source that the object corrects with, or 0 if it is on its own source's image.
_PLACED = pa.schema([*tables.OWNED_INSTANCES, ("correction", pa.int64())])


class Source(NamedTuple):
    name: str
    images: pd.DataFrame
    instances: Path
    class_ids: LabelIds  # it is labelled for all of them
    attribute_ids: LabelIds


class Merged(NamedTuple):
    images: pd.DataFrame
    class_ids: LabelIds
    attribute_ids: LabelIds
    objects: int
    with_masks: int
    classes: dict[str, list[str]]  # that each source is labelled for, in the dataset's spelling
    corrections: dict[str, int]  # how many earlier images each source corrects
    problems: Problems


@dataclass(frozen=True)
class _Joining:
    """How a source's objects go into the dataset."""

    instances: Path
    spellings: dict[str, str]  # of the classes that are kept
    new_ids: pd.Series  # of its new pictures, by their ids in the source
    pairs: pd.DataFrame  # of `same_pictures`

    def batches(self) -> Iterator[pd.DataFrame]:
        for _, batch in tables.read_batches(self.instances):
            objects = batch.to_pandas()
            objects = objects[objects.class_name.isin(self.spellings)]
            yield objects.assign(class_name=objects.class_name.map(self.spellings).astype(str))

    def on_new_pictures(self, objects: pd.DataFrame) -> pd.DataFrame:
        rows = self.new_ids.index.get_indexer(objects.image_id)
        return objects[rows >= 0].assign(image_id=self.new_ids.array.take(rows[rows >= 0]))


def merge(
    sources: Sequence[Source], copies: pd.DataFrame, kept_classes: Collection[str] | None, instances: Path
) -> Merged:
    """Write the objects to `instances`. `copies` has the rows of `SIMILAR_PAIRS` that are the same picture.

    A corrected picture keeps its first file, id, source and split. Only its labels change.
    """
    images = sources[0].images[:0].assign(labelled_for=None, objects=0)
    class_ids: LabelIds = {}
    attribute_ids: LabelIds = {}
    joinings: dict[str, _Joining] = {}
    for source in sources:
        spellings = _spellings(list(source.class_ids), list(class_ids), kept_classes)
        own_ids = {spelling: source.class_ids[name] for name, spelling in spellings.items()}
        class_ids = _joined_ids(class_ids, own_ids) if joinings else own_ids
        attribute_ids = _joined_ids(attribute_ids, source.attribute_ids) if joinings else source.attribute_ids
        pairs = same_pictures(images, source.images, copies)
        images, new_ids = _joined_images(images, source, pairs, frozenset(own_ids))
        joinings[source.name] = _Joining(source.instances, spellings, new_ids, pairs)

    problems: Problems = []
    parts = _merged_objects(list(joinings.values()), images, instances.parent, problems)
    tables.write_frames(instances, parts, tables.INSTANCES)
    present: set[str] = set()
    with_masks = 0
    for _, batch in tables.read_batches(instances, ["class_name", "rle"]):
        present.update(batch["class_name"].unique().to_pylist())
        with_masks += len(batch) - batch["rle"].null_count
    return Merged(
        images=_with_unknown_classes(images, present),
        class_ids=class_ids,
        attribute_ids=attribute_ids,
        objects=tables.count_rows(instances),
        with_masks=with_masks,
        classes={name: list(joining.spellings.values()) for name, joining in joinings.items()},
        corrections={name: len(joining.pairs) for name, joining in joinings.items()},
        problems=problems,
    )


def _spellings(classes: list[str], earlier: list[str], kept: Collection[str] | None) -> dict[str, str]:
    """A class takes an earlier source's spelling. Single letters stay apart, as they do within a source."""
    others = {name.casefold(): name for name in earlier if len(name) > 1 and name not in classes}
    spellings = {name: name if name in earlier else others.pop(name.casefold(), name) for name in classes}
    wanted = set(spellings.values() if kept is None else kept_among(kept, spellings.values()))
    return {name: spelling for name, spelling in spellings.items() if spelling in wanted}


def _joined_images(
    earlier: pd.DataFrame, source: Source, pairs: pd.DataFrame, classes: frozenset[str]
) -> tuple[pd.DataFrame, pd.Series]:
    """And the new pictures' ids. The earlier keep theirs, so that adding a source changes nothing that names them."""
    earlier = earlier.copy()
    corrected = tables.positions(earlier.image_id, pairs.image_id) >= 0
    widened = {known: known | classes for known in set(earlier.labelled_for[corrected])}
    earlier.loc[corrected, "labelled_for"] = earlier.labelled_for[corrected].map(widened.__getitem__)
    earlier.loc[corrected, "corrected_by"] = source.name

    owners = read_objects(source.instances, source.images, source.class_ids).image
    later = source.images.assign(objects=np.bincount(owners, minlength=len(source.images)))
    new = later[tables.positions(later.image_id, pairs.image_id_later) < 0]
    ids = new.image_id
    while (clashes := ids.duplicated() | (tables.positions(ids, earlier.image_id) >= 0)).any():
        ids = ids.mask(clashes, f"{source.name}/" + ids)
    joined = [earlier, new.assign(image_id=ids, source=source.name, labelled_for=[classes] * len(new))]
    return pd.concat(joined, ignore_index=True), ids.set_axis(new.image_id)


def _merged_objects(
    joinings: list[_Joining], images: pd.DataFrame, scratch: Path, problems: Problems
) -> Iterator[pd.DataFrame]:
    """In parts of whole images, in their order."""
    ids = pd.Index(images.image_id)
    part_of = part_numbers(images.objects.to_numpy())
    regrouped = Regrouping(_PLACED, scratch)
    corrections = {}
    for number, joining in enumerate(joinings):
        flags: set[str] = set()
        for objects in joining.batches():
            flags.update(flag for flag in FLAGS if objects[flag].any())
            own = joining.on_new_pictures(objects).assign(correction=0)
            placed = pd.concat([own, moved(objects, joining.pairs).assign(correction=number)])
            image = ids.get_indexer(placed.image_id)
            regrouped.add(tables.from_frame(placed.assign(image=image), _PLACED), part_of[image])
        if len(joining.pairs):
            corrections[number] = Correction(joining.pairs, list(joining.spellings.values()), flags)
    for table in regrouped:
        placed = table.to_pandas()
        objects = placed[placed.correction == 0]
        for number, correction in corrections.items():
            objects = correction.applied(objects, placed[placed.correction == number], problems)
        yield objects.sort_values("image", kind="stable")


def _joined_ids(earlier: LabelIds, later: LabelIds) -> LabelIds:
    """Where the earlier names have numbers, a new one keeps its own if that is free, and else gets the next."""
    new = {name: key for name, key in later.items() if name not in earlier}
    taken = set(_numbers(earlier.values()))
    if len(taken) < len(earlier):
        return earlier | dict.fromkeys(new)
    free = {name: key for name, key in new.items() if isinstance(key, int) and key not in taken}
    unused = itertools.count(max([0, *taken, *free.values()]) + 1)
    return earlier | {name: free[name] if name in free else next(unused) for name in new}


def _numbers(ids: Iterable[int | str | None]) -> list[int]:
    return [key for key in ids if isinstance(key, int)]


def _with_unknown_classes(images: pd.DataFrame, present: set[str]) -> pd.DataFrame:
    labelled_for = images.labelled_for.tolist()
    unknown = {known: sorted(present - known) or None for known in set(labelled_for)}
    column = pd.Series([unknown[known] for known in labelled_for], images.index, object)
    return images.assign(unknown_classes=column)
