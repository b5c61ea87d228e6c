"""The charts of a detector's report."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from detection_assets.evaluation import analysis, coco
from detection_assets.evaluation.scoring import Scoring, look_up
from detection_assets.evaluation.thresholds import ThresholdCurve
from detection_assets.geometry.boxes import COCO_IOUS
from detection_assets.reports.charts import INK, SOFT, Axis, Chart, Matrix, Series, plain_bars, plot

_SIZES = {"small": "small (under 32²)", "medium": "medium", "large": "large (over 96²)"}
_DASHES = ("6 3", "2 3", "10 3 2 3", "1 6", "12 6")
_MOST_EPOCHS = 200


def of_accuracy(
    scoring: Scoring, metrics: pd.DataFrame, classes: Collection[str], colours: Mapping[str, str]
) -> dict[str, Chart]:
    eval_set = scoring.eval_set
    by_iou = [
        Series(
            f"all classes, {shape}",
            COCO_IOUS,
            [look_up(metrics, f"coco_{shape}_ap", iou=iou) for iou in COCO_IOUS],
            INK,
            dashes,
        )
        for shape, dashes in zip(eval_set.shapes, ("", _DASHES[0]), strict=False)
    ]
    if len(classes) > 1:  # a sole class's line would repeat the mean's
        aps = coco.precisions(scoring.evaluation("box"))[..., 0].mean(axis=1)  # (IoU, class)
        by_iou += [Series(name, COCO_IOUS, aps[:, eval_set.classes.index(name)], colours[name]) for name in classes]
    by_size = {
        f"{label}, {shape}" if len(eval_set.shapes) > 1 else label: value
        for size, label in _SIZES.items()
        for shape in eval_set.shapes
        if (value := look_up(metrics, f"coco_{shape}_ap_{size}")) is not None
    }
    return {
        "thresholds": plot(by_iou, "IoU threshold", Axis.of_shares("AP"), dots=True),
        "sizes": plain_bars(by_size, digits=3),
    }


def precision_and_recall(curves: Sequence[ThresholdCurve], colours: Mapping[str, str]) -> Chart:
    def series(curve: ThresholdCurve) -> Series:
        points = [point for point in curve.points if point.hits or point.false_alarms]
        recalls = [point.hits / curve.objects for point in points]
        precisions = [point.hits / (point.hits + point.false_alarms) for point in points]
        tips = [f"{curve.class_name} from a score of {point.threshold:.2f}" for point in points]
        return Series(curve.class_name, recalls, precisions, colours[curve.class_name], tips=tips)

    lines = [series(curve) for curve in curves if curve.objects]
    return plot(lines, Axis.of_shares("Recall"), Axis.of_shares("Precision"))


def of_errors(scoring: Scoring, classes: Sequence[str]) -> dict[str, Chart]:
    rows = [*map(scoring.eval_set.classes.index, classes), -1]
    counts = analysis.confusion(scoring)[np.ix_(rows, rows)]
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    bins = analysis.calibration(scoring)
    calibration = [
        Series("observed", [row.mean_score for row in bins], [row.precision for row in bins]),
        Series("ideal", [0, 1], [0, 1], SOFT, _DASHES[0]),
    ]
    return {
        "confusion": Matrix(shares, counts, [*classes, "(nothing)"], corner="labelled ↓ detected →"),
        "errors": plain_bars({name: 100 * gain for name, gain in analysis.error_costs(scoring).items()}, digits=1),
        "calibration": plot(calibration, Axis.of_shares("Score"), Axis.of_shares("Share that is correct"), dots=True),
    }


def of_training(epochs: pd.DataFrame | None) -> dict[str, Chart]:
    if epochs is None:
        return {}
    validated = epochs.dropna(subset="val_ap")
    validated, epochs = (rows[::-1][:: 1 + len(rows) // _MOST_EPOCHS][::-1] for rows in (validated, epochs))
    losses = [Series("total", epochs.epoch, epochs.loss)]
    if "loss_terms" in epochs:
        terms = pd.DataFrame(map(dict, epochs.loss_terms))
        losses += [
            Series(name, epochs.epoch, terms[name], SOFT, _DASHES[number % len(_DASHES)])
            for number, name in enumerate(terms)
        ]
    return {
        "loss": plot(losses, "Epoch", "Loss", dots=len(epochs) < 4),
        "val_ap": plot([Series("val", validated.epoch, validated.val_ap)], "Epoch", "Box AP", dots=len(validated) < 60),
    }
