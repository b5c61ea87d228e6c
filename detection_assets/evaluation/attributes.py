"""Fashionpedia's attribute AP, F1 for each attribute, and the thresholds that give it."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from detection_assets.evaluation.coco import thresholds
from detection_assets.evaluation.eval_set import EvalSet, Pairs, Shape
from detection_assets.evaluation.matching import Matches, match, score_ranks
from detection_assets.evaluation.metric_rows import MetricRow
from detection_assets.evaluation.thresholds import best_threshold
from detection_assets.geometry.boxes import COCO_IOUS


def multi_hot(lists: pd.Series, names: Sequence[str]) -> np.ndarray:
    listed = lists.reset_index(drop=True).explode().dropna()
    columns = pd.Index(names).get_indexer(listed)
    hot = np.zeros((len(lists), len(names)), bool)
    hot[listed.index[columns >= 0], columns[columns >= 0]] = True
    return hot


def _macro_f1(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, the mean of the F1 of the ones and of the zeros, leaving out one that neither row has."""
    wrong = (first != second).sum(axis=1)
    right = np.stack([(first & second).sum(axis=1), (~first & ~second).sum(axis=1)])
    present = right + wrong > 0
    return np.divide(2 * right, 2 * right + wrong, out=np.zeros(right.shape), where=present).sum(axis=0) / present.sum(
        axis=0
    )


def ap_figures(eval_set: EvalSet, shape: Shape, classes_with_attributes: Collection[str]) -> Iterator[MetricRow]:
    """COCO's AP where a match in a `classes_with_attributes` class also needs attribute F1 ≥ f, for ten values of f.

    Each of those ten is a slice of the mean, and any other class is one slice.
    """
    labels, found = eval_set.labels, eval_set.detections
    is_described, once = np.isin(eval_set.classes, list(classes_with_attributes)), np.ones((1, len(eval_set.images)))
    ranks, pairs = score_ranks(eval_set), eval_set.pairs(shape)
    pairs = pairs.where(
        (pairs.iou >= 0.5) & is_described[labels.category][pairs.label] & (ranks[pairs.detection] <= eval_set.cap)
    )
    pairs = pairs.where(
        np.lexsort((pairs.label, eval_set.ignored[pairs.label], pairs.detection, ranks[pairs.detection]))
    )
    f1 = _macro_f1(
        multi_hot(found.attributes.iloc[pairs.detection], eval_set.attributes),
        multi_hot(labels.attributes.iloc[pairs.label], eval_set.attributes),
    )
    f1[~labels.attributes_known.to_numpy(bool)[pairs.label]] = 1  # unknown attributes cannot be got wrong
    slices = np.full((len(COCO_IOUS), len(COCO_IOUS), len(eval_set.classes)), np.nan)  # F1, IoU, class
    slices[0] = match(eval_set, shape).class_aps(once)[0]
    for position, least_f1 in enumerate(thresholds(COCO_IOUS)):
        matched = np.stack([_match(eval_set, pairs, f1, least_iou, least_f1) for least_iou in thresholds(COCO_IOUS)])
        slices[position][:, is_described] = Matches.of(eval_set, matched, ranks <= eval_set.cap).class_aps(once)[0][
            :, is_described
        ]
    for name, own in [
        (None, slices),
        *((name, slices[..., [category]]) for category, name in enumerate(eval_set.classes)),
    ]:
        if not np.isnan(own).all():
            yield MetricRow("attribute_ap", name, None, np.nanmean(own))
            yield from (
                MetricRow("attribute_ap", name, iou, np.nanmean(own[:, row])) for row, iou in enumerate(COCO_IOUS)
            )


def _match(eval_set: EvalSet, pairs: Pairs, f1: np.ndarray, least_iou: float, least_f1: float) -> np.ndarray:
    """The official rule, unlike COCO's: a later object displaces an earlier only if both its IoU and F1 are as good."""
    eligible = (pairs.iou >= least_iou) & (f1 >= least_f1)
    matched, ignored = np.full(len(eval_set.detections), -1), eval_set.ignored
    taken: set[int] = set()
    best = (0.0, 0.0)
    for detection, label, iou, agreement in zip(*(column[eligible].tolist() for column in (*pairs, f1)), strict=True):
        held = matched[detection]
        if label not in taken and (
            held < 0 or (iou >= best[0] and agreement >= best[1] and ignored[label] == ignored[held])
        ):
            taken.discard(held)
            taken.add(label)
            matched[detection], best = label, (iou, agreement)
    return matched


def _found_objects(matches: Matches) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The detections that hit, at the first IoU, an object whose attributes are known; and those objects."""
    eval_set = matches.eval_set
    rows = np.flatnonzero(matches.hit[0])
    rows = rows[eval_set.labels.attributes_known.to_numpy(bool)[matches.label[0, rows]]]
    return eval_set.detections.iloc[rows], eval_set.labels.iloc[matches.label[0, rows]]


def f1_figures(matches: Matches) -> Iterator[MetricRow]:
    """F1 for each attribute, over the objects that were found. The attribute's name stands as the class."""
    names = matches.eval_set.attributes
    given, wanted = (multi_hot(rows.attributes, names) for rows in _found_objects(matches))
    occurs = multi_hot(matches.eval_set.labels.attributes, names).any(axis=0)
    f1 = 2 * (given & wanted).sum(axis=0) / np.maximum(given.sum(axis=0) + wanted.sum(axis=0), 1)
    yield from (MetricRow("attribute_f1", names[column], None, f1[column]) for column in np.flatnonzero(occurs))
    if occurs.any():
        yield MetricRow("attribute_f1", None, None, f1[occurs].mean())


def choose_thresholds(matches: Matches, names: Sequence[str]) -> list[float]:
    """The best-F1 threshold on `attribute_scores` for each of `names`; 0.5 where there are too few examples."""
    found, objects = _found_objects(matches)
    scores, wanted = (
        np.array(found.attribute_scores.tolist()).reshape(-1, len(names)),
        multi_hot(objects.attributes, names),
    )
    return [
        (best_threshold(own, truth, truth.sum()) if truth.sum() >= 5 else None) or 0.5
        for own, truth in zip(scores.T, wanted.T, strict=True)
    ]
