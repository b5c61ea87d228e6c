"""A detector's report: the verdict first, then where its accuracy goes."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from detection_assets.evaluation import analysis, coco, suspects
from detection_assets.evaluation.bootstrap import Difference
from detection_assets.evaluation.diff import Diff
from detection_assets.evaluation.gate import Verdict
from detection_assets.evaluation.scoring import Scoring, look_up
from detection_assets.evaluation.thresholds import operating_points
from detection_assets.geometry.boxes import COCO_IOUS, XYXY
from detection_assets.reports import charts
from detection_assets.reports.pages import card, legend, render
from detection_assets.settings.choice import Choice
from detection_assets.settings.search import SearchResult

# These keep the file small at any dataset size.
_CHARTED_CLASSES = 20
_LISTED_CLASSES = 400
_GALLERY = 6
_SUSPECTS = 50

_PROTOCOLS = {
    "coco_box_ap": "Box AP",
    "coco_mask_ap": "Mask AP",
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
    comparison: Difference | None = None
    notes: Sequence[str] = ()
    search: SearchResult | None = None
    choice: Choice | None = None
    diff: Diff | None = None  # from the rival
    source_metrics: pd.DataFrame | None = None
    lists_suspects: bool = False  # a dataset has a page of its own for them


class _Tile(NamedTuple):
    name: str
    value: float | None
    note: str


class _ProtocolRow(NamedTuple):
    name: str
    values: list[float | None]  # by split


class _ClassRow(NamedTuple):
    """A class's operating point and APs. An AP that was not measured is None."""

    name: str
    objects: int
    false_alarms: int
    score_threshold: float
    precision: float
    recall: float
    ap: float | None
    ap50: float | None
    ap_low: float | None
    ap_high: float | None
    mask_ap: float | None


def model_report(inputs: ReportInputs) -> str:
    """The report as one HTML page."""
    split, scoring = list(inputs.scorings.items())[-1]
    eval_set = scoring.eval_set
    by_split = {name: inputs.metrics[inputs.metrics.split == name] for name in inputs.scorings}
    metrics = by_split[split]
    errors = analysis.error_costs(scoring)
    costs = sorted([*errors, analysis.looseness(scoring)], key=lambda cost: -cost.ap)[:3]
    attribute_f1s = metrics[metrics.metric == "attribute_f1"].dropna(subset="class_name").sort_values("value")
    doubted = _suspects(scoring) if inputs.lists_suspects else pd.DataFrame()

    points = operating_points(scoring.matches("box"), scoring.score_thresholds or dict.fromkeys(eval_set.classes, 0.0))
    points = points[(points.objects > 0) | (points.false_alarms > 0)]
    points = points.sort_values("objects", ascending=False, kind="stable")
    labelled_classes = points.index[points.objects > 0]
    all_charts = {
        **_accuracy_charts(scoring, metrics, labelled_classes[:_CHARTED_CLASSES].tolist()),
        **_error_charts(scoring, errors, points.index[:_CHARTED_CLASSES].tolist()),
        **_training_charts(inputs.epochs),
    }
    return render(
        "model.html",
        inputs=inputs,
        split=split,
        images=len(eval_set.images),
        objects=int((~eval_set.ignored).sum()),
        cap=eval_set.cap,
        headline=_headline(metrics),
        costs=costs,
        protocols=_protocol_rows(by_split),
        classes=_class_rows(metrics, points[:_LISTED_CLASSES]),
        attributes=attribute_f1s[:_LISTED_CLASSES],
        charts=all_charts,
        legend=legend(eval_set.classes, points.index),
        galleries=_galleries(scoring),
        sources=_source_rows(inputs.source_metrics, inputs.scorings),
        worse_cards=_worse_cards(inputs.diff, inputs.scorings),
        suspects=doubted.to_dict("records"),
        suspect_cards=[
            _card(scoring, row.image, row.finding, doubted.iloc[[position]])
            for position, row in enumerate(doubted[:_GALLERY].itertuples())
            if _has_photos(scoring)
        ],
    )


def _headline(metrics: pd.DataFrame) -> list[_Tile]:
    tiles = []
    for shape in ("box", "mask"):
        metric = f"coco_{shape}_ap"
        if (ap := look_up(metrics, metric)) is None:
            continue
        low = look_up(metrics, f"{metric}_low")
        high = look_up(metrics, f"{metric}_high")
        ap50 = look_up(metrics, metric, iou=0.5)
        ap75 = look_up(metrics, metric, iou=0.75)
        note = "IoU 0.50 to 0.95" if low is None else f"95% interval {low:.3f} to {high:.3f}"
        tiles.append(_Tile(f"{shape.title()} AP", ap, note))
        tiles.append(_Tile(f"{shape.title()} AP50", ap50, f"AP75 {ap75:.3f}"))
    if (precision := look_up(metrics, "precision", iou=0.5)) is not None:
        recall = look_up(metrics, "recall", iou=0.5)
        tiles.append(_Tile("Precision", precision, f"at recall {recall:.3f}"))
    if (f1 := look_up(metrics, "attribute_f1")) is not None:
        tiles.append(_Tile("Attribute F1", f1, "on the objects found"))
    return tiles


def _protocol_rows(by_split: Mapping[str, pd.DataFrame]) -> list[_ProtocolRow]:
    """The protocols that were measured on any split."""
    rows = []
    for metric, name in _PROTOCOLS.items():
        iou = 0.5 if name.endswith("50") else None
        values = [look_up(metrics, metric, iou=iou) for metrics in by_split.values()]
        if any(value is not None for value in values):
            rows.append(_ProtocolRow(name, values))
    return rows


