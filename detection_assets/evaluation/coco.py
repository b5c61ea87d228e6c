"""COCO's protocol, by hotcoco."""

from collections.abc import Iterator, Sequence

import numpy as np
from hotcoco import COCO, COCOeval

from detection_assets.evaluation.eval_set import EvalSet, Shape
from detection_assets.evaluation.metric_rows import MetricRow, tabulate
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import COCO_IOUS, XYXY, to_xywh

SIZES = ("small", "medium", "large")
_BEYOND_EVERY_RANGE = 1e12  # the one way to make COCO's evaluators ignore a single object


def thresholds(ious: Sequence[float]) -> list[float]:
    """The thresholds as the floats that COCO's evaluator uses, whose 0.9 is 0.8999999999999999."""
    official = dict(zip(COCO_IOUS, np.linspace(0.5, 0.95, 10).tolist(), strict=True))
    return [official.get(iou, min(iou, 1 - 1e-10)) for iou in ious]


def evaluate(eval_set: EvalSet, shape: Shape = "box", ious: Sequence[float] = COCO_IOUS) -> COCOeval:
    """hotcoco's evaluation, accumulated. Its image and category ids are positions in `eval_set`."""
    labels = eval_set.labels
    detections = eval_set.detections
    sizes = eval_set.images[["width", "height"]].to_numpy().tolist()
    coco_gt = COCO.from_arrays(
        [{"id": image, "width": width, "height": height} for image, (width, height) in enumerate(sizes)],
        [{"id": category, "name": name} for category, name in enumerate(eval_set.classes)],
        labels.image.to_numpy(),
        labels.category.to_numpy(),
        to_xywh(labels[XYXY].to_numpy(float)),
        area=np.where(labels.is_difficult, _BEYOND_EVERY_RANGE, labels.stated_area.fillna(labels.area)).astype(float),
        iscrowd=labels.is_crowd.to_numpy(bool),
        segmentation=list(eval_set.masks(labels)) if shape == "mask" else None,
    )
    boxes = to_xywh(detections[XYXY].to_numpy(float))
    rows = np.column_stack([detections.image, boxes, detections.score, detections.category]).astype(float)
    masks = eval_set.masks(detections) if shape == "mask" else None
    coco_dt = coco_gt.load_res(rows, segmentation=list(masks) if masks else None)
    if masks:
        _, areas = rle.measure(masks)
        coco_dt.update_anns(ids=np.arange(1, len(masks) + 1), area=areas)
    evaluation = COCOeval(coco_gt, coco_dt, "segm" if shape == "mask" else "bbox")
    evaluation.params.iou_thrs = thresholds(ious)
    evaluation.params.max_dets = [1, 10, eval_set.cap]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def precisions(evaluation: COCOeval) -> np.ndarray:
    """Precision by (IoU, 101 recalls, class, size), where size 0 is all sizes. NaN where there is no object."""
    precision = (evaluation.eval or {})["precision"][..., -1]
    return np.where(precision < 0, np.nan, precision)


def mean_ap(eval_set: EvalSet, shape: Shape = "box") -> float:
    return float(np.nanmean(precisions(evaluate(eval_set, shape))[..., 0]))


def figures(
    eval_set: EvalSet, evaluation: COCOeval, shape: Shape, ious: Sequence[float] = COCO_IOUS
) -> Iterator[MetricRow]:
    """AP by class and threshold, and the other nine of COCO's twelve metrics."""
    ap = precisions(evaluation).mean(axis=1)  # (IoU, class, size)
    yield from tabulate(f"coco_{shape}_ap", ap[..., 0], ious, eval_set.classes)
    recall = (evaluation.eval or {})["recall"]  # (IoU, class, size, cap)
    recall = np.where(recall < 0, np.nan, recall)
    others = {f"ap_{size}": ap[..., position] for position, size in enumerate(SIZES, 1)}
    others |= {f"ar{cap}": recall[:, :, 0, position] for position, cap in enumerate(("_1", "_10", ""))}
    others |= {f"ar_{size}": recall[:, :, position, -1] for position, size in enumerate(SIZES, 1)}
    for name, values in others.items():
        if not np.isnan(values).all():
            yield MetricRow(f"coco_{shape}_{name}", None, None, float(np.nanmean(values)))
