"""Fashionpedia's attribute AP, F1 for each attribute, and the thresholds that give it."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import multi_hot
from detection_assets.evaluation.coco import thresholds
from detection_assets.evaluation.eval_set import EvalSet, Pairs, Shape
from detection_assets.evaluation.matching import Matches, match, score_ranks
from detection_assets.evaluation.metric_rows import MetricRow
from detection_assets.evaluation.thresholds import best_threshold
from detection_assets.geometry.boxes import COCO_IOUS

_FEWEST_EXAMPLES = 5  # below this, an attribute's best threshold is noise


def _macro_f1(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, the mean of the F1 of the ones and of the zeros, leaving out one that neither row has."""
    wrong = (first != second).sum(axis=1)
    right = np.stack([(first & second).sum(axis=1), (~first & ~second).sum(axis=1)])
    present = right + wrong > 0
    f1 = np.divide(2 * right, 2 * right + wrong, out=np.zeros(right.shape), where=present)
    return f1.sum(axis=0) / present.sum(axis=0)


def ap_figures(eval_set: EvalSet, shape: Shape, classes_with_attributes: Collection[str]) -> Iterator[MetricRow]:
    """COCO's AP where a match in a `classes_with_attributes` class also needs attribute F1 ≥ f, for ten values of f.

    Each of those ten is a slice of the mean, and any other class is one slice.
    """
    labels = eval_set.labels
    has_attributes = np.isin(eval_set.classes, list(classes_with_attributes))
    ranks = score_ranks(eval_set)
    within_cap = ranks <= eval_set.cap
    pairs = eval_set.pairs(shape)
    pairs = pairs.where((pairs.iou >= 0.5) & has_attributes[labels.category][pairs.label] & within_cap[pairs.detection])
    order = np.lexsort((pairs.label, eval_set.ignored[pairs.label], pairs.detection, ranks[pairs.detection]))
    pairs = pairs.where(order)
    f1 = _macro_f1(
        multi_hot(eval_set.detections.attributes.iloc[pairs.detection], eval_set.attributes),
        multi_hot(labels.attributes.iloc[pairs.label], eval_set.attributes),
    )
    f1[~labels.attributes_known.to_numpy(bool)[pairs.label]] = 1  # unknown attributes cannot be got wrong

    unweighted = np.ones((1, len(eval_set.images)))
    slices = np.full((len(COCO_IOUS), len(COCO_IOUS), len(eval_set.classes)), np.nan)  # (F1, IoU, class)
    slices[0] = match(eval_set, shape).class_aps(unweighted)[0]
    for position, min_f1 in enumerate(thresholds(COCO_IOUS)):
        matched_idxs = np.stack([_match(eval_set, pairs, f1, min_iou, min_f1) for min_iou in thresholds(COCO_IOUS)])
        aps = Matches.of(eval_set, matched_idxs, within_cap).class_aps(unweighted)[0]
        slices[position][:, has_attributes] = aps[:, has_attributes]

    yield from _slice_means(None, slices)
    for category, name in enumerate(eval_set.classes):
        yield from _slice_means(name, slices[..., [category]])


def _slice_means(class_name: str | None, slices: np.ndarray) -> Iterator[MetricRow]:
    """The mean of (F1, IoU, class) APs, then the mean at each IoU. Nothing where all are NaN."""
    if np.isnan(slices).all():
        return
    yield MetricRow("attribute_ap", class_name, None, np.nanmean(slices))
    for position, iou in enumerate(COCO_IOUS):
        yield MetricRow("attribute_ap", class_name, iou, np.nanmean(slices[:, position]))


def _match(eval_set: EvalSet, pairs: Pairs, f1: np.ndarray, min_iou: float, min_f1: float) -> np.ndarray:
    """Each detection's label, or -1. `pairs` run from the best detection down, with each one's pairs together.

    The official rule, unlike COCO's: a later object displaces an earlier only if both its IoU and F1 are as good.
    """
    eligible = (pairs.iou >= min_iou) & (f1 >= min_f1)
    columns = [column[eligible].tolist() for column in (*pairs, f1)]
    ignored = eval_set.ignored
    matched_idxs = np.full(len(eval_set.detections), -1)
    taken: set[int] = set()
    held_iou = held_f1 = 0.0
    for detection, label, iou, pair_f1 in zip(*columns, strict=True):
        if label in taken:
            continue
        held = matched_idxs[detection]
        if held < 0 or (iou >= held_iou and pair_f1 >= held_f1 and ignored[label] == ignored[held]):
            taken.discard(held)
            taken.add(label)
            matched_idxs[detection] = label
            held_iou = iou
            held_f1 = pair_f1
    return matched_idxs


def _true_positives(matches: Matches) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The detections that hit, at the first IoU, an object whose attributes are known; and those objects."""
    eval_set = matches.eval_set
    rows = np.flatnonzero(matches.hit[0])
    rows = rows[eval_set.labels.attributes_known.to_numpy(bool)[matches.label[0, rows]]]
    return eval_set.detections.iloc[rows], eval_set.labels.iloc[matches.label[0, rows]]


def f1_figures(matches: Matches) -> Iterator[MetricRow]:
    """F1 for each attribute, over the objects that were found. The attribute's name stands as the class."""
    names = matches.eval_set.attributes
    detections, labels = _true_positives(matches)
    predicted = multi_hot(detections.attributes, names)
    gt_attributes = multi_hot(labels.attributes, names)
    occurs = multi_hot(matches.eval_set.labels.attributes, names).any(axis=0)
    f1 = 2 * (predicted & gt_attributes).sum(axis=0) / np.maximum(predicted.sum(axis=0) + gt_attributes.sum(axis=0), 1)
    for column in np.flatnonzero(occurs):
        yield MetricRow("attribute_f1", names[column], None, f1[column])
    if occurs.any():
        yield MetricRow("attribute_f1", None, None, f1[occurs].mean())


def choose_thresholds(matches: Matches, names: Sequence[str]) -> list[float]:
    """The best-F1 threshold on `attribute_scores` for each of `names`; 0.5 where there are too few examples."""

    def choose(scores: np.ndarray, present: np.ndarray) -> float | None:
        positives = present.sum()
        return best_threshold(scores, present, positives) if positives >= _FEWEST_EXAMPLES else None

    detections, labels = _true_positives(matches)
    attribute_scores = np.array(detections.attribute_scores.tolist()).reshape(-1, len(names))
    gt_attributes = multi_hot(labels.attributes, names)
    return [choose(scores, present) or 0.5 for scores, present in zip(attribute_scores.T, gt_attributes.T, strict=True)]
