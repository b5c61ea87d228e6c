"""The score of Kaggle's 2018 Data Science Bowl, and Airbus's F2 form of it."""

from collections.abc import Iterator

import numpy as np

from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.metric_rows import MetricRow
from detection_assets.geometry.boxes import COCO_IOUS


def figures(eval_set: EvalSet, submitted: np.ndarray) -> Iterator[MetricRow]:
    """`submitted` says which detections count. An image with nothing on either side scores 1."""
    pairs = eval_set.pairs("mask")
    strictly_above = [iou + 1e-12 for iou in COCO_IOUS]
    matches = match(eval_set, "mask", strictly_above, pairs.where(submitted[pairs.detection]), capped=False)
    images = eval_set.detections.image.to_numpy()
    num_images = len(eval_set.images)
    # Counts by (IoU threshold, image).
    tp = np.stack([np.bincount(images[hit], minlength=num_images) for hit in matches.hit])
    fp = np.stack([np.bincount(images[counted & submitted], minlength=num_images) for counted in matches.counted]) - tp
    fn = np.bincount(eval_set.labels.image[~eval_set.ignored], minlength=num_images) - tp
    yield from _image_means("kaggle_score", tp, tp + fp + fn)
    yield from _image_means("kaggle_f2", 5 * tp, 5 * tp + fp + 4 * fn)


def _image_means(metric: str, numerator: np.ndarray, denominator: np.ndarray) -> Iterator[MetricRow]:
    """The mean of (IoU threshold, image) ratios, then the mean at each threshold. 0 / 0 is 1."""
    by_iou = np.divide(numerator, denominator, out=np.ones(numerator.shape), where=denominator > 0).mean(axis=1)
    yield MetricRow(metric, None, None, by_iou.mean())
    for iou, value in zip(COCO_IOUS, by_iou, strict=True):
        yield MetricRow(metric, None, iou, value)
