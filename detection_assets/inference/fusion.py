"""One set of detections from several: of an ensemble's members, of flips and scales, or of an image's tiles."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from detection_assets.geometry.boxes import XYXY, box_iou
from detection_assets.models.detections import Detections
from detection_assets.settings.card import ModelCard

if TYPE_CHECKING:
    from detection_assets.inference.detections import Engine

SAME_OBJECT_IOU = 0.55


def cluster(sources: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """All the rows, each with its `source` and its `leader`: the row of the best detection of the same object."""
    numbered = [detections.assign(source=number) for number, detections in enumerate(sources)]
    rows = pd.concat(numbered, ignore_index=True)
    return rows.assign(leader=_leaders(rows, np.zeros(len(rows), bool)))


def fuse(clustered: pd.DataFrame, weights: Sequence[float], limit: int) -> pd.DataFrame:
    """Weighted box fusion (Solovyev et al., 2021), to at most `limit` detections an image.

    `clustered` comes from `cluster`, and `weights` has one entry a source. A source that misses an object gives it a
    score of 0. Masks and attributes are the leader's.
    """
    count = len(clustered)
    leaders = clustered.leader.to_numpy()
    is_leader = leaders == np.arange(count)
    source_weights = np.array(weights) / sum(weights)
    weighted_scores = clustered.score.to_numpy() * source_weights[clustered.source.to_numpy()]
    scores = np.bincount(leaders, weighted_scores, count)[is_leader]
    sides = {side: np.bincount(leaders, weighted_scores * clustered[side], count)[is_leader] / scores for side in XYXY}
    return _best(clustered[is_leader].assign(score=scores, **sides).drop(columns=["source", "leader"]), limit)


def stitch(rows: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Each object once, from rows that have their tile as `source`, and are `cut` where they reach its edge."""
    rows = _best(rows, 5 * limit)
    is_leader = _leaders(rows, rows.cut.to_numpy(bool)) == np.arange(len(rows))
    return _best(rows[is_leader].drop(columns=["source", "cut"]), limit)


def with_nms(card: ModelCard, engine: "Engine") -> "Engine":
    """The engine, followed by the NMS that its graph may have been exported without."""

    def run(images: np.ndarray, min_scores: np.ndarray | None) -> Detections[np.ndarray]:
        candidates = engine(images, min_scores)
        kept: list[int] = []
        for image in range(len(images)):
            free = np.flatnonzero(candidates.image == image)
            free = free[np.argsort(-candidates.score[free], kind="stable")]
            limit = len(kept) + card.max_detections
            while len(free) and len(kept) < limit:
                best = free[0]
                free = free[1:]
                kept.append(best)
                overlaps = box_iou(candidates.box[free], candidates.box[best]) > card.pending_nms_iou
                free = free[~(overlaps & (candidates.label[free] == candidates.label[best]))]
        return candidates[np.array(kept, int)]

    return run if card.pending_nms_iou else engine


def choose_weights(
    clustered: pd.DataFrame, sources: int, limit: int, ap: Callable[[pd.DataFrame], float]
) -> list[float]:
    """Start from equal weights, and try each source in turn at others. Few are tried, so that val is not overfitted."""
    best_weights = [1.0] * sources
    best_ap = ap(fuse(clustered, best_weights, limit))
    for source in range(sources):
        for weight in (0.5, 0.25, 0.1):
            weights = best_weights.copy()
            weights[source] = weight
            trial_ap = ap(fuse(clustered, weights, limit))
            if trial_ap > best_ap:
                best_weights = weights
                best_ap = trial_ap
    return [weight / sum(best_weights) for weight in best_weights]


def _leaders(rows: pd.DataFrame, cut: np.ndarray) -> np.ndarray:
    """Each row's leader, by position: from the best down, a detection takes the best match from each other source.

    A box that is `cut` matches what holds it.
    """
    boxes = rows[XYXY].to_numpy(float)
    scores = rows.score.to_numpy()
    sources = rows.source.to_numpy()
    leaders = np.arange(len(rows))
    for group in rows.groupby(["image_id", "class_name"]).indices.values():
        free = group[np.argsort(-scores[group], kind="stable")]
        while len(free) > 1:
            leader = free[0]
            free = free[1:]
            same_object = box_iou(boxes[free], boxes[leader], of_first=cut[free]) > SAME_OBJECT_IOU
            matches = np.flatnonzero(same_object & (sources[free] != sources[leader]))
            if len(matches):
                _, first_of_source = np.unique(sources[free[matches]], return_index=True)
                taken = matches[first_of_source]
                leaders[free[taken]] = leader
                free = np.delete(free, taken)
    return leaders


def _best(rows: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Each image's best rows, best first."""
    ordered = rows.iloc[np.lexsort((-rows.score.to_numpy(), pd.factorize(rows.image_id)[0]))]
    return ordered.groupby("image_id").head(limit).reset_index(drop=True)
