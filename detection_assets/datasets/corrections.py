"""A later source's labels in place of an earlier one's, where both hold the same picture."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from detection_assets.datasets.problems import Problems, report
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, box_area, box_iou
from detection_assets.geometry.turning import FIRST_TRANSPOSING, UNDONE_BY, turn_box, turn_mask
from detection_assets.store.tables import positions

FLAGS = ("is_crowd", "is_difficult")

_UNCHANGED_PIXELS = 1  # by which a tool's rounding may move a box
_CONFLICT_IOU = 0.9


def same_pictures(earlier: pd.DataFrame, later: pd.DataFrame, copies: pd.DataFrame) -> pd.DataFrame:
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


def moved(later: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """The later objects that are on `same_pictures`, as objects of the earlier files and in their pixels."""
    objects = later.rename(columns={"image_id": "image_id_later"}).merge(pairs)
    differs = (objects.orientation != 1) | (objects.width != objects.width_later)
    differs |= objects.height != objects.height_later
    if differs.any():
        shapes = list(map(_moved_shape, objects[differs].itertuples()))
        objects.update(pd.DataFrame(shapes, objects.index[differs], [*XYXY, "area", "rle"]))
        objects.loc[differs, "stated_area"] = np.nan
    return objects[later.columns]


@dataclass(frozen=True)
class Correction:
    pairs: pd.DataFrame  # of `same_pictures`
    classes: Collection[str]  # that the later source is labelled for
    flags: Collection[str]  # those of `FLAGS` that any of its objects has

    def applied(self, earlier: pd.DataFrame, later: pd.DataFrame, problems: Problems) -> pd.DataFrame:
        """Some images' objects, with the `later` ones in place of those of its classes. Those are `moved`."""
        on_corrected = positions(earlier.image_id, self.pairs.image_id) >= 0
        replaced = on_corrected & earlier.class_name.isin(self.classes)
        new = later.merge(self.pairs[["image_id", "path_later"]])
        _report_conflicts(new, earlier[on_corrected & ~replaced], problems)
        return pd.concat([earlier[~replaced], self._completed(later, earlier[replaced])], ignore_index=True)

    def _completed(self, new: pd.DataFrame, old: pd.DataFrame) -> pd.DataFrame:
        """An object that has not moved keeps what the later format or tool could not hold."""
        pairs = new.reset_index().merge(old, on=["image_id", "class_name"], suffixes=("_new", ""))
        shift = np.abs(pairs[XYXY].to_numpy(float) - pairs[[f"{side}_new" for side in XYXY]].to_numpy(float))
        unmoved = pairs[(shift <= _UNCHANGED_PIXELS).all(axis=1)].drop_duplicates("index").set_index("index")
        new = new.copy()
        for columns, rows in [
            (["rle", "area"], unmoved[unmoved.rle_new.isna() & unmoved.rle.notna()]),
            (["attributes", "attributes_known"], unmoved[~unmoved.attributes_known_new]),
            ([flag for flag in FLAGS if flag not in self.flags], unmoved),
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
