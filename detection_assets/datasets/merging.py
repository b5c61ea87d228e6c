"""Several sources as one dataset. Where two hold the same picture, the later one corrects the earlier."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset, LabelIds
from detection_assets.datasets.problems import Problems, report
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, box_area, box_iou
from detection_assets.geometry.turning import FIRST_TRANSPOSING, UNDONE_BY, turn_box, turn_mask

_UNCHANGED_PIXELS = 1  # by which a tool's rounding may move a box
_CONFLICT_IOU = 0.9


class Source(NamedTuple):
    name: str
    dataset: Dataset  # which is labelled for all of its `classes`


class Merged(NamedTuple):
    dataset: Dataset
    classes: dict[str, list[str]]  # that each source is labelled for, in the dataset's spelling
    corrections: dict[str, int]  # how many earlier images each source corrects
    problems: Problems


def merge(sources: Sequence[Source], copies: pd.DataFrame, kept_classes: Collection[str] | None = None) -> Merged:
    """`copies` has the rows of `SIMILAR_PAIRS` that are the same picture.

    A corrected picture keeps its first file, id, source and split. Only its labels change.
    """
    problems: Problems = []
    classes = {}
    corrections = {}
    whole: Dataset | None = None
    for name, dataset in sources:
        dataset = _respelt(dataset, whole.classes if whole else [])
        dataset = dataset if kept_classes is None else dataset.of_classes(kept_classes)
        classes[name] = dataset.classes
        labelled_for = [frozenset(dataset.classes)] * len(dataset.images)
        dataset = replace(dataset, images=dataset.images.assign(source=name, labelled_for=labelled_for))
        corrections[name] = 0
        if whole:
            correction = _Correction(whole, dataset, _same_pictures(whole.images, dataset.images, copies))
            corrections[name] = len(correction.pairs)
            whole = _joined(correction.applied(name, problems), correction.new_pictures(), name)
        else:
            whole = dataset
    assert whole
    return Merged(_with_unknown_classes(whole), classes, corrections, problems)


def _respelt(dataset: Dataset, earlier: Sequence[str]) -> Dataset:
    """A class takes an earlier source's spelling. Single letters stay apart, as they do within a source."""
    spellings = {name.casefold(): name for name in earlier if len(name) > 1 and name not in dataset.class_ids}
    names = {name: name if name in earlier else spellings.pop(name.casefold(), name) for name in dataset.classes}
    return replace(
        dataset,
        instances=dataset.instances.assign(class_name=dataset.instances.class_name.map(names).astype(str)),
        class_ids={names[name]: key for name, key in dataset.class_ids.items()},
    )


def _same_pictures(earlier: pd.DataFrame, later: pd.DataFrame, copies: pd.DataFrame) -> pd.DataFrame:
    """A row for each earlier image that a later one shows, with the `orientation` that turns the later into it."""
    hashes = later.content_hash.unique()
    links = pd.concat(  # the closest kind first
        [
            pd.DataFrame({"first": hashes, "second": hashes, "orientation": 1}),
            copies,
            copies.assign(first=copies.second, second=copies["first"], orientation=copies.orientation.map(UNDONE_BY)),
        ]
    ).sort_values("orientation", kind="stable")
    columns = ["image_id", "path", "width", "height", "content_hash"]
    pairs = links.merge(earlier[columns], left_on="first", right_on="content_hash")
    pairs = pairs.merge(later[columns], left_on="second", right_on="content_hash", suffixes=("", "_later"))
    return pairs.drop_duplicates("image_id")


