"""Operating points: the score above which a detection, or an attribute, is reported."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.evaluation.matching import Matches
from detection_assets.evaluation.metric_rows import MetricRow

_FEWEST_OBJECTS = 5  # below this, a class's own best threshold is noise


def best_threshold(
    scores: np.ndarray, correct: np.ndarray, positives: int, precision: float | None = None
) -> float | None:
    """The threshold of best F1, or of most recall at a `precision`. None where nothing is correct.

    `scores` and the boolean `correct` are (n,), in any order. `positives` counts the missed objects too.
    """
    if not correct.any():
        return None
    order = np.argsort(-scores, kind="stable")
    scores = scores[order]
    tp = correct[order].cumsum()
    num_kept = np.arange(1, len(scores) + 1)
    next_scores = np.append(scores[1:], scores[-1] / 2)
    # Half the F1, or the true positives where the precision is met.
    merit = tp / (num_kept + positives) if precision is None else np.where(tp >= precision * num_kept, tp, 0)
    merit = np.where(scores > next_scores, merit, 0)  # equal scores pass or fail together
    cut = merit.argmax()
    if not merit[cut]:
        return 1.0
    # Midway to the next score, where new data is least likely to fall on the wrong side.
    return float(scores[cut] + next_scores[cut]) / 2


def choose_thresholds(matches: Matches, precision: float | None = None) -> dict[str, float]:
    """A score threshold for each class, from matches at the first IoU. Rare classes share the pooled one."""
    eval_set = matches.eval_set
    detections = eval_set.detections.assign(hit=matches.hit[0])[matches.counted[0]]
    num_gt = eval_set.labels.class_name[~eval_set.ignored].value_counts()

    def choose(rows: pd.DataFrame, positives: int) -> float | None:
        return best_threshold(rows.score.to_numpy(float), rows.hit.to_numpy(bool), positives, precision)

    pooled = choose(detections, num_gt.sum()) or 0.5
    by_class = {
        name: choose(rows, num_gt[name])
        for name, rows in detections.groupby("class_name")
        if num_gt.get(name, 0) >= _FEWEST_OBJECTS
    }
    return {name: by_class.get(name) or pooled for name in eval_set.classes}


def above(detections: pd.DataFrame, thresholds: Mapping[str, float]) -> np.ndarray:
    """Which detections reach their class's threshold, which is 0.5 for a class that has none."""
    min_scores = detections.class_name.map(thresholds).astype(float).fillna(0.5)
    return (detections.score >= min_scores).to_numpy(bool)


def operating_points(matches: Matches, thresholds: Mapping[str, float]) -> pd.DataFrame:
    """For each class: its threshold, and the objects, hits and false alarms that it gives."""
    eval_set = matches.eval_set
    kept = above(eval_set.detections, thresholds) & matches.counted[0]
    counts = {
        "objects": eval_set.labels.category[~eval_set.ignored],
        "hits": eval_set.detections.category[kept & matches.hit[0]],
        "false_alarms": eval_set.detections.category[kept & ~matches.hit[0]],
    }
    points = pd.DataFrame(
        {name: np.bincount(rows, minlength=len(eval_set.classes)) for name, rows in counts.items()},
        index=eval_set.classes,
    )
    return points.assign(
        score_threshold=pd.Series(thresholds, dtype=float),
        precision=points.hits / (points.hits + points.false_alarms),
        recall=points.hits / points.objects,
    )


def switched_off(thresholds: Mapping[str, float]) -> list[str]:
    return [name for name, threshold in thresholds.items() if threshold >= 1]


class CurvePoint(NamedTuple):
    threshold: float
    hits: int
    false_alarms: int


class ThresholdCurve(NamedTuple):
    class_name: str
    objects: int
    points: list[CurvePoint]  # by rising threshold
    chosen: int  # the point of its own threshold


def threshold_curves(matches: Matches, classes: Iterable[str], thresholds: Mapping[str, float]) -> list[ThresholdCurve]:
    """What each class would give at every hundredth, and at its own threshold."""
    eval_set = matches.eval_set
    detections = eval_set.detections[["class_name", "score"]].assign(hit=matches.hit[0])[matches.counted[0]]
    objects = eval_set.labels.class_name[~eval_set.ignored].value_counts()
    curves = []
    for name in classes:
        own = detections[detections.class_name == name]
        chosen = thresholds.get(name, 0.5)
        steps = np.union1d(np.arange(101) / 100, chosen)
        hits, alarms = (
            len(scores) - np.searchsorted(np.sort(scores), steps)
            for scores in (own.score[own.hit], own.score[~own.hit])
        )
        points = list(map(CurvePoint, steps.round(4).tolist(), hits.tolist(), alarms.tolist()))
        curves.append(ThresholdCurve(name, int(objects.get(name, 0)), points, int(np.searchsorted(steps, chosen))))
    return curves


def figures(points: pd.DataFrame) -> Iterator[MetricRow]:
    """The table of `operating_points` by class, with the means of precision and recall."""
    for metric in ("score_threshold", "precision", "recall"):
        values = points[metric].dropna()
        yield from (MetricRow(metric, name, 0.5, value) for name, value in values.items())
        if metric != "score_threshold" and len(values):
            yield MetricRow(metric, None, 0.5, values.mean())
