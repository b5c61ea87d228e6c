"""Pascal VOC's matching, with its two areas under the curve and the trapezoid rule."""

from collections.abc import Iterator, Sequence

import numpy as np

from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.metric_rows import MetricRow, tabulate

METRICS = ("voc07_ap", "voc12_ap", "trapezoid_ap")


def figures(eval_set: EvalSet, ious: Sequence[float]) -> Iterator[MetricRow]:
    # Each detection is tied to its best-IoU object, even a taken one; the first listed wins a tie.
    pairs = eval_set.pairs(crowds=False)
    pairs = pairs.where(np.lexsort((pairs.label, -pairs.iou, pairs.detection)))
    pairs = pairs.where(np.unique(pairs.detection, return_index=True)[1])
    best_label, best_iou = np.full(len(eval_set.detections), -1), np.zeros(len(eval_set.detections))
    best_label[pairs.detection], best_iou[pairs.detection] = pairs.label, pairs.iou
    ignored = np.append(eval_set.ignored, False)  # the last entry serves label -1

    objects = np.bincount(eval_set.labels.category[~eval_set.ignored], minlength=len(eval_set.classes))
    categories, scores = eval_set.detections.category.to_numpy(), eval_set.detections.score.to_numpy(float)
    order = np.lexsort((-scores, categories))
    by_class = np.split(order, np.searchsorted(categories[order], np.arange(1, len(eval_set.classes))))
    areas = np.full((len(METRICS), len(ious), len(eval_set.classes)), np.nan)
    for category in np.flatnonzero(objects):
        rows = by_class[category]
        for position, threshold in enumerate(ious):
            claimed = np.where(best_iou[rows] >= threshold, best_label[rows], -1)
            claimed = claimed[~ignored[claimed]]
            labels, firsts = np.unique(claimed, return_index=True)
            areas[:, position, category] = _areas(np.sort(firsts[labels >= 0]), objects[category])
    for metric, values in zip(METRICS, areas, strict=True):
        yield from tabulate(metric, values, ious, eval_set.classes)


def _areas(hits: np.ndarray, objects: int) -> tuple[float, float, float]:
    """The three areas, from the 0-based ranks of the true positives: recall rises only there."""
    found = np.arange(1, len(hits) + 1)
    precision = found / (hits + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    # Recall is compared in whole numbers, because 3/10 falls short of 3 × 0.1 in floats.
    eleven = np.append(envelope, 0)[np.searchsorted(10 * found, objects * np.arange(11))]
    before = np.divide(found - 1, hits, out=np.ones(len(hits)), where=hits > 0)
    return eleven.mean(), envelope.sum() / objects, (before + precision).sum() / 2 / objects
