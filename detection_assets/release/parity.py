"""Whether two engines give the same final detections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.thresholds import above
from detection_assets.geometry.boxes import XYXY, box_area


class Tolerance(NamedTuple):
    ap_difference: float
    agreement: float
    iou: float  # from which a detection repeats another
    score_difference: float
    thresholds: Mapping[str, float] | None = None  # given, only the detections above them must be repeated


EXACT = Tolerance(ap_difference=0.002, agreement=0.98, iou=0.98, score_difference=0.01)  # rounding decides a few ties
INT8 = Tolerance(ap_difference=0.01, agreement=0.9, iou=0.7, score_difference=0.15)


@dataclass(frozen=True)
class Parity:
    agreement: float  # the share of detections that the other engine repeats
    ap_difference: float
    tolerance: Tolerance = EXACT

    @property
    def passed(self) -> bool:
        return self.agreement >= self.tolerance.agreement and self.ap_difference <= self.tolerance.ap_difference

    def __str__(self) -> str:
        return (
            f"it repeats {self.agreement:.1%} of the detections and loses {self.ap_difference:.4f} AP, "
            f"where the limits are {self.tolerance.agreement:.0%} and {self.tolerance.ap_difference}"
        )


def compare_engines(
    dataset: Dataset, reference: pd.DataFrame, served: pd.DataFrame, *, masks: bool, tolerance: Tolerance = EXACT
) -> Parity:
    """Under a tolerance with thresholds, the served engine is only an approximation, and may also be better."""
    approximate = tolerance.thresholds is not None
    reference_set = EvalSet(dataset, reference, masks=masks)
    served_set = EvalSet(dataset, served, masks=masks)
    losses = [coco.mean_ap(reference_set, shape) - coco.mean_ap(served_set, shape) for shape in reference_set.shapes]
    difference = max(0, *losses) if approximate else max(map(abs, losses))
    if approximate:
        reference = reference[above(reference, tolerance.thresholds or {})]
    # The reference's detections stand as labels for the served ones.
    as_labels = reference.assign(is_crowd=False, is_difficult=False, area=box_area(reference[XYXY].to_numpy(float)))
    both = EvalSet(Dataset(dataset.images, as_labels, dataset.class_ids), served)
    twins = match(both, ious=[tolerance.iou], capped=False)
    repeats = twins.eval_set.detections[twins.hit[0]]
    originals = twins.eval_set.labels.iloc[twins.label[0, twins.hit[0]]]
    same = np.abs(repeats.score.to_numpy() - originals.score.to_numpy()) < tolerance.score_difference
    attribute_pairs = zip(repeats.attributes, originals.attributes, strict=True)
    same &= np.array([list(repeated) == list(original) for repeated, original in attribute_pairs], bool)
    most = len(reference) if approximate else max(len(reference), len(served))
    return Parity(float(same.sum() / most) if most else 1.0, float(difference), tolerance)
