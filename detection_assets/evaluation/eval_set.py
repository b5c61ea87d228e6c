"""Labels and detections side by side, as every protocol takes them."""

import copy
from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from hotcoco import mask as coco_mask

from detection_assets.datasets.class_names import natural_order
from detection_assets.datasets.dataset import Dataset
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY, box_iou, round_up

Shape = Literal["box", "mask"]

# Fashionpedia's protocol lists the classes that have attributes, whatever a sample of its labels shows.
_FASHIONPEDIA = {"shirt, blouse": 0, "top, t-shirt, sweatshirt": 1, "cape": 12}
_FASHIONPEDIA_DESCRIBED = {*range(13), 28, 29, 31, 32, 33}


class Pairs(NamedTuple):
    """Overlapping detections and labels, by row number."""

    detection: np.ndarray
    label: np.ndarray
    iou: np.ndarray

    def where(self, kept: np.ndarray) -> "Pairs":
        return Pairs(*(column[kept] for column in self))


class EvalSet:
    """`detections` has the columns of the `predictions` view. Those of other images are left out.

    Both tables gain `image` and `category`, the positions in `images` and `classes`.
    """

    def __init__(
        self,
        dataset: Dataset,
        detections: pd.DataFrame,
        *,
        masks: bool | None = None,
        classes_with_attributes: Collection[str] | None = None,
    ) -> None:
        """What the detector can do is read off its detections, unless `masks` and `classes_with_attributes` say.

        `classes_with_attributes` names the classes that carry attributes, and is empty for a detector without them.
        """
        self._with_masks = bool(len(detections) and detections.rle.notna().all()) if masks is None else masks
        self._classes_with_attributes, self._class_ids = classes_with_attributes, dataset.class_ids
        # In the order of their ids, which is how COCO's evaluator breaks ties between images.
        ids = dataset.images.image_id.tolist()
        order = sorted(range(len(ids)), key=lambda row: natural_order(ids[row]))
        self.images = dataset.images.iloc[order].reset_index(drop=True)
        self.attributes = list(dataset.attribute_ids)
        self.classes = list(dict.fromkeys([*dataset.classes, *detections.class_name.unique()]))
        self.labels, self.detections = self._numbered(dataset.instances), self._numbered(detections)
        self._pairs: dict[tuple[Any, ...], Pairs] = {}

    def with_detections(self, kept: np.ndarray) -> "EvalSet":
        other = copy.copy(self)
        other.detections, other._pairs = self.detections[kept].reset_index(drop=True), {}
        return other

    def _numbered(self, rows: pd.DataFrame) -> pd.DataFrame:
        def positions(column: pd.Series, among: Any) -> np.ndarray:
            codes, distinct = pd.factorize(column)
            return pd.Index(among).get_indexer(distinct)[codes]

        rows = rows.assign(
            image=positions(rows.image_id, self.images.image_id), category=positions(rows.class_name, self.classes)
        )
        return rows[rows.image >= 0].reset_index(drop=True)

    @cached_property
    def ignored(self) -> np.ndarray:
        """The labels that are neither a miss nor a cause of false positives."""
        return (self.labels.is_crowd | self.labels.is_difficult).to_numpy(bool)

    @cached_property
    def cap(self) -> int:
        """Detections counted for an image and class: COCO's 100, or more where the labels hold more."""
        return round_up(max(1, self.labels.groupby(["image", "category"]).size().to_numpy().max(initial=0)), 100)

    @property
    def shapes(self) -> list[Shape]:
        """What can be scored. Masks need one on every label, or the labels without would count as misses."""
        return ["box", "mask"] if self._with_masks and self.labels.rle.notna().all() else ["box"]

    @cached_property
    def classes_with_attributes(self) -> Collection[str]:
        """The classes whose attributes are scored."""
        given = self._classes_with_attributes
        if not (self.attributes and (self.detections.attributes.map(len).any() if given is None else given)):
            return []
        if _FASHIONPEDIA.items() <= self._class_ids.items():
            return [name for name, key in self._class_ids.items() if key in _FASHIONPEDIA_DESCRIBED]
        return given or self.labels.class_name[self.labels.attributes.map(len) > 0].unique().tolist()

    def masks(self, rows: pd.DataFrame) -> list[dict[str, Any]]:
        sizes = self.images[["height", "width"]].to_numpy()[rows.image].tolist()
        return [rle.as_coco(mask, *size) for mask, size in zip(rows.rle.tolist(), sizes, strict=True)]

    def pairs(self, shape: Shape = "box", *, crowds: bool = True, any_class: bool = False) -> Pairs:
        """The pairs that overlap. With `crowds`, overlap with a crowd is a share of the detection alone."""
        crowd = self.labels.is_crowd.to_numpy(bool) & crowds
        key = (shape, crowd.any(), any_class)
        if key not in self._pairs:
            stride = 0 if any_class else self.images.shape[0]
            found, truth = ((rows.category * stride + rows.image).to_numpy() for rows in (self.detections, self.labels))
            pieces = (self._mask_pairs if shape == "mask" else self._box_pairs)(found, truth, crowd)
            nothing = Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
            self._pairs[key] = Pairs(*map(np.concatenate, zip(nothing, *pieces, strict=True)))
        return self._pairs[key]

    def _box_pairs(self, found_groups: np.ndarray, label_groups: np.ndarray, crowd: np.ndarray) -> list[Pairs]:
        found, truth = self.detections[XYXY].to_numpy(float), self.labels[XYXY].to_numpy(float)
        order = np.argsort(label_groups, kind="stable")
        first, last = (np.searchsorted(label_groups[order], found_groups, side) for side in ("left", "right"))
        counts, pieces = last - first, []
        for rows in np.array_split(np.arange(len(found)), 1 + counts.sum() // 1_000_000):  # bounds the memory
            detection = np.repeat(rows, counts[rows])
            label = order[np.arange(len(detection)) + np.repeat(last[rows] - counts[rows].cumsum(), counts[rows])]
            iou = box_iou(found[detection], truth[label], of_first=crowd[label])
            pieces.append(Pairs(detection, label, iou).where(iou > 0))
        return pieces

    def _mask_pairs(self, found_groups: np.ndarray, label_groups: np.ndarray, crowd: np.ndarray) -> list[Pairs]:
        found, truth = self.masks(self.detections), self.masks(self.labels)
        labels_of, pieces = self.labels.groupby(label_groups).indices, []
        for group, rows in self.detections.groupby(found_groups).indices.items():
            if (own := labels_of.get(group)) is not None:
                ious = coco_mask.iou([found[row] for row in rows], [truth[row] for row in own], crowd[own].tolist())
                detection, label = np.nonzero(ious)
                pieces.append(Pairs(rows[detection], own[label], ious[detection, label]))
        return pieces