def _class_rows(metrics: pd.DataFrame, points: pd.DataFrame) -> list[_ClassRow]:
    all_ious = 0  # stands for NaN, which cannot be looked up as a key
    values = metrics.fillna({"iou": all_ious}).set_index(["metric", "class_name", "iou"]).value.to_dict()
    return [
        _ClassRow(
            name=name,
            objects=point.objects,
            false_alarms=point.false_alarms,
            score_threshold=point.score_threshold,
            precision=point.precision,
            recall=point.recall,
            ap=values.get(("coco_box_ap", name, all_ious)),
            ap50=values.get(("coco_box_ap", name, 0.5)),
            ap_low=values.get(("coco_box_ap_low", name, all_ious)),
            ap_high=values.get(("coco_box_ap_high", name, all_ious)),
            mask_ap=values.get(("coco_mask_ap", name, all_ious)),
        )
        for name, point in zip(points.index, points.itertuples(), strict=True)
    ]


def _accuracy_charts(scoring: Scoring, metrics: pd.DataFrame, classes: list[str]) -> dict[str, charts.Chart]:
    eval_set = scoring.eval_set
    precision = coco.precisions(scoring.evaluation("box"))[..., 0]  # (IoU, recall, class)
    by_class = {name: precision[..., eval_set.classes.index(name)] for name in classes}
    pr_curves = {name: (np.linspace(0, 1, 101), values[0]) for name, values in by_class.items()}
    ap_by_iou = {
        f"all classes, {shape}": (COCO_IOUS, [look_up(metrics, f"coco_{shape}_ap", iou=iou) for iou in COCO_IOUS])
        for shape in eval_set.shapes
    }
    if len(by_class) > 1:  # a sole class's line would repeat the mean's
        ap_by_iou |= {name: (COCO_IOUS, values.mean(axis=1)) for name, values in by_class.items()}
    sizes = {"small": "small (under 32²)", "medium": "medium", "large": "large (over 96²)"}
    ap_by_size: dict[str, dict[str, float]] = {
        shape: {
            label: value
            for size, label in sizes.items()
            if (value := look_up(metrics, f"coco_{shape}_ap_{size}")) is not None
        }
        for shape in eval_set.shapes
    }
    return {
        "thresholds": charts.lines(ap_by_iou, "IoU threshold", "AP", shares=True, markers=True),
        "curves": charts.lines(pr_curves, "Recall", "Precision", shares=True),
        "sizes": charts.bars(ap_by_size, "AP"),
    }


def _error_charts(scoring: Scoring, errors: list[analysis.Cost], classes: list[str]) -> dict[str, charts.Chart]:
    names = [*classes, "(background)"]
    rows = [*map(scoring.eval_set.classes.index, classes), -1]
    counts = analysis.confusion(scoring)[np.ix_(rows, rows)]
    row_shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    bins = analysis.calibration(scoring)
    calibration = {
        "observed": ([row.mean_score for row in bins], [row.precision for row in bins]),
        "ideal": ([0.0, 1.0], [0.0, 1.0]),
    }
    return {
        "confusion": charts.heatmap(row_shares, names, names, "Detected as", "Labelled as", counts=counts),
        "errors": charts.bars({"": {cost.name: 100 * cost.ap for cost in errors}}, "AP50 points gained by mending it"),
        "calibration": charts.lines(calibration, "Score", "Share that is correct", shares=True, markers=True),
    }


def _training_charts(epochs: pd.DataFrame | None) -> dict[str, charts.Chart]:
    if epochs is None:
        return {}
    epochs = epochs[:: 1 + len(epochs) // 2000]
    losses = {"total": (epochs.epoch, epochs.loss)}
    if "loss_terms" in epochs:
        terms = pd.DataFrame(map(dict, epochs.loss_terms))
        losses |= {name: (epochs.epoch, terms[name]) for name in terms}
    return {
        "loss": charts.lines(losses, "Epoch", "Loss", markers=len(epochs) < 60),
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


def _suspects(scoring: Scoring) -> pd.DataFrame:
    found = pd.concat([suspects.contradicted_labels(scoring), suspects.unlabelled_detections(scoring)])
    found = found.nlargest(_SUSPECTS, "suspicion")
    return found.assign(
        image=pd.Index(scoring.eval_set.images.image_id).get_indexer(found.image_id),
        finding=[suspects.described(row) for _, row in found.iterrows()],
    )


def _source_rows(metrics: pd.DataFrame | None, splits: Collection[str]) -> list[_ProtocolRow]:
    """Each source's box AP, by split."""
    return [
        _ProtocolRow(source, [look_up(own[own.split == split], "coco_box_ap") for split in splits])
        for source, own in (() if metrics is None else metrics.groupby("source", sort=False))
    ]


def _worse_cards(diff: Diff | None, scorings: Mapping[str, Scoring]) -> list[dict[str, Any]]:
    if not (diff and diff.accuracy):
        return []
    images = pd.Index(scorings["val"].eval_set.images.image_id)
    return [
        _card(
            scorings["val"],
            images.get_loc(image.image_id),
            "missed {} to {}, false alarms {} to {}".format(*image.missed, *image.false_alarms),
        )
        for image in diff.accuracy.worst[:_GALLERY]
    ]
