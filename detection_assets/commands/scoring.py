"""`detection-assets score`."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from detection_assets.commands.output import print_json, print_table, records
from detection_assets.datasets.audit import NEVER_LABELLED
from detection_assets.datasets.dataset import Dataset, LabelIds
from detection_assets.errors import UserError
from detection_assets.evaluation.bootstrap import compare
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.scoring import RESAMPLES, Scoring, look_up
from detection_assets.evaluation.thresholds import choose_thresholds
from detection_assets.formats.loading import load_dataset, unpacked
from detection_assets.formats.results import read_predictions
from detection_assets.formats.yolo_layout import read_names
from detection_assets.geometry.boxes import COCO_IOUS
from detection_assets.settings.base import parse
from detection_assets.settings.datasets import ReadingSettings
from detection_assets.store.atomic import write_text

# The kinds of problem after which a figure differs from that of an evaluator that reads the labels as they are
_REINTERPRETED = ("box_format", "crowd_flag", "rotated_box", "turned_labels", "mask_values", "mask_background")


class Wanted(NamedTuple):
    """What to measure, and where to put it."""

    ious: list[float]
    only: list[str]  # metrics
    against: Path | None
    report: Path | None
    as_json: bool


@dataclass(frozen=True)
class Reading:
    """The options that say how to match the predictions with the labels."""

    names: Path | None
    first_class: int | None
    score_column: Any
    skip_unknown: bool
    split: str | None

    def labels(self, path: Path, settings: ReadingSettings, *, masks: bool) -> Dataset:
        dataset, problems = load_dataset(settings, for_scoring=True, masks=masks)
        dropped = problems[(problems.action == "dropped") & ~problems.kind.isin(NEVER_LABELLED)]
        example = f" {dropped.file.iloc[0]}: {dropped.message.iloc[0]}." if len(dropped) else ""
        if not dataset.has_scored_objects:
            raise UserError(
                f"{path} holds no usable object.{example} If the labels give no image sizes, pass `--images`."
            )
        if example:
            print(f"Warning: {len(dropped)} labels or images are left out, such as{example}", file=sys.stderr)
        for _, rows in problems[problems.kind.isin(_REINTERPRETED)].groupby("kind"):
            more = f" (and {len(rows) - 1:,} like it)" if len(rows) > 1 else ""
            print(f"Note: {rows.file.iloc[0]}: {rows.message.iloc[0]}{more}.", file=sys.stderr)
        return replace(dataset, class_ids=self._class_ids(dataset)) if self._numbers_classes else dataset

    @property
    def _numbers_classes(self) -> bool:
        return bool(self.names) or self.first_class is not None

    def _class_ids(self, dataset: Dataset) -> LabelIds:
        """The numbers that the predictions give the classes."""
        places = read_names(str(self.names)).items() if self.names else enumerate(dataset.classes)
        return dict.fromkeys(dataset.classes) | {name: int(place) + (self.first_class or 0) for place, name in places}

    def eval_set(self, dataset: Dataset, path: Path) -> EvalSet:
        detections = read_predictions(
            path,
            dataset,
            score_column=self.score_column,
            skip_unknown=self.skip_unknown,
            split=self.split,
            numbers_are_ids=self._numbers_classes,
        )
        images = dataset.images
        given = set(images.split.dropna())
        predicted = set(images.split[images.image_id.isin(detections.image_id.unique())].dropna())
        if self.split and self.split not in given:
            raise UserError(f"The labels give no {self.split} split; they give {', '.join(sorted(given)) or 'none'}.")
        if not self.split and predicted and predicted != given:
            raise UserError(
                f"{path} has no prediction in the labels' {min(given - predicted)} split. Choose one with `--split`."
            )
        return EvalSet(dataset.split(self.split) if self.split else dataset, detections)


def score(labels: Path, options: dict[str, Any], predictions: Path, reading: Reading, wanted: Wanted) -> None:
    """`options` are the labels' settings."""
    wants_masks = not wanted.only or any(name.startswith(("coco_mask", "kaggle", "attribute")) for name in wanted.only)
    with unpacked(parse(ReadingSettings, options | {"path": labels}, "The labels")) as settings:
        dataset = reading.labels(labels, settings, masks=wants_masks)
        _score(dataset, labels, predictions, reading, wanted)  # a report shows the photos


def _score(dataset: Dataset, labels: Path, predictions: Path, reading: Reading, wanted: Wanted) -> None:
    ious, only, against, report, as_json = wanted
    scoring = Scoring(reading.eval_set(dataset, predictions))
    thresholds = sorted(set(ious)) or COCO_IOUS
    metrics = scoring.table(thresholds, only, coco_ious=thresholds)
    if missing := set(only) - set(metrics.metric):
        raise UserError(
            f"{min(missing)} cannot be measured on these files: it needs masks, attributes or objects that they lack."
        )
    comparison = (
        compare(scoring.matches("box"), match(reading.eval_set(dataset, against)), RESAMPLES) if against else None
    )
    if as_json:
        rows = records(
            metrics.assign(dataset=labels.resolve().stem, model=predictions.resolve().stem, split=reading.split)
        )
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
            provenance=made,
            rival=str(against or ""),
            comparison=comparison,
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
