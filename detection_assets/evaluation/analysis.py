"""Where a detector's AP goes. Boxes only."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.evaluation import coco
from detection_assets.evaluation.scoring import Scoring

# TIDE's error types: what each is, and what usually mends it.
_ERRORS = {
    "Cls": (
        "Wrong class",
        "Objects are found, but misnamed. Label more of the classes that the matrix below mixes up.",
    ),
    "Loc": (
        "Poor box",
        "Objects are found, but the box overlaps them by under half. Raise image_size, or train longer.",
    ),
    "Both": ("Wrong class and poor box", "Detections are wrong in both class and place. Train for longer."),
    "Dupe": ("Duplicate", "Objects are detected twice. Check that touching objects are labelled consistently."),
    "Bkg": (
        "False alarm",
        "Detections fall on background. Look for missing labels below, and add images without objects.",
    ),
    "Miss": ("Missed", "Objects go undetected. Label more like the misses below; if they are small, raise image_size."),
}
_LOOSE = (
    "Boxes count at IoU 0.5 but fail stricter thresholds. "
    "Raise image_size, train for longer, and check that labels are drawn tightly."
)


class Cost(NamedTuple):
    name: str
    ap: float  # what mending it would gain, from 0 to 1
    advice: str


class CalibrationBin(NamedTuple):
    mean_score: float
    precision: float  # the share of its detections that are correct


def error_costs(scoring: Scoring) -> list[Cost]:
    """The AP50 that mending each type of error would gain."""
    gains = scoring.evaluation("box").tide_errors()["delta_ap"]
    return [Cost(name, gains[key], advice) for key, (name, advice) in _ERRORS.items()]


def looseness(scoring: Scoring) -> Cost:
    """The gap between AP50 and AP, which TIDE's types leave out."""
    by_iou = np.nanmean(coco.precisions(scoring.evaluation("box"))[..., 0], axis=(1, 2))
    return Cost("Loose boxes", by_iou[0] - by_iou.mean(), _LOOSE)


def confusion(scoring: Scoring) -> np.ndarray:
    """Counts by (label's class, detection's class), with background last, of the reported detections."""
    reported = scoring.eval_set.with_detections(scoring.reported())
    return coco.evaluate(reported, ious=[0.5]).confusion_matrix()["matrix"].astype(int)


def calibration(scoring: Scoring) -> list[CalibrationBin]:
    """The score bins that hold a detection."""
    bins = scoring.evaluation("box").calibration()["bins"]
    return [CalibrationBin(row["avg_confidence"], row["avg_accuracy"]) for row in bins if row["count"]]


def mistakes(scoring: Scoring) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The missed labels and the false alarms, at IoU 0.5, among the reported detections."""
    eval_set = scoring.eval_set
    matches = scoring.matches("box")
    reported = scoring.reported()
    missed = ~eval_set.ignored
    missed[matches.label[0, reported & matches.hit[0]]] = False
    false_alarm = reported & matches.counted[0] & ~matches.hit[0]
    return eval_set.labels[missed], eval_set.detections[false_alarm]
