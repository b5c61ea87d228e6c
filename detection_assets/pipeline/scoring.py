"""Scoring anyone's predictions, for the command and the library. It needs no store."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from detection_assets.datasets.audit import NEVER_LABELLED
from detection_assets.datasets.dataset import Dataset, LabelIds
from detection_assets.errors import UserError
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import Scoring
from detection_assets.formats.loading import load_dataset
from detection_assets.formats.results import read_predictions
from detection_assets.formats.yolo_layout import read_names
from detection_assets.geometry.boxes import COCO_IOUS
from detection_assets.settings.datasets import ReadingSettings
from detection_assets.store.buckets import Url

logger = logging.getLogger(__name__)

# The kinds of problem after which a figure differs from that of an evaluator that reads the labels as they are
_REINTERPRETED = ("box_format", "crowd_flag", "rotated_box", "turned_labels", "mask_values", "mask_background")


@dataclass(frozen=True)
class Reading:
    """The options that say how to match the predictions with the labels."""

    names: Path | None
    first_class: int | None
    score_column: Any
    skip_unknown: bool
    split: str | None

    def labels(self, path: Path | Url, settings: ReadingSettings, *, masks: bool) -> Dataset:
        dataset, problems = load_dataset(settings, for_scoring=True, masks=masks)
        dropped = problems[(problems.action == "dropped") & ~problems.kind.isin(NEVER_LABELLED)]
        example = f" {dropped.file.iloc[0]}: {dropped.message.iloc[0]}." if len(dropped) else ""
        if not dataset.has_scored_objects:
            raise UserError(
                f"{path} holds no usable object.{example} If the labels give no image sizes, pass `--images`."
            )
        if example:
            logger.warning(f"Warning: {len(dropped)} labels or images are left out, such as{example}")
        for _, rows in problems[problems.kind.isin(_REINTERPRETED)].groupby("kind"):
            more = f" (and {len(rows) - 1:,} like it)" if len(rows) > 1 else ""
            logger.warning(f"Note: {rows.file.iloc[0]}: {rows.message.iloc[0]}{more}.")
        return dataset

    @property
    def _numbers_classes(self) -> bool:
        return bool(self.names) or self.first_class is not None

    def _class_ids(self, dataset: Dataset) -> LabelIds:
        """The numbers that the predictions give the classes."""
        places = read_names(str(self.names)).items() if self.names else enumerate(dataset.classes)
        return dict.fromkeys(dataset.classes) | {name: int(place) + (self.first_class or 0) for place, name in places}

    def eval_set(self, dataset: Dataset, predictions: Path | pd.DataFrame) -> EvalSet:
        dataset = replace(dataset, class_ids=self._class_ids(dataset)) if self._numbers_classes else dataset
        detections = read_predictions(
            predictions,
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
                f"There is no prediction in the labels' {min(given - predicted)} split. Choose one with `--split`."
            )
        return EvalSet(dataset.split(self.split) if self.split else dataset, detections)


def needs_masks(metrics: list[str]) -> bool:
    return not metrics or any(name.startswith(("coco_mask", "kaggle", "attribute")) for name in metrics)


def measure(scoring: Scoring, ious: list[float], only: list[str]) -> pd.DataFrame:
    """Without `ious`, at COCO's. Without `only`, every metric that applies."""
    if not all(0 < iou <= 1 for iou in ious):
        raise UserError("An IoU threshold is above 0, and at most 1.")
    thresholds = sorted(set(ious)) or COCO_IOUS
    metrics = scoring.table(thresholds, only, coco_ious=thresholds)
    if missing := set(only) - set(metrics.metric):
        raise UserError(
            f"{min(missing)} cannot be measured on these files: it needs masks, attributes or objects that they lack."
        )
    return metrics
