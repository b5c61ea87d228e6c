"""COCO's matching, detection by detection, for what hotcoco's totals do not give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detection_assets.evaluation.coco import thresholds
from detection_assets.evaluation.eval_set import EvalSet, Pairs, Shape
from detection_assets.geometry.boxes import COCO_IOUS

_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Matches:
    """Arrays by (IoU threshold, detection)."""

    eval_set: EvalSet
    label: np.ndarray  # the matched label's row, or -1
    hit: np.ndarray
    counted: np.ndarray  # false past the cap, and where the match is an ignored label

    @classmethod
    def of(cls, eval_set: EvalSet, label: np.ndarray, within_cap: np.ndarray) -> "Matches":
        on_ignored = np.append(eval_set.ignored, False)[label]  # the last entry serves -1
        return cls(eval_set, label, (label >= 0) & ~on_ignored, within_cap & ~on_ignored)

    def class_aps(self, weights: np.ndarray) -> np.ndarray:
        """AP by (weighting, threshold, class) when each image counts `weights[weighting, image]` times.

        NaN for a class without objects. One row of ones gives COCO's AP; a bootstrap gives many rows.
        """
        eval_set, found = self.eval_set, self.eval_set.detections
        labels = eval_set.labels[~eval_set.ignored]
        label_images = {category: rows.to_numpy() for category, rows in labels.groupby("category").image}
        images, categories = found.image.to_numpy(), found.category.to_numpy()
        order = np.lexsort((images, -found.score.to_numpy(float), categories))
        by_class = np.split(order, np.searchsorted(categories[order], np.arange(1, len(eval_set.classes))))
        aps = np.full((len(weights), len(self.hit), len(eval_set.classes)), np.nan)
        weights = weights.astype(np.int32)
        for category, own in label_images.items():
            rows = by_class[category]
            rows = rows[: np.flatnonzero(self.hit[:, rows].any(axis=0)).max(initial=-1) + 1]
            for piece in np.array_split(
                np.arange(len(weights)), 1 + len(weights) * (len(rows) + len(own)) // 20_000_000
            ):
                objects = weights[piece][:, own].sum(axis=1, keepdims=True)
                weight = weights[piece][:, images[rows]]
                seen = weight.cumsum(axis=1, dtype=np.int32)
                for position, (hit, counted) in enumerate(zip(self.hit[:, rows], self.counted[:, rows], strict=True)):
                    aps[piece, position, category] = _ap(weight, seen, hit, counted, objects)
        return aps


def _ap(weight: np.ndarray, seen: np.ndarray, hit: np.ndarray, counted: np.ndarray, objects: np.ndarray) -> np.ndarray:
    hits, skipped = np.flatnonzero(hit), np.flatnonzero(~counted)
    true = weight[:, hits].cumsum(axis=1)
    passed = np.pad(weight[:, skipped].cumsum(axis=1), ((0, 0), (1, 0)))[:, np.searchsorted(skipped, hits)]
    precision = true / np.maximum(seen[:, hits] - passed, 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    reached = np.searchsorted(_RECALLS, true / np.maximum(objects, 1), side="right")
    ap = (np.diff(reached, prepend=0, axis=1) * envelope).sum(axis=1) / len(_RECALLS)
    return np.where(objects[:, 0] > 0, ap, np.nan)


def score_ranks(eval_set: EvalSet) -> np.ndarray:
    """Each detection's place, from 1, among those of its image and class."""
    return (
        eval_set.detections.groupby(["image", "category"]).score.rank(method="first", ascending=False).to_numpy(float)
    )


def match(
    eval_set: EvalSet,
    shape: Shape = "box",
    ious: Sequence[float] = COCO_IOUS,
    pairs: Pairs | None = None,
    *,
    capped: bool = True,
) -> Matches:
    """From the best score down, a detection takes its best free object, ordinary before ignored."""
    found, crowd = eval_set.detections, eval_set.labels.is_crowd.tolist()
    ranks = score_ranks(eval_set)
    within_cap = ranks <= (eval_set.cap if capped else np.inf)
    pairs = eval_set.pairs(shape) if pairs is None else pairs
    pairs = pairs.where(within_cap[pairs.detection] & (pairs.iou >= min(thresholds(ious))))
    pairs = pairs.where(np.lexsort((-pairs.label, -pairs.iou, eval_set.ignored[pairs.label], ranks[pairs.detection])))
    matched = np.full((len(ious), len(found)), -1, np.int32)
    for position, threshold in enumerate(thresholds(ious)):
        close = pairs.where(pairs.iou >= threshold)
        chosen: dict[int, int] = {}
        taken: set[int] = set()
        for detection, label in zip(close.detection.tolist(), close.label.tolist(), strict=True):
            if detection not in chosen and (label not in taken or crowd[label]):
                chosen[detection] = label
                taken.add(label)
        matched[position, list(chosen)] = list(chosen.values())
    return Matches.of(eval_set, matched, within_cap)
