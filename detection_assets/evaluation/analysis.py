"""Where a detector's AP goes. Boxes only."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.evaluation import coco
from detection_assets.evaluation.scoring import Scoring
from detection_assets.geometry.boxes import XYXY

_TIDE_ERRORS = {
    "Cls": "Wrong class",
    "Loc": "Poor box",
    "Both": "Wrong class and poor box",
    "Dupe": "Duplicate",
    "Bkg": "False alarm",
    "Miss": "Missed",
}
FALSE_ALARM = "false alarm"
_TOUCHING_IOU = 0.1


class CalibrationBin(NamedTuple):
    mean_score: float
    precision: float  # the share of its detections that are correct


def error_costs(scoring: Scoring) -> dict[str, float]:
    """The AP50 that mending each type of error would gain."""
    gains = scoring.evaluation("box").tide_errors()["delta_ap"]
    return {name: gains[key] for key, name in _TIDE_ERRORS.items()}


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


def mistake_kinds(scoring: Scoring) -> pd.DataFrame:
    """Each mistake once, with its `kind`. A label that a wrong detection lies on is not also missed."""
    eval_set = scoring.eval_set
    missed, alarms = mistakes(scoring)
    pairs = pd.DataFrame(eval_set.pairs(any_class=True)._asdict())
    pairs = pairs[pairs.detection.isin(alarms.index) & (pairs.iou >= _TOUCHING_IOU)]
    pairs = pairs.sort_values("iou").drop_duplicates("detection", keep="last").set_index("detection")
    same_class = eval_set.labels.category.to_numpy()[pairs.label] == alarms.category[pairs.index]
    is_close = pairs.iou >= 0.5
    kinds = np.select([is_close & same_class, is_close, same_class], ["duplicate", "wrong class", "poor box"], "")
    pairs = pairs.assign(kind=kinds)[kinds != ""]
    alarms = alarms.assign(kind=pairs.kind.reindex(alarms.index, fill_value=FALSE_ALARM))
    missed = missed[~missed.index.isin(pairs.label)].assign(kind="missed")
    return pd.concat([missed, alarms], ignore_index=True)[["image_id", "class_name", "kind", *XYXY]]
