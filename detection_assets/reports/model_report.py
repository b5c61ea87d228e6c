"""A detector's report: the verdict first, then where its accuracy goes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from detection_assets.evaluation import analysis, suspects
from detection_assets.evaluation.advice import TrainingFacts, advise
from detection_assets.evaluation.diff import Diff
from detection_assets.evaluation.scoring import Scoring, look_up
from detection_assets.evaluation.thresholds import operating_points, switched_off, threshold_curves
from detection_assets.reports import model_charts
from detection_assets.reports.colours import css_by_class
from detection_assets.reports.gallery import Card, Gallery, card, in_turn
from detection_assets.reports.pages import render
from detection_assets.reports.verdict import Statement
from detection_assets.settings.choice import Choice
from detection_assets.settings.search import SearchResult
from detection_assets.wording import counted, listed

# These keep the file small at any dataset size.
_CHARTED_CLASSES = 20
_LISTED_CLASSES = 400
_TUNED_CLASSES = 100
_MISTAKEN_IMAGES = 30
_FEW_IMAGES = 6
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
    scorings: Mapping[str, Scoring]  # by split. The first is looked into, and the last gives the headline.
    metrics: pd.DataFrame  # with a `split` column
    verdict: Sequence[Statement] = ()
    provenance: Mapping[str, Any] = field(default_factory=dict)

    # Of a dataset's model
    version: str = ""
    training: TrainingFacts | None = None
    rival: str = ""
    diff: Diff | None = None  # from the rival
    source_metrics: pd.DataFrame | None = None
    search: SearchResult | None = None
    choice: Choice | None = None


class _Tile(NamedTuple):
    name: str
    value: float | None
    note: str


class _Row(NamedTuple):
    name: str
    values: list[float | None]  # by split


class _ClassRow(NamedTuple):
    """A class's operating point and APs. An AP that was not measured is None."""

    name: str
    objects: int
    false_alarms: int
    precision: float
    recall: float
    ap: float | None
    ap50: float | None
    ap_low: float | None
    ap_high: float | None
    mask_ap: float | None


def model_report(inputs: ReportInputs) -> str:
    """The report as one HTML page."""
    splits = list(inputs.scorings)
    studied = inputs.scorings[splits[0]]
    measured = inputs.scorings[splits[-1]]
    by_split = {name: inputs.metrics[inputs.metrics.split == name] for name in splits}
    metrics = by_split[splits[-1]]
    attribute_f1s = metrics[metrics.metric == "attribute_f1"].dropna(subset="class_name").sort_values("value")
    points = _operating_points(measured)
    studied_classes = _operating_points(studied).index.tolist()
    curves = threshold_curves(studied.matches("box"), studied_classes[:_TUNED_CLASSES], studied.score_thresholds or {})
    colours = css_by_class(list(dict.fromkeys([*studied.eval_set.classes, *measured.eval_set.classes])))
    doubted = None if inputs.version else _suspects(studied)  # a dataset has a page of its own for them
    return render(
        "model.html",
        inputs=inputs,
        measured=splits[-1],
        studied=splits[0],
        images=len(measured.eval_set.images),
        objects=int((~measured.eval_set.ignored).sum()),
        cap=measured.eval_set.cap,
        headline=_headline(metrics, switched_off(measured.score_thresholds or {})),
        advice=advise(studied, inputs.training),
        colours=colours,
        classes=_class_rows(metrics, points[:_LISTED_CLASSES]),
        protocols=_protocol_rows(by_split),
        sources=_source_rows(inputs.source_metrics, splits),
        attributes=attribute_f1s[:_LISTED_CLASSES],
        curves=curves,
        charts={
            **model_charts.of_accuracy(measured, metrics, points.index[points.objects > 0][:_CHARTED_CLASSES], colours),
            **model_charts.of_errors(studied, studied_classes[:_CHARTED_CLASSES]),
            **model_charts.of_training(inputs.training.epochs if inputs.training else None),
            "curves": model_charts.precision_and_recall(curves[:_CHARTED_CLASSES], colours),
        },
        gallery=_mistakes_gallery(studied),
        worse=_worse_gallery(inputs.diff, studied),
        suspects=None if doubted is None else doubted.to_dict("records"),
        suspects_gallery=None if doubted is None else _suspects_gallery(studied, doubted),
    )


def _operating_points(scoring: Scoring) -> pd.DataFrame:
    """Of the classes with an object or a detection, the commonest first."""
    thresholds = scoring.score_thresholds or dict.fromkeys(scoring.eval_set.classes, 0.0)
    points = operating_points(scoring.matches("box"), thresholds)
    points = points[(points.objects > 0) | (points.false_alarms > 0)]
    return points.sort_values("objects", ascending=False, kind="stable")


