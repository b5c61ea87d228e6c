"""The score of Kaggle's 2018 Data Science Bowl, and Airbus's F2 form of it."""

from collections.abc import Iterator

import numpy as np

from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.metric_rows import MetricRow
from detection_assets.geometry.boxes import COCO_IOUS


def figures(eval_set: EvalSet, submitted: np.ndarray) -> Iterator[MetricRow]:
    """Only the `submitted` detections count. An image with nothing on either side scores 1."""
    pairs = eval_set.pairs("mask")
    strictly_above = [iou + 1e-12 for iou in COCO_IOUS]
    matches = match(eval_set, "mask", strictly_above, pairs.where(submitted[pairs.detection]), capped=False)
    image, count = eval_set.detections.image.to_numpy(), len(eval_set.images)
    true = np.stack([np.bincount(image[hit], minlength=count) for hit in matches.hit])
    false = np.stack([np.bincount(image[counted & submitted], minlength=count) for counted in matches.counted]) - true
    missed = np.bincount(eval_set.labels.image[~eval_set.ignored], minlength=count) - true
    for metric, (gain, loss) in {
        "kaggle_score": (true, false + missed),
        "kaggle_f2": (5 * true, false + 4 * missed),
    }.items():
        by_iou = np.divide(gain, gain + loss, out=np.ones(true.shape), where=gain + loss > 0).mean(axis=1)
        yield MetricRow(metric, None, None, by_iou.mean())
        yield from (MetricRow(metric, None, iou, value) for iou, value in zip(COCO_IOUS, by_iou, strict=True))
