"""Intervals, thresholds, error analysis and the gate."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from detection_assets.evaluation import analysis, bootstrap, coco, suspects
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.gate import check_gate
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.scoring import Scoring
from detection_assets.evaluation.thresholds import best_threshold
from detection_assets.settings.gate import Gate
from detection_assets_tests.evaluation.random_cases import as_files, eval_set_of, random_case
from detection_assets_tests.support import detected, labelled, write


def test_weighting_images_equals_repeating_them(tmp_path):
    document, results = random_case(3)
    results = [
        result | {"score": score}
        for result, score in zip(results, np.random.default_rng(0).random(len(results)), strict=True)
    ]
    eval_set = eval_set_of(*as_files(tmp_path, document, results))
    times = np.arange(len(eval_set.images)) % 3

    def repeated(rows, images):
        return pd.concat(
            rows[times[images] > copy].assign(image_id=lambda own, copy=copy: own.image_id + f"-{copy}")
            for copy in range(2)
        )

    dataset = replace(
        labelled([]),
        images=repeated(eval_set.images, eval_set.images.index),
        instances=repeated(eval_set.labels, eval_set.labels.image),
    )
    expected = coco.mean_ap(EvalSet(dataset, repeated(eval_set.detections, eval_set.detections.image)))
    assert np.nanmean(match(eval_set).class_aps(times[None])) == pytest.approx(expected, abs=1e-9)


def half_found(images, groups=None):
    dataset = labelled([(f"{image}", "cat", 0, 0, 10, 10) for image in range(images)])
    if groups is not None:
        dataset = replace(dataset, images=dataset.images.assign(group=groups))
    return match(EvalSet(dataset, detected([(f"{image}", "cat", 0.9, 0, 0, 10, 10) for image in range(images // 2)])))


def test_an_interval_is_the_binomial_one_and_widens_with_groups():
    def interval(matches):
        return bootstrap.interval(bootstrap.class_mean(bootstrap.resampled_aps(matches, 2000)))

    assert interval(half_found(400)) == pytest.approx((0.505 - 0.049, 0.505 + 0.049), abs=0.01)
    assert interval(half_found(400, np.arange(400) // 4)) == pytest.approx((0.505 - 0.098, 0.505 + 0.098), abs=0.012)


def test_a_model_against_itself_differs_by_nothing():
    result = bootstrap.compare(half_found(40), half_found(40)).overall
    assert (result.difference, result.low, result.high, result.p_better) == (0, 0, 0, 0.5)


@pytest.mark.parametrize(
    ("correct", "precision", "expected"),
    [
        ([0, 0, 0, 0, 0], None, None),
        ([1, 0, 1, 1, 0], None, 0.4),
        ([1, 0, 1, 1, 0], 0.9, 0.8),
        ([0, 0, 1, 1, 0], 0.9, 1),
    ],
)
def test_thresholds(correct, precision, expected):
    assert best_threshold(np.array([0.9, 0.7, 0.5, 0.5, 0.3]), np.array(correct, bool), 3, precision) == expected


def test_error_types_confusion_and_suspects():
    dataset = labelled(
        [
            ("a", "cat", 0, 0, 10, 10),
            ("a", "cat", 20, 0, 30, 10),
            ("a", "dog", 40, 0, 50, 10),
            ("a", "dog", 60, 0, 70, 10),
        ]
    )
    rows = [
        ("cat", 0.8, 0, 0, 10, 10),
        ("dog", 0.9, 20, 0, 30, 10),
        ("dog", 0.7, 40, 0, 50, 10),
        ("cat", 0.9, 0, 50, 10, 60),
        ("cat", 0.1, 0, 80, 10, 90),
    ]
    scoring = Scoring(EvalSet(dataset, detected([("a", *row) for row in rows])), {"cat": 0.5, "dog": 0.5})
    assert analysis.confusion(scoring).tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 0]]
    assert {name for name, cost in analysis.error_costs(scoring).items() if cost > 0} == {
        "Wrong class",
        "False alarm",
        "Missed",
    }
    assert suspects.contradicted_labels(scoring)[["labelled_as", "x1", "y1"]].to_numpy().tolist() == [["cat", 20, 0]]
    assert suspects.unlabelled_detections(scoring)[["class_name", "x1", "y1"]].to_numpy().tolist() == [["cat", 0, 50]]


METRICS = pd.DataFrame(
    [
        ("val", "coco_box_ap", None, None, 0.5),
        ("val", "coco_box_ap", "cat", 0.5, 0.8),
        ("test", "coco_box_ap", None, None, 0.9),
    ],
    columns=["split", "metric", "class_name", "iou", "value"],
)


@pytest.mark.parametrize(
    ("floor", "passed", "message"),
    [
        ({"min": 0.5}, True, "is 0.500"),
        ({"min": 0.6}, False, "under its floor of 0.6"),
        ({"min": 0.6, "split": "test"}, True, "is 0.900"),
        ({"min": 0.7, "class_name": "cat", "iou": 0.5}, True, "of cat at IoU 0.5"),
        ({"min": 0, "class_name": "dog"}, False, "not measured"),
    ],
)
def test_floors(floor, passed, message):
    [verdict] = check_gate(Gate(floors=[floor]), "d/m", METRICS, "v1")
    assert verdict.passed == passed
    assert message in verdict.message


@pytest.mark.parametrize(
    ("key", "split", "ap", "passed", "message"),
    [
        (None, "v1", 0.5, False, "cannot be read"),
        ("d/m", "v1", 0.52, True, "meeting"),
        ("d/m", "v1", 0.53, False, "under"),
        ("d/m", "v0", 0.1, False, "split has changed"),
        ("d/other", "v1", 0.1, False, "no baseline for d/m"),
    ],
)
def test_baselines(tmp_path, key, split, ap, passed, message):
    if key:
        write(tmp_path / "b.json", json.dumps({key: {"val_split": split, "metrics": {"coco_box_ap": ap}}}))
    [verdict] = check_gate(Gate(baseline="b.json"), "d/m", METRICS, "v1")
    assert verdict.passed == passed
    assert message in verdict.message
