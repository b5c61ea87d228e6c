"""One set of detections from several: of an ensemble's members, of flips and scales, or of an image's tiles."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from detection_assets.geometry.boxes import XYXY, box_iou

SAME_OBJECT_IOU = 0.55


def cluster(sources: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """All the rows, each with its `source` and its `leader`: the row of the best detection of the same object."""
    rows = pd.concat([own.assign(source=number) for number, own in enumerate(sources)], ignore_index=True)
    return rows.assign(leader=_leaders(rows, np.zeros(len(rows), bool)))


def fuse(clustered: pd.DataFrame, weights: Sequence[float], limit: int) -> pd.DataFrame:
    """Weighted box fusion (Solovyev et al., 2021), to at most `limit` detections an image.

    A source that misses an object gives it a score of 0. Masks and attributes are the leader's.
    """
    leader, count = clustered.leader.to_numpy(), len(clustered)
    shares = clustered.score.to_numpy() * (np.array(weights) / sum(weights))[clustered.source.to_numpy()]
    leads = leader == np.arange(count)
    scores = np.bincount(leader, shares, count)[leads]
    sides = {side: np.bincount(leader, shares * clustered[side], count)[leads] / scores for side in XYXY}
    return _best(clustered[leads].assign(score=scores, **sides).drop(columns=["source", "leader"]), limit)


def stitch(rows: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Each object once, from rows that have their tile as `source`, and are `cut` where they reach its edge."""
    rows = _best(rows, 5 * limit)
    leads = _leaders(rows, rows.cut.to_numpy(bool)) == np.arange(len(rows))
    return _best(rows[leads].drop(columns=["source", "cut"]), limit)


def choose_weights(
    clustered: pd.DataFrame, sources: int, limit: int, ap: Callable[[pd.DataFrame], float]
) -> list[float]:
    """Start from equal weights, and try each source in turn at others. Few are tried, so that val is not overfitted."""
    best = [1.0] * sources
    best_ap = ap(fuse(clustered, best, limit))
    for source in range(sources):
        for weight in (0.5, 0.25, 0.1):
            weights = [*best[:source], weight, *best[source + 1 :]]
            if (found := ap(fuse(clustered, weights, limit))) > best_ap:
                best, best_ap = weights, found
    return [weight / sum(best) for weight in best]


def _leaders(rows: pd.DataFrame, cut: np.ndarray) -> np.ndarray:
    """From the best down, a detection takes the best match from each other source. A cut box matches what holds it."""
    boxes, scores, sources = rows[XYXY].to_numpy(float), rows.score.to_numpy(), rows.source.to_numpy()
    leaders = np.arange(len(rows))
    for group in rows.groupby(["image_id", "class_name"]).indices.values():
        free = group[np.argsort(-scores[group], kind="stable")]
        while len(free) > 1:
            leader, free = free[0], free[1:]
            same = box_iou(boxes[free], boxes[leader], of_first=cut[free]) > SAME_OBJECT_IOU
            if len(matches := np.flatnonzero(same & (sources[free] != sources[leader]))):
                taken = matches[np.unique(sources[free[matches]], return_index=True)[1]]
                leaders[free[taken]], free = leader, np.delete(free, taken)
    return leaders


def _best(rows: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Each image's best rows, best first."""
    ordered = rows.iloc[np.lexsort((-rows.score.to_numpy(), pd.factorize(rows.image_id)[0]))]
    return ordered.groupby("image_id").head(limit).reset_index(drop=True)
