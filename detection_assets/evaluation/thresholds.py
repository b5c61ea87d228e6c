"""Operating points: the score above which a detection, or an attribute, is reported."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from detection_assets.evaluation.matching import Matches
from detection_assets.evaluation.metric_rows import MetricRow

_FEWEST_OBJECTS = 5  # below this, a class's own best threshold is noise


def best_threshold(
    scores: np.ndarray, correct: np.ndarray, positives: int, precision: float | None = None
) -> float | None:
    """The threshold of best F1, or of most recall at a `precision`. None where nothing is correct."""
    if not correct.any():
        return None
    order = np.argsort(-scores, kind="stable")
    scores, true, kept = scores[order], correct[order].cumsum(), np.arange(1, len(scores) + 1)
    below = np.append(scores[1:], scores[-1] / 2)
    merit = true / (kept + positives) if precision is None else np.where(true >= precision * kept, true, 0)
    merit = np.where(scores > below, merit, 0)  # equal scores pass or fail together
    cut = merit.argmax()
    # Midway to the next score, where new data is least likely to fall on the wrong side.
    return float(scores[cut] + below[cut]) / 2 if merit[cut] else 1.0


def choose_thresholds(matches: Matches, precision: float | None = None) -> dict[str, float]:
    """A score threshold for each class, from matches at the first IoU. Rare classes share the pooled one."""
    eval_set = matches.eval_set
    found = eval_set.detections.assign(hit=matches.hit[0])[matches.counted[0]]
    objects = eval_set.labels.class_name[~eval_set.ignored].value_counts()

    def choose(rows: pd.DataFrame, positives: int) -> float | None:
        return best_threshold(rows.score.to_numpy(float), rows.hit.to_numpy(bool), positives, precision)

    pooled = choose(found, objects.sum()) or 0.5
    own = {
        name: choose(rows, objects[name])
        for name, rows in found.groupby("class_name")
        if objects.get(name, 0) >= _FEWEST_OBJECTS
    }
    return {name: own.get(name) or pooled for name in eval_set.classes}


def above(detections: pd.DataFrame, thresholds: Mapping[str, float]) -> np.ndarray:
    return (detections.score >= detections.class_name.map(thresholds).astype(float).fillna(0.5)).to_numpy(bool)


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


def figures(points: pd.DataFrame) -> Iterator[MetricRow]:
    for metric in ("score_threshold", "precision", "recall"):
        values = points[metric].dropna()
        yield from (MetricRow(metric, name, 0.5, value) for name, value in values.items())
        if metric != "score_threshold" and len(values):
            yield MetricRow(metric, None, 0.5, values.mean())
