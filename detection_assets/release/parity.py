"""Whether two engines give the same final detections."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.geometry.boxes import XYXY, box_area

MAX_AP_DIFFERENCE = 0.002
LEAST_AGREEMENT = 0.98  # rounding decides a few near-ties in NMS


@dataclass(frozen=True)
class Parity:
    agreement: float  # the share of detections that the other engine repeats
    ap_difference: float

    @property
    def passed(self) -> bool:
        return self.agreement >= LEAST_AGREEMENT and self.ap_difference <= MAX_AP_DIFFERENCE


def compare_engines(dataset: Dataset, reference: pd.DataFrame, served: pd.DataFrame, *, masks: bool) -> Parity:
    eval_sets = [EvalSet(dataset, detections, masks=masks) for detections in (reference, served)]
    difference = max(
        abs(coco.mean_ap(eval_sets[0], shape) - coco.mean_ap(eval_sets[1], shape)) for shape in eval_sets[0].shapes
    )
    # The reference's detections stand as labels for the served ones.
    as_labels = reference.assign(is_crowd=False, is_difficult=False, area=box_area(reference[XYXY].to_numpy(float)))
    twins = match(EvalSet(Dataset(dataset.images, as_labels, dataset.class_ids), served), ious=[0.98], capped=False)
    own, other = twins.eval_set.detections[twins.hit[0]], twins.eval_set.labels.iloc[twins.label[0, twins.hit[0]]]
    same = np.abs(own.score.to_numpy() - other.score.to_numpy()) < 0.01
    same &= np.array([list(one) == list(two) for one, two in zip(own.attributes, other.attributes, strict=True)], bool)
    most = max(len(reference), len(served))
    return Parity(float(same.sum() / most) if most else 1.0, float(difference))
