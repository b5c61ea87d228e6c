"""Labels and detections side by side, as every protocol takes them."""

import copy
from collections.abc import Collection
from dataclasses import replace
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
ON_LABEL_IOU = 0.5  # from here on, a box shows a labelled object, whose class is known

# Fashionpedia's protocol lists the classes that have attributes, whatever a sample of its labels shows.
_FASHIONPEDIA = {"shirt, blouse": 0, "top, t-shirt, sweatshirt": 1, "cape": 12}
_FASHIONPEDIA_WITH_ATTRIBUTES = {*range(13), 28, 29, 31, 32, 33}


class Pairs(NamedTuple):
    """Overlapping detections and labels, by row number."""

    detection: np.ndarray
    label: np.ndarray
    iou: np.ndarray

    def where(self, kept: np.ndarray) -> "Pairs":
        """The pairs that a boolean mask keeps, or those at the given positions, in that order."""
        return Pairs(*(column[kept] for column in self))


class EvalSet:
    """`detections` has the columns of the `predictions` view. Those of other images are left out.

    So are those of a class that is unknown in their image, unless they lie on an object of another class.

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
        if masks is None:
            masks = not detections.empty and bool(detections.rle.notna().all())
        self._with_masks = masks
        self._classes_with_attributes = classes_with_attributes
        self._class_ids = dataset.class_ids
        # In the order of their ids, which is how COCO's evaluator breaks ties between images.
        ids = dataset.images.image_id.tolist()
        order = sorted(range(len(ids)), key=lambda row: natural_order(ids[row]))
        self.images = dataset.images.iloc[order].reset_index(drop=True)
        self.attributes = list(dataset.attribute_ids)
        self.classes = list(dict.fromkeys([*dataset.classes, *detections.class_name.unique()]))
        self.labels = self._numbered(dataset.instances)
        self.detections = self._numbered(detections)
        self._pairs: dict[tuple[Any, ...], Pairs] = {}
        self._dataset = dataset
        unknown = replace(dataset, images=self.images).unknown(self.classes)
        if unknown.any():
            self._leave_out(unknown[self.detections.image, self.detections.category])

    def _leave_out(self, unknown: np.ndarray) -> None:
        pairs = self.pairs(any_class=True)
        on_label = (pairs.iou >= ON_LABEL_IOU) & ~self.labels.is_crowd.to_numpy(bool)[pairs.label]
        unknown[pairs.detection[on_label]] = False
        self.detections = self.detections[~unknown].reset_index(drop=True)
        self._pairs = {}

    def of_images(self, images: pd.DataFrame) -> "EvalSet":
        return EvalSet(
            self._dataset.of_images(images),
            self.detections,
            masks=self._with_masks,
            classes_with_attributes=self._classes_with_attributes,
        )

    def by_source(self, fewest: int = 2) -> dict[str, "EvalSet"]:
        """Those with an object to find. Empty if the images come from fewer sources than that."""
        sources = self._dataset.by_source(fewest)
        return {name: self.of_images(part.images) for name, part in sources.items() if part.has_scored_objects}

    def masked_part(self) -> "EvalSet | None":
        """Where only some labels have masks: the images in which all do, if masks can be scored on them."""
        has_mask = self.labels.rle.notna()
        if not self._with_masks or has_mask.all() or not has_mask.any():
            return None
        part = self.of_images(self.images[~self.images.index.isin(self.labels.image[~has_mask])])
        return None if part.ignored.all() else part

    def with_detections(self, kept: np.ndarray) -> "EvalSet":
        """The same labels, with the detections that a boolean mask keeps."""
        other = copy.copy(self)
        other.detections = self.detections[kept].reset_index(drop=True)
        other._pairs = {}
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
        most_labels = self.labels.groupby(["image", "category"]).size().to_numpy().max(initial=0)
        return round_up(max(1, most_labels), 100)

    @property
    def shapes(self) -> list[Shape]:
        """What can be scored. Masks need one on every label, or the labels without would count as misses."""
        return ["box", "mask"] if self._with_masks and self.labels.rle.notna().all() else ["box"]

    @cached_property
    def classes_with_attributes(self) -> Collection[str]:
        """The classes whose attributes are scored."""
        if not self.attributes:
            return []
        given = self._classes_with_attributes
        predicts_attributes = self.detections.attributes.map(len).any() if given is None else bool(given)
        if not predicts_attributes:
            return []
        if _FASHIONPEDIA.items() <= self._class_ids.items():
            return [name for name, key in self._class_ids.items() if key in _FASHIONPEDIA_WITH_ATTRIBUTES]
        return given or self.labels.class_name[self.labels.attributes.map(len) > 0].unique().tolist()

    def masks(self, rows: pd.DataFrame) -> list[dict[str, Any]]:
        """The masks of rows of `labels` or `detections`, in COCO's form. Every row must have one."""
        sizes = self.images[["height", "width"]].to_numpy()[rows.image].tolist()
        return [rle.as_coco(mask, *size) for mask, size in zip(rows.rle.tolist(), sizes, strict=True)]

    def pairs(self, shape: Shape = "box", *, crowds: bool = True, any_class: bool = False) -> Pairs:
        """The pairs that overlap. With `crowds`, overlap with a crowd is a share of the detection alone."""
        crowd = self.labels.is_crowd.to_numpy(bool) & crowds
        key = (shape, crowd.any(), any_class)
        if key not in self._pairs:
            # Only rows of one group are paired: of an image and class, or with `any_class` of an image.
            stride = 0 if any_class else len(self.images)
            detection_groups = (self.detections.category * stride + self.detections.image).to_numpy()
            label_groups = (self.labels.category * stride + self.labels.image).to_numpy()
            find_pairs = self._mask_pairs if shape == "mask" else self._box_pairs
            pieces = find_pairs(detection_groups, label_groups, crowd)
            nothing = Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
            self._pairs[key] = Pairs(*map(np.concatenate, zip(nothing, *pieces, strict=True)))
        return self._pairs[key]

    def _box_pairs(self, detection_groups: np.ndarray, label_groups: np.ndarray, crowd: np.ndarray) -> list[Pairs]:
        boxes = self.detections[XYXY].to_numpy(float)
        gt_boxes = self.labels[XYXY].to_numpy(float)
        # The labels of a detection's group are `order[start:end]`.
        order = np.argsort(label_groups, kind="stable")
        starts = np.searchsorted(label_groups[order], detection_groups, "left")
        ends = np.searchsorted(label_groups[order], detection_groups, "right")
        counts = ends - starts
        pieces = []
        for rows in np.array_split(np.arange(len(boxes)), 1 + counts.sum() // 1_000_000):  # bounds the memory
            detection = np.repeat(rows, counts[rows])
            label = order[np.arange(len(detection)) + np.repeat(ends[rows] - counts[rows].cumsum(), counts[rows])]
            iou = box_iou(boxes[detection], gt_boxes[label], of_first=crowd[label])
            pieces.append(Pairs(detection, label, iou).where(iou > 0))
        return pieces

    def _mask_pairs(self, detection_groups: np.ndarray, label_groups: np.ndarray, crowd: np.ndarray) -> list[Pairs]:
        masks = self.masks(self.detections)
        gt_masks = self.masks(self.labels)
        gt_rows_by_group = self.labels.groupby(label_groups).indices
        pieces = []
        for group, rows in self.detections.groupby(detection_groups).indices.items():
            gt_rows = gt_rows_by_group.get(group)
            if gt_rows is None:
                continue
            is_crowd = crowd[gt_rows].tolist()
            ious = coco_mask.iou([masks[row] for row in rows], [gt_masks[row] for row in gt_rows], is_crowd)
            detection, label = np.nonzero(ious)
            pieces.append(Pairs(rows[detection], gt_rows[label], ious[detection, label]))
        return pieces
