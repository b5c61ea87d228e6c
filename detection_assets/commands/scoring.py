"""`detection-assets score`."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from detection_assets.commands.output import print_json, print_table, records
from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation.bootstrap import compare
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.scoring import RESAMPLES, Scoring, look_up
from detection_assets.evaluation.thresholds import choose_thresholds
from detection_assets.formats.loading import unpacked
from detection_assets.pipeline.scoring import Reading, measure, needs_masks
from detection_assets.settings.base import parse
from detection_assets.settings.datasets import ReadingSettings
from detection_assets.store.atomic import write_text
from detection_assets.store.buckets import Url


class Wanted(NamedTuple):
    """What to measure, and where to put it."""

    ious: list[float]
    only: list[str]  # metrics
    against: Path | None
    report: Path | None
    as_json: bool


def score(labels: Path | Url, options: dict[str, Any], predictions: Path, reading: Reading, wanted: Wanted) -> None:
    """`options` are the labels' settings."""
    with unpacked(parse(ReadingSettings, options | {"path": labels}, "The labels")) as settings:
        dataset = reading.labels(labels, settings, masks=needs_masks(wanted.only))
        _score(dataset, labels, predictions, reading, wanted)  # a report shows the photos


def _score(dataset: Dataset, labels: Path | Url, predictions: Path, reading: Reading, wanted: Wanted) -> None:
    ious, only, against, report, as_json = wanted
    scoring = Scoring(reading.eval_set(dataset, predictions))
    metrics = measure(scoring, ious, only)
    comparison = (
        compare(scoring.matches("box"), match(reading.eval_set(dataset, against)), RESAMPLES).overall
        if against
        else None
    )
    if as_json:
        name = (labels.path if isinstance(labels, Url) else labels.resolve()).stem
        rows = records(metrics.assign(dataset=name, model=predictions.resolve().stem, split=reading.split))
        print_json([{key: row[key] for key in ("dataset", "model", "split", *metrics.columns)} for row in rows])
    else:
        _print(metrics, ious or [0.5, 0.75])
    notes = []
    if (cap := scoring.eval_set.cap) > 100:
        notes.append(f"Up to {cap} detections count for each image and class, as the labels are dense.")
    if comparison:
        notes.append(
            f"Box AP against {against}: {comparison.difference:+.4f} "
            f"(95% interval {comparison.low:+.4f} to {comparison.high:+.4f})."
        )
    if report:
        from detection_assets.reports import verdict
        from detection_assets.reports.model_report import ReportInputs, model_report

        standard = metrics if not (ious or only) else scoring.table()
        scoring.score_thresholds = choose_thresholds(scoring.matches("box"))
        made = {
            "Labels": labels,
            "Predictions": predictions,
            "Thresholds": "best F1 on these same images, so precision and recall are optimistic",
        }
        split = reading.split or "the given labels"
        inputs = ReportInputs(
            predictions.resolve().name,
            {split: scoring},
            standard.assign(split=split),
            verdict=[
                *([verdict.of_comparison(comparison, str(against))] if comparison else []),
                *verdict.of_classes(standard, split, precision_target=None),
            ],
            provenance=made,
        )
        write_text(report, model_report(inputs))
        notes.append(f"Report: {report}")
    for note in notes:
        print(note, file=sys.stderr if as_json else sys.stdout)


def _print(metrics: pd.DataFrame, ious: list[float]) -> None:
    means = metrics[metrics.class_name.isna()]
    rows = [(name, *(look_up(means, name, iou=iou) for iou in (None, *ious))) for name in means.metric.unique()]
    print_table(["metric", "mean", *(f"IoU {iou:g}" for iou in ious)], rows)
    by_class = metrics[metrics.iou.isna() & metrics.metric.str.endswith("_ap")].dropna(subset="class_name")
    if by_class.class_name.nunique() > 1:
        print()
        table = by_class.pivot_table("value", "class_name", "metric", sort=False).reset_index()
        print_table(list(table.columns), (list(row.values()) for row in records(table)))