@dataclass(frozen=True)
class _Correction:
    earlier: Dataset
    later: Dataset
    pairs: pd.DataFrame  # of `_same_pictures`

    def new_pictures(self) -> Dataset:
        images = self.later.images
        return self.later.of_images(images[~images.image_id.isin(self.pairs.image_id_later)])

    def applied(self, source: str, problems: Problems) -> Dataset:
        """The earlier dataset, with the later labels in place of its own for the later source's classes."""
        if self.pairs.empty:
            return self.earlier
        images = self.earlier.images.copy()
        corrected = images.image_id.isin(self.pairs.image_id)
        widened = {known: known.union(self.later.classes) for known in set(images.labelled_for[corrected])}
        images.loc[corrected, "labelled_for"] = images.labelled_for[corrected].map(widened.__getitem__)
        images.loc[corrected, "corrected_by"] = source

        instances = self.earlier.instances
        on_corrected = instances.image_id.isin(self.pairs.image_id)
        replaced = on_corrected & instances.class_name.isin(self.later.classes)
        new = self._moved()
        _report_conflicts(new, instances[on_corrected & ~replaced], problems)
        new = self._completed(new[instances.columns], instances[replaced])
        instances = pd.concat([instances[~replaced], new], ignore_index=True)
        order = pd.Index(images.image_id).get_indexer(instances.image_id).argsort(kind="stable")
        return replace(self.earlier, images=images, instances=instances.iloc[order])

    def _moved(self) -> pd.DataFrame:
        """The later objects, in the pixels of the earlier files."""
        objects = self.later.instances.rename(columns={"image_id": "image_id_later"}).merge(self.pairs)
        differs = (objects.orientation != 1) | (objects.width != objects.width_later)
        differs |= objects.height != objects.height_later
        if differs.any():
            moved = list(map(_moved_shape, objects[differs].itertuples()))
            objects.update(pd.DataFrame(moved, objects.index[differs], [*XYXY, "area", "rle"]))
            objects.loc[differs, "stated_area"] = np.nan
        return objects

    def _completed(self, new: pd.DataFrame, old: pd.DataFrame) -> pd.DataFrame:
        """An object that has not moved keeps what the later format or tool could not hold."""
        pairs = new.reset_index().merge(old, on=["image_id", "class_name"], suffixes=("_new", ""))
        shift = np.abs(pairs[XYXY].to_numpy(float) - pairs[[f"{side}_new" for side in XYXY]].to_numpy(float))
        unmoved = pairs[(shift <= _UNCHANGED_PIXELS).all(axis=1)].drop_duplicates("index").set_index("index")
        flags = [flag for flag in ("is_crowd", "is_difficult") if not self.later.instances[flag].any()]
        new = new.copy()
        for columns, rows in [
            (["rle", "area"], unmoved[unmoved.rle_new.isna() & unmoved.rle.notna()]),
            (["attributes", "attributes_known"], unmoved[~unmoved.attributes_known_new]),
            (flags, unmoved),
        ]:
            for column in columns:
                new.loc[rows.index, column] = rows[column]
        return new


def _moved_shape(row: Any) -> tuple[Any, ...]:
    """Its corners, area and mask."""
    size = (row.height_later, row.width_later)
    height, width = size[::-1] if row.orientation >= FIRST_TRANSPOSING else size
    box = turn_box(np.array([row.x1, row.y1, row.x2, row.y2]), row.orientation, *size)
    box = box * np.tile([row.width / width, row.height / height], 2)
    if not isinstance(row.rle, str):
        return *box, box_area(box), None
    mask = rle.resize(turn_mask(row.rle, row.orientation, *size), height, width, row.height, row.width)
    _, [area] = rle.measure([rle.as_coco(mask, row.height, row.width)])
    return *box, area, mask


def _report_conflicts(new: pd.DataFrame, standing: pd.DataFrame, problems: Problems) -> None:
    """A source that does not declare a class cannot take its labels away, though it may have been meant to."""
    pairs = new.merge(standing[["image_id", "class_name", *XYXY]], on="image_id", suffixes=("", "_old"))
    iou = box_iou(pairs[XYXY].to_numpy(float), pairs[[f"{side}_old" for side in XYXY]].to_numpy(float))
    message = (
        "its {class_name} lies on an earlier source's {class_name_old}, and both are kept; "
        "to replace that one, list both under this source's `classes`"
    )
    conflicts = pairs.assign(file=pairs.path_later, line=None)[iou >= _CONFLICT_IOU]
    report(problems, conflicts, "conflicting_labels", "noted", message)


def _joined(earlier: Dataset, later: Dataset, source: str) -> Dataset:
    """The earlier source keeps its ids, so that adding one changes nothing that names them."""
    ids = later.images.image_id
    taken = earlier.images.image_id
    new_ids = ids
    while (clashes := new_ids.isin(taken) | new_ids.duplicated()).any():
        new_ids = new_ids.mask(clashes, f"{source}/" + new_ids)
    instances = later.instances.assign(image_id=later.instances.image_id.map(new_ids.set_axis(ids)).astype(str))
    return replace(
        earlier,
        images=pd.concat([earlier.images, later.images.assign(image_id=new_ids)], ignore_index=True),
        instances=pd.concat([earlier.instances, instances], ignore_index=True),
        class_ids=_joined_ids(earlier.class_ids, later.class_ids),
        attribute_ids=_joined_ids(earlier.attribute_ids, later.attribute_ids),
    )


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


def _with_unknown_classes(dataset: Dataset) -> Dataset:
    present = set(dataset.instances.class_name.unique())
    labelled_for = dataset.images.labelled_for.tolist()
    unknown = {known: sorted(present - known) or None for known in set(labelled_for)}
    column = pd.Series([unknown[known] for known in labelled_for], dataset.images.index, object)
    return replace(dataset, images=dataset.images.drop(columns="labelled_for").assign(unknown_classes=column))
