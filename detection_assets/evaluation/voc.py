"""Pascal VOC's matching, with its two areas under the curve and the trapezoid rule."""

from collections.abc import Iterator, Sequence

import numpy as np

from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.metric_rows import MetricRow, tabulate

METRICS = ("voc07_ap", "voc12_ap", "trapezoid_ap")


def figures(eval_set: EvalSet, ious: Sequence[float]) -> Iterator[MetricRow]:
    """Each of `METRICS`, by class and IoU threshold."""
    detections = eval_set.detections
    # Each detection is tied to its best-IoU object, even a taken one; the first listed wins a tie.
    pairs = eval_set.pairs(crowds=False)
    pairs = pairs.where(np.lexsort((pairs.label, -pairs.iou, pairs.detection)))
    pairs = pairs.where(np.unique(pairs.detection, return_index=True)[1])
    best_label = np.full(len(detections), -1)
    best_label[pairs.detection] = pairs.label
    best_iou = np.zeros(len(detections))
    best_iou[pairs.detection] = pairs.iou
    ignored = np.append(eval_set.ignored, False)  # the last entry serves label -1

    num_gt = np.bincount(eval_set.labels.category[~eval_set.ignored], minlength=len(eval_set.classes))
    categories = detections.category.to_numpy()
    order = np.lexsort((-detections.score.to_numpy(float), categories))
    by_class = np.split(order, np.searchsorted(categories[order], np.arange(1, len(eval_set.classes))))
    areas = np.full((len(METRICS), len(ious), len(eval_set.classes)), np.nan)
    for category in np.flatnonzero(num_gt):
        rows = by_class[category]
        for position, threshold in enumerate(ious):
            matched_idxs = np.where(best_iou[rows] >= threshold, best_label[rows], -1)
            matched_idxs = matched_idxs[~ignored[matched_idxs]]
            labels, first_ranks = np.unique(matched_idxs, return_index=True)  # later matches are duplicates
            areas[:, position, category] = _areas(np.sort(first_ranks[labels >= 0]), num_gt[category])
    for metric, values in zip(METRICS, areas, strict=True):
        yield from tabulate(metric, values, ious, eval_set.classes)


def _areas(hit_ranks: np.ndarray, num_gt: int) -> tuple[float, float, float]:
    """The areas of `METRICS`, from the rising, 0-based ranks of the true positives: recall rises only there."""
    tp = np.arange(1, len(hit_ranks) + 1)
    precision = tp / (hit_ranks + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    # Recall is compared in whole numbers, because 3/10 falls short of 3 × 0.1 in floats.
    eleven_points = np.append(envelope, 0)[np.searchsorted(10 * tp, num_gt * np.arange(11))]
    precision_before = np.divide(tp - 1, hit_ranks, out=np.ones(len(hit_ranks)), where=hit_ranks > 0)
    voc07 = eleven_points.mean()
    voc12 = envelope.sum() / num_gt
    trapezoid = (precision_before + precision).sum() / 2 / num_gt
    return voc07, voc12, trapezoid
