"""Labels that may be wrong or missing. Each is a row with `FINDING`'s columns, whose `suspicion` is from 0 to 1."""

import numpy as np
import pandas as pd

from detection_assets.evaluation.analysis import mistakes
from detection_assets.evaluation.eval_set import ON_LABEL_IOU, EvalSet
from detection_assets.evaluation.scoring import Scoring
from detection_assets.geometry.boxes import XYXY, box_iou

FINDING = ["image_id", "kind", "labelled_as", "class_name", "suspicion", *XYXY]  # `class_name`: what it looks like
WRONG_CLASS = "wrong class"
MISSING_LABEL = "missing label"

_LEAST_SCORE = 0.2  # a class's threshold can lie far lower
_NEAR_IOU = 0.3
_PART = 0.7  # of a box, that lies within another
_FOLDS = 5
_RIDGE = 2.0
_FEWEST_OBJECTS = 5  # of a class, to learn what it looks like
_LEAST_LEAD = 0.4  # of another class over the label's, where 1 is a typical object's


def contradicted_labels(scoring: Scoring) -> pd.DataFrame:
    """Labels on which the detector reports another class, and not theirs. It must not have trained on them."""
    eval_set = scoring.eval_set
    missed, alarms = _sure_mistakes(scoring)
    pairs = pd.DataFrame(eval_set.pairs(any_class=True)._asdict())
    pairs = pairs[(pairs.iou >= ON_LABEL_IOU) & pairs.detection.isin(alarms.index) & pairs.label.isin(missed.index)]
    pairs = pairs.sort_values("iou").drop_duplicates("label", keep="last")
    found = eval_set.detections.iloc[pairs.detection]
    labels = eval_set.labels.iloc[pairs.label]
    rows = labels.assign(
        kind=WRONG_CLASS,
        labelled_as=labels.class_name,
        class_name=found.class_name.array,
        suspicion=(1 + _sureness(found, scoring)) / 2,
    )
    return rows.loc[rows.class_name != rows.labelled_as, FINDING]


def unlabelled_detections(scoring: Scoring) -> pd.DataFrame:
    """Reported detections that lie on no label, and are neither a part nor a group of labelled objects."""
    _, alarms = _sure_mistakes(scoring)
    alarms = alarms[~alarms.index.isin(_explained(scoring.eval_set))]
    rows = alarms.assign(kind=MISSING_LABEL, labelled_as=None, suspicion=0.8 * _sureness(alarms, scoring))
    return rows[FINDING]


def _sure_mistakes(scoring: Scoring) -> tuple[pd.DataFrame, pd.DataFrame]:
    missed, alarms = mistakes(scoring)
    return missed, alarms[alarms.score >= _LEAST_SCORE]


def _explained(eval_set: EvalSet) -> np.ndarray:
    """The rows of the detections that a label accounts for."""
    pairs = eval_set.pairs(any_class=True)
    found = eval_set.detections.iloc[pairs.detection]
    labels = eval_set.labels.iloc[pairs.label]
    boxes = found[XYXY].to_numpy(float)
    gt_boxes = labels[XYXY].to_numpy(float)
    nested = np.maximum(box_iou(boxes, gt_boxes, of_first=True), box_iou(gt_boxes, boxes, of_first=True)) >= _PART
    same_class = found.category.to_numpy() == labels.category.to_numpy()
    return pairs.detection[(pairs.iou >= _NEAR_IOU) | (nested & same_class)]


def _sureness(found: pd.DataFrame, scoring: Scoring) -> np.ndarray:
    """The share of its class's true hits that each detection's score beats, since classes differ widely in theirs."""
    hits = scoring.eval_set.detections[scoring.matches("box").hit[0]]
    shares = np.zeros(len(found))
    for name, scores in hits.groupby("class_name").score:
        own = (found.class_name == name).to_numpy(bool)
        shares[own] = np.searchsorted(np.sort(scores), found.score[own]) / len(scores)
    return shares


def by_appearance(objects: pd.DataFrame, vectors: np.ndarray) -> pd.DataFrame:
    """Findings among labels and `unlabelled_detections`, by a classifier of their embeddings.

    `objects` has a `group` of images, and a `kind` that is null for a label. No group helps to judge itself.
    """
    is_label = objects.kind.isna().to_numpy()
    counts = objects.class_name[is_label].value_counts()
    classes = pd.Index(sorted(counts.index[counts >= _FEWEST_OBJECTS]))
    own_class = classes.get_indexer(objects.class_name)
    if len(classes) < 2:
        return objects.loc[~is_label, FINDING]
    taught = np.where(is_label, own_class, -1)
    scores = _held_out_scores(vectors, taught, len(classes), pd.factorize(objects.group)[0] % _FOLDS)
    # Where many labels of a class are wrong, all its objects score lower. So scores count as shares of the usual one.
    usual = np.array([np.median(scores[taught == label, label]) for label in range(len(classes))])
    scores /= usual.clip(min=0.5)
    own_scores = np.where(own_class >= 0, scores[np.arange(len(scores)), own_class], np.nan)
    lead = scores.max(axis=1) - own_scores
    wrong = objects.assign(
        kind=WRONG_CLASS,
        labelled_as=objects.class_name,
        class_name=classes[scores.argmax(axis=1)],
        suspicion=np.tanh(lead),
    )
    missing = objects.assign(suspicion=objects.suspicion * np.nan_to_num(own_scores, nan=1).clip(0, 1))
    return pd.concat([wrong[is_label & (lead >= _LEAST_LEAD)], missing[~is_label]])[FINDING]


def _held_out_scores(vectors: np.ndarray, taught: np.ndarray, classes: int, folds: np.ndarray) -> np.ndarray:
    """(rows, classes) by ridge regression, each fold's from the others. `taught` is a row's class, or -1 for none."""
    features = np.column_stack([vectors, np.ones(len(vectors), np.float32)])
    targets = (taught[:, None] == np.arange(classes)).astype(np.float32)
    weights = targets @ targets.sum(axis=0) ** -0.5  # halfway to balancing the classes
    weights /= weights[taught >= 0].mean()
    weighted = features * weights[:, None]
    parts = [folds == fold for fold in range(_FOLDS)]
    grams = np.stack([weighted[part].T @ features[part] for part in parts])
    moments = np.stack([weighted[part].T @ targets[part] for part in parts])
    scores = np.zeros(targets.shape)
    for part, gram, moment in zip(parts, grams.sum(0) - grams, moments.sum(0) - moments, strict=True):
        scores[part] = features[part] @ np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), moment)
    return scores


def described(finding: pd.Series) -> str:
    if finding.kind == WRONG_CLASS:
        return f"labelled {finding.labelled_as}, but looks like {finding.class_name}"
    return f"an unlabelled {finding.class_name}?"