def _headline(metrics: pd.DataFrame, off: list[str]) -> list[_Tile]:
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
    if (recall := look_up(metrics, "recall", iou=0.5)) is not None:
        note = f"at recall {recall:.3f}, as means over the classes"
        note += f", with {listed(off, 3)} switched off" if off else ""
        tiles.append(_Tile("Precision", look_up(metrics, "precision", iou=0.5), note))
    if (f1 := look_up(metrics, "attribute_f1")) is not None:
        tiles.append(_Tile("Attribute F1", f1, "on the objects found"))
    return tiles


def _protocol_rows(by_split: Mapping[str, pd.DataFrame]) -> list[_Row]:
    """The protocols that were measured on any split."""
    rows = []
    for metric, name in _PROTOCOLS.items():
        iou = 0.5 if name.endswith("50") else None
        values = [look_up(metrics, metric, iou=iou) for metrics in by_split.values()]
        if any(value is not None for value in values):
            rows.append(_Row(name, values))
    return rows


def _source_rows(metrics: pd.DataFrame | None, splits: list[str]) -> list[_Row]:
    return [
        _Row(source, [look_up(own[own.split == split], "coco_box_ap") for split in splits])
        for source, own in (() if metrics is None else metrics.groupby("source", sort=False))
    ]


def _class_rows(metrics: pd.DataFrame, points: pd.DataFrame) -> list[_ClassRow]:
    all_ious = 0  # stands for NaN, which cannot be looked up as a key
    values = metrics.fillna({"iou": all_ious}).set_index(["metric", "class_name", "iou"]).value.to_dict()
    return [
        _ClassRow(
            name=name,
            objects=point.objects,
            false_alarms=point.false_alarms,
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


def _has_photos(scoring: Scoring) -> bool:
    paths = scoring.eval_set.images.path.dropna()
    return len(paths) == len(scoring.eval_set.images) and os.path.isabs(paths.iloc[0])


def _card(scoring: Scoring, image_id: str, marks: pd.DataFrame, caption: str = "") -> Card:
    """With those of the `marks` that are in this image. By default, the caption counts them."""
    eval_set = scoring.eval_set
    image = next(eval_set.images[eval_set.images.image_id == image_id].itertuples())
    marks = marks[marks.image_id == image_id]
    counts = ", ".join(f"{kind}: {count:,}" for kind, count in marks.kind.value_counts().items())
    return card(
        image,
        eval_set.classes,
        caption or counts or "no mistake",
        labels=eval_set.labels[eval_set.labels.image_id == image_id],
        detections=eval_set.detections[scoring.reported() & (eval_set.detections.image_id == image_id)],
        marks=marks,
        kind="no mistake",
    )


def _mistakes_gallery(scoring: Scoring) -> Gallery | None:
    """A few images at random, and then the worst for each class and kind of mistake."""
    if not _has_photos(scoring):
        return None
    marks = analysis.mistake_kinds(scoring)
    counts = marks.groupby(["image_id", "class_name", "kind"], as_index=False).size()
    worst = in_turn(
        counts.sort_values("size", ascending=False, kind="stable"), ["class_name", "kind"], _MISTAKEN_IMAGES
    )
    sample = scoring.eval_set.labels.image_id.drop_duplicates().sample(frac=1, random_state=0)[:_FEW_IMAGES]
    cards = [_card(scoring, image_id, marks) for image_id in dict.fromkeys([*sample, *worst])]
    return Gallery(cards, scoring.eval_set.classes, kind_title="Mistake", marks_title="Mistakes")


def _worse_gallery(diff: Diff | None, scoring: Scoring) -> Gallery | None:
    if not (diff and diff.accuracy and diff.accuracy.worst):
        return None
    marks = analysis.mistake_kinds(scoring)
    cards = []
    for image in diff.accuracy.worst[:_FEW_IMAGES]:
        before, now = map(sum, zip(image.missed, image.false_alarms, strict=True))
        cards.append(_card(scoring, image.image_id, marks, f"{counted(now, 'mistake')}, where there were {before:,}"))
    return Gallery(cards, scoring.eval_set.classes, marks_title="Mistakes")


def _suspects(scoring: Scoring) -> pd.DataFrame:
    found = pd.concat([suspects.contradicted_labels(scoring), suspects.unlabelled_detections(scoring)])
    found = found.nlargest(_SUSPECTS, "suspicion")
    return found.assign(finding=[suspects.described(row) for _, row in found.iterrows()])


def _suspects_gallery(scoring: Scoring, doubted: pd.DataFrame) -> Gallery | None:
    if doubted.empty or not _has_photos(scoring):
        return None
    shown = doubted[:_FEW_IMAGES].reset_index(drop=True)
    cards = [_card(scoring, row.image_id, shown.iloc[[row.Index]], row.finding) for row in shown.itertuples()]
    return Gallery(cards, scoring.eval_set.classes, marks_title="The suspect")
