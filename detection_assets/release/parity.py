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
    reference_set = EvalSet(dataset, reference, masks=masks)
    served_set = EvalSet(dataset, served, masks=masks)
    difference = max(
        abs(coco.mean_ap(reference_set, shape) - coco.mean_ap(served_set, shape)) for shape in reference_set.shapes
    )
    # The reference's detections stand as labels for the served ones.
    as_labels = reference.assign(is_crowd=False, is_difficult=False, area=box_area(reference[XYXY].to_numpy(float)))
    twins = match(EvalSet(Dataset(dataset.images, as_labels, dataset.class_ids), served), ious=[0.98], capped=False)
    repeats = twins.eval_set.detections[twins.hit[0]]
    originals = twins.eval_set.labels.iloc[twins.label[0, twins.hit[0]]]
    same = np.abs(repeats.score.to_numpy() - originals.score.to_numpy()) < 0.01
    attribute_pairs = zip(repeats.attributes, originals.attributes, strict=True)
    same &= np.array([list(repeated) == list(original) for repeated, original in attribute_pairs], bool)
    most = max(len(reference), len(served))
    return Parity(float(same.sum() / most) if most else 1.0, float(difference))
