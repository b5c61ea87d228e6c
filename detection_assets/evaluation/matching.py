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
    hit: np.ndarray  # a true positive
    counted: np.ndarray  # false past the cap, and where the match is an ignored label

    @classmethod
    def of(cls, eval_set: EvalSet, label: np.ndarray, within_cap: np.ndarray) -> "Matches":
        on_ignored = np.append(eval_set.ignored, False)[label]  # the last entry serves -1
        return cls(eval_set, label, hit=(label >= 0) & ~on_ignored, counted=within_cap & ~on_ignored)

    def class_aps(self, weights: np.ndarray) -> np.ndarray:
        """AP by (weighting, threshold, class) when each image counts `weights[weighting, image]` times.

        NaN for a class without objects. One row of ones gives COCO's AP; a bootstrap gives many rows.
        """
        eval_set = self.eval_set
        labels = eval_set.labels[~eval_set.ignored]
        gt_images_by_class = {category: rows.to_numpy() for category, rows in labels.groupby("category").image}
        images = eval_set.detections.image.to_numpy()
        categories = eval_set.detections.category.to_numpy()
        scores = eval_set.detections.score.to_numpy(float)
        order = np.lexsort((images, -scores, categories))
        by_class = np.split(order, np.searchsorted(categories[order], np.arange(1, len(eval_set.classes))))
        aps = np.full((len(weights), len(self.hit), len(eval_set.classes)), np.nan)
        weights = weights.astype(np.int32)
        for category, gt_images in gt_images_by_class.items():
            rows = by_class[category]
            last_hit = np.flatnonzero(self.hit[:, rows].any(axis=0)).max(initial=-1)
            rows = rows[: last_hit + 1]  # what follows adds no recall
            num_chunks = 1 + len(weights) * (len(rows) + len(gt_images)) // 20_000_000  # bounds the memory
            for chunk in np.array_split(np.arange(len(weights)), num_chunks):
                num_gt = weights[chunk][:, gt_images].sum(axis=1, keepdims=True)
                weight = weights[chunk][:, images[rows]]
                seen = weight.cumsum(axis=1, dtype=np.int32)
                for position, (hit, counted) in enumerate(zip(self.hit[:, rows], self.counted[:, rows], strict=True)):
                    aps[chunk, position, category] = _ap(weight, seen, hit, counted, num_gt)
        return aps


def _ap(weight: np.ndarray, seen: np.ndarray, hit: np.ndarray, counted: np.ndarray, num_gt: np.ndarray) -> np.ndarray:
    """One class's 101-point AP under each weighting, from its detections in falling order of score.

    `weight` and its running sum `seen` are (weighting, detection); `hit` and `counted` are (detection,);
    `num_gt` is (weighting, 1).
    """
    hit_idxs = np.flatnonzero(hit)
    skipped_idxs = np.flatnonzero(~counted)
    tp = weight[:, hit_idxs].cumsum(axis=1)
    skipped = np.pad(weight[:, skipped_idxs].cumsum(axis=1), ((0, 0), (1, 0)))
    skipped_before_hit = skipped[:, np.searchsorted(skipped_idxs, hit_idxs)]
    precision = tp / np.maximum(seen[:, hit_idxs] - skipped_before_hit, 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    recalls_reached = np.searchsorted(_RECALLS, tp / np.maximum(num_gt, 1), side="right")
    ap = (np.diff(recalls_reached, prepend=0, axis=1) * envelope).sum(axis=1) / len(_RECALLS)
    return np.where(num_gt[:, 0] > 0, ap, np.nan)


def score_ranks(eval_set: EvalSet) -> np.ndarray:
    """Each detection's place, from 1, among those of its image and class."""
    scores = eval_set.detections.groupby(["image", "category"]).score
    return scores.rank(method="first", ascending=False).to_numpy(float)


def match(
    eval_set: EvalSet,
    shape: Shape = "box",
    ious: Sequence[float] = COCO_IOUS,
    pairs: Pairs | None = None,
    *,
    capped: bool = True,
) -> Matches:
    """From the best score down, a detection takes its best free object, ordinary before ignored."""
    is_crowd = eval_set.labels.is_crowd.tolist()
    ranks = score_ranks(eval_set)
    within_cap = ranks <= (eval_set.cap if capped else np.inf)
    pairs = eval_set.pairs(shape) if pairs is None else pairs
    pairs = pairs.where(within_cap[pairs.detection] & (pairs.iou >= min(thresholds(ious))))
    pairs = pairs.where(np.lexsort((-pairs.label, -pairs.iou, eval_set.ignored[pairs.label], ranks[pairs.detection])))
    matched_idxs = np.full((len(ious), len(eval_set.detections)), -1, np.int32)
    for position, threshold in enumerate(thresholds(ious)):
        close = pairs.where(pairs.iou >= threshold)
        chosen: dict[int, int] = {}
        taken: set[int] = set()
        for detection, label in zip(close.detection.tolist(), close.label.tolist(), strict=True):
            if detection not in chosen and (label not in taken or is_crowd[label]):
                chosen[detection] = label
                taken.add(label)
        matched_idxs[position, list(chosen)] = list(chosen.values())
    return Matches.of(eval_set, matched_idxs, within_cap)
