"""A detector's report: the verdict first, then where its accuracy goes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from detection_assets.evaluation import analysis, coco
from detection_assets.evaluation.bootstrap import Comparison
from detection_assets.evaluation.gate import Verdict
from detection_assets.evaluation.scoring import Scoring, look_up
from detection_assets.evaluation.thresholds import operating_points
from detection_assets.geometry.boxes import COCO_IOUS, XYXY
from detection_assets.reports import charts
from detection_assets.reports.pages import card, legend, render

# These keep the file small at any dataset size.
_CHARTED_CLASSES, _LISTED_CLASSES, _GALLERY, _SUSPECTS = 20, 400, 6, 50

_OTHER_FIGURES = {
    "coco_box_ar": "Box AR",
    "voc07_ap": "VOC07 AP50",
    "voc12_ap": "VOC12 AP50",
    "trapezoid_ap": "Trapezoid AP50",
    "kaggle_score": "Kaggle score",
    "attribute_ap": "Attribute AP",
    "attribute_f1": "Attribute F1",
}


@dataclass(frozen=True)
class ReportInputs:
    title: str
    scorings: Mapping[str, Scoring]  # by split; the last is the one that is analysed
    metrics: pd.DataFrame  # with a `split` column
    epochs: pd.DataFrame | None = None
    provenance: Mapping[str, Any] = field(default_factory=dict)
    verdicts: Sequence[Verdict] = ()
    rival: str = ""  # what it is compared with
    comparison: Comparison | None = None
    notes: Sequence[str] = ()
    search: Mapping[str, Any] | None = None  # its `trials`, `winner` and `folds`


def model_report(inputs: ReportInputs) -> str:
    split, scoring = list(inputs.scorings.items())[-1]
    by_split = {name: inputs.metrics[inputs.metrics.split == name] for name in inputs.scorings}
    metrics, eval_set = by_split[split], scoring.eval_set
    errors = analysis.error_costs(scoring)
    costs = sorted([*errors, analysis.looseness(scoring)], key=lambda cost: -cost.ap)[:3]
    points = operating_points(scoring.matches("box"), scoring.score_thresholds or dict.fromkeys(eval_set.classes, 0.0))
    points = points[(points.objects > 0) | (points.false_alarms > 0)].sort_values(
        "objects", ascending=False, kind="stable"
    )
    suspects = _suspects(inputs.scorings)
    return render(
        "model.html",
        inputs=inputs,
        split=split,
        images=len(eval_set.images),
        objects=int((~eval_set.ignored).sum()),
        cap=eval_set.cap,
        headline=_headline(metrics),
        costs=costs,
        others=_other_figures(by_split),
        classes=_class_rows(metrics, points[:_LISTED_CLASSES]),
        attributes=metrics[metrics.metric == "attribute_f1"]
        .dropna(subset="class_name")
        .sort_values("value")[:_LISTED_CLASSES],
        charts=_accuracy_charts(scoring, metrics, points.index[points.objects > 0][:_CHARTED_CLASSES].tolist())
        | _error_charts(scoring, errors, points.index[:_CHARTED_CLASSES].tolist())
        | _training_charts(inputs.epochs),
        legend=legend(eval_set.classes, points.index),
        galleries=_galleries(scoring),
        suspects=suspects.to_dict("records"),
        suspect_cards=[
            _card(inputs.scorings[row.split], row.image, row.finding, suspects.iloc[[position]])
            for position, row in enumerate(suspects[:_GALLERY].itertuples())
            if _has_photos(inputs.scorings[row.split])
        ],
    )


def _headline(metrics: pd.DataFrame) -> list[dict[str, Any]]:
    tiles = []
    for shape in ("box", "mask"):
        name = f"coco_{shape}_ap"
        if (value := look_up(metrics, name)) is not None:
            low, high = look_up(metrics, f"{name}_low"), look_up(metrics, f"{name}_high")
            note = "IoU 0.50 to 0.95" if low is None else f"95% interval {low:.3f} to {high:.3f}"
            tiles.append({"name": f"{shape.title()} AP", "value": value, "note": note})
            tiles.append(
                {
                    "name": f"{shape.title()} AP50",
                    "value": look_up(metrics, name, iou=0.5),
                    "note": f"AP75 {look_up(metrics, name, iou=0.75):.3f}",
                }
            )
    if (precision := look_up(metrics, "precision", iou=0.5)) is not None:
        tiles.append(
            {"name": "Precision", "value": precision, "note": f"at recall {look_up(metrics, 'recall', iou=0.5):.3f}"}
        )
    if (f1 := look_up(metrics, "attribute_f1")) is not None:
        tiles.append({"name": "Attribute F1", "value": f1, "note": "on the objects found"})
    return tiles


def _other_figures(by_split: Mapping[str, pd.DataFrame]) -> list[tuple[str, list[float | None]]]:
    names = {"coco_box_ap": "Box AP", "coco_mask_ap": "Mask AP"} | _OTHER_FIGURES
    rows = [
        (name, [look_up(own, metric, iou=0.5 if name.endswith("50") else None) for own in by_split.values()])
        for metric, name in names.items()
    ]
    return [(name, values) for name, values in rows if any(value is not None for value in values)]


def _class_rows(metrics: pd.DataFrame, points: pd.DataFrame) -> list[dict[str, Any]]:
    values = metrics.fillna({"iou": 0}).set_index(["metric", "class_name", "iou"]).value.to_dict()
    columns = {
        "ap": ("coco_box_ap", 0),
        "ap50": ("coco_box_ap", 0.5),
        "low": ("coco_box_ap_low", 0),
        "high": ("coco_box_ap_high", 0),
        "mask_ap": ("coco_mask_ap", 0),
    }
    return [
        {"name": name, **row, **{column: values.get((metric, name, iou)) for column, (metric, iou) in columns.items()}}
        for name, row in points.to_dict("index").items()
    ]


def _accuracy_charts(scoring: Scoring, metrics: pd.DataFrame, classes: list[str]) -> dict[str, charts.Chart]:
    eval_set, precision = scoring.eval_set, coco.precisions(scoring.evaluation("box"))[..., 0]
    own = {name: precision[..., eval_set.classes.index(name)] for name in classes}
    means = {
        f"all classes, {shape}": (COCO_IOUS, [look_up(metrics, f"coco_{shape}_ap", iou=iou) for iou in COCO_IOUS])
        for shape in eval_set.shapes
    }
    by_class = {name: (COCO_IOUS, values.mean(axis=1)) for name, values in own.items()} if len(own) > 1 else {}
    sizes = {"small": "small (under 32²)", "medium": "medium", "large": "large (over 96²)"}
    by_size: dict[str, dict[str, float]] = {
        shape: {
            label: value
            for size, label in sizes.items()
            if (value := look_up(metrics, f"coco_{shape}_ap_{size}")) is not None
        }
        for shape in eval_set.shapes
    }
    return {
        "thresholds": charts.lines(means | by_class, "IoU threshold", "AP", shares=True, markers=True),
        "curves": charts.lines(
            {name: (np.linspace(0, 1, 101), values[0]) for name, values in own.items()},
            "Recall",
            "Precision",
            shares=True,
        ),
        "sizes": charts.bars(by_size, "AP"),
    }


def _error_charts(scoring: Scoring, errors: list[analysis.Cost], classes: list[str]) -> dict[str, charts.Chart]:
    rows = [*map(scoring.eval_set.classes.index, classes), -1]
    counts, names = analysis.confusion(scoring)[np.ix_(rows, rows)], [*classes, "(background)"]
    bins = analysis.calibration(scoring)
    observed = [row["avg_confidence"] for row in bins], [row["avg_accuracy"] for row in bins]
    return {
        "confusion": charts.heatmap(
            counts / counts.sum(axis=1, keepdims=True).clip(min=1),
            names,
            names,
            "Detected as",
            "Labelled as",
            counts=counts,
        ),
        "errors": charts.bars({"": {cost.name: 100 * cost.ap for cost in errors}}, "AP50 points gained by mending it"),
        "calibration": charts.lines(
            {"observed": observed, "ideal": ([0, 1], [0, 1])},
            "Score",
            "Share that is correct",
            shares=True,
            markers=True,
        ),
    }


def _training_charts(epochs: pd.DataFrame | None) -> dict[str, charts.Chart]:
    if epochs is None:
        return {}
    epochs = epochs[:: 1 + len(epochs) // 2000]
    return {
        "loss": charts.lines({"train": (epochs.epoch, epochs.loss)}, "Epoch", "Loss", markers=len(epochs) < 60),
        "val_ap": charts.lines({"val": (epochs.epoch, epochs.val_ap)}, "Epoch", "Box AP", markers=True),
    }


def _has_photos(scoring: Scoring) -> bool:
    paths = scoring.eval_set.images.path.dropna()
    return len(paths) == len(scoring.eval_set.images) and os.path.isabs(paths.iloc[0])


def _card(scoring: Scoring, image: int, caption: str, marked: pd.DataFrame | None = None) -> dict[str, Any]:
    eval_set = scoring.eval_set
    layers = {
        "labels": eval_set.labels[eval_set.labels.image == image],
        "detections": eval_set.detections[scoring.reported() & (eval_set.detections.image == image)][:500],
    }
    if marked is not None:
        layers["marked"] = marked[XYXY].assign(class_name="")
    return card(eval_set.images.iloc[image], caption, eval_set.classes, layers)


def _galleries(scoring: Scoring) -> dict[str, list[dict[str, Any]]]:
    if not _has_photos(scoring):
        return {}
    missed, alarms = analysis.mistakes(scoring)
    with_objects = scoring.eval_set.labels.image.unique()
    sample = np.random.default_rng(0).permutation(with_objects)[:_GALLERY]
    return {
        "A random sample": [_card(scoring, image, "") for image in sample],
        "The worst misses": [
            _card(scoring, image, f"{count} missed", missed[missed.image == image])
            for image, count in missed.image.value_counts()[:_GALLERY].items()
        ],
        "The surest false alarms": [
            _card(scoring, image, f"score {score:.2f}", alarms[alarms.image == image])
            for image, score in alarms.groupby("image").score.max().nlargest(_GALLERY).items()
        ],
    }


def _suspects(scorings: Mapping[str, Scoring]) -> pd.DataFrame:
    tables = []
    for split, scoring in scorings.items():
        found, images = analysis.suspects(scoring)[:_SUSPECTS], scoring.eval_set.images
        findings = [
            f"labelled {row.labelled_as}, but looks like {row.class_name}"
            if row.kind == "wrong class"
            else f"an unlabelled {row.class_name}?"
            for row in found.itertuples()
        ]
        files = [os.path.basename(name) for name in images.path.fillna(images.image_id).iloc[found.image]]
        tables.append(found.assign(split=split, finding=findings, file=files))
    return pd.concat(tables).sort_values(["suspicion", "score"], ascending=False)[:_SUSPECTS]
