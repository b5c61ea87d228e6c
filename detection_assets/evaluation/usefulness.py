"""Which photos are most worth labelling."""

import numpy as np
import pandas as pd

_NEAREST = 5
_LEAST_UNCERTAINTY = 0.1  # a new kind of scene is worth a look, even if the model sees nothing in it


def by_uncertainty(images: pd.DataFrame, detections: pd.DataFrame, thresholds: dict[str, float]) -> pd.DataFrame:
    """An image's uncertainty is the mean of its five detections nearest their thresholds: 1 on it, 0 far from it."""
    threshold = detections.class_name.map(thresholds).to_numpy(float).clip(1e-6, 1 - 1e-6)
    nearness = np.minimum(detections.score / threshold, (1 - detections.score) / (1 - threshold))
    nearest = nearness.sort_values(ascending=False).groupby(detections.image_id).head(_NEAREST)
    uncertainty = nearest.groupby(detections.image_id).sum() / _NEAREST
    ranked = images.assign(uncertainty=images.image_id.map(uncertainty).fillna(0.0))
    return ranked.sort_values("uncertainty", ascending=False, kind="stable")


def varied_order(uncertainty: np.ndarray, vectors: np.ndarray, labelled: np.ndarray) -> list[int]:
    """Each next photo has the greatest product of its uncertainty and its distance from those labelled or chosen.

    `vectors` and `labelled` are embeddings of length 1.
    """
    weights = uncertainty + _LEAST_UNCERTAINTY
    distances = 1 - (vectors @ labelled.T).max(axis=1, initial=-1)
    order: list[int] = []
    for _ in vectors:
        chosen = int((weights * distances).argmax())
        order.append(chosen)
        distances = np.minimum(distances, 1 - vectors @ vectors[chosen])
        distances[chosen] = -np.inf
    return order
