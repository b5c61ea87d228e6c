import json
import re

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import Scoring, look_up
from detection_assets.geometry.boxes import COCO_IOUS
from detection_assets_tests.evaluation.random_cases import as_files, eval_set_of, random_case
from detection_assets_tests.support import command, detected, labelled

TWELVE = [("ap", None), ("ap", 0.5), ("ap", 0.75)]
TWELVE += [
    (name, None)
    for name in ("ap_small", "ap_medium", "ap_large", "ar_1", "ar_10", "ar", "ar_small", "ar_medium", "ar_large")
]


def oracle(labels, results, shape):
    truth, results = COCO(str(labels)), json.loads(results.read_text())
    if shape == "mask":  # or pycocotools takes a detection's area from its box
        results = [{key: value for key, value in result.items() if key != "bbox"} for result in results]
    evaluation = COCOeval(truth, truth.loadRes(results), "segm" if shape == "mask" else "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation


def assert_equals_pycocotools(labels, results, shape):
    expected, scoring = oracle(labels, results, shape), Scoring(eval_set_of(labels, results))
    table = scoring.table(only={f"coco_{shape}_{name}" for name, _ in TWELVE})
    ours = [look_up(table, f"coco_{shape}_{name}", iou=iou) for name, iou in TWELVE]
    assert [-1 if value is None else value for value in ours] == pytest.approx(expected.stats, abs=1e-9)
    by_class = expected.eval["precision"][:, :, :, 0, -1].mean(axis=1)
    rows = (
        table.dropna()
        .pivot(index="iou", columns="class_name", values="value")
        .reindex(index=COCO_IOUS, columns=scoring.eval_set.classes)
    )
    assert rows.fillna(-1).to_numpy() == pytest.approx(by_class, abs=1e-9)
    own = scoring.matches(shape).class_aps(np.ones((1, len(scoring.eval_set.images))))[0]
    assert np.nan_to_num(own, nan=-1) == pytest.approx(by_class, abs=1e-9)


@pytest.mark.parametrize("shape", ["box", "mask"])
@pytest.mark.parametrize("seed", range(15))
def test_random_cases_equal_pycocotools(tmp_path, seed, shape):
    assert_equals_pycocotools(*as_files(tmp_path, *random_case(seed, masks=shape == "mask")), shape)


@pytest.mark.parametrize(("shape", "name"), [("box", "bbox"), ("mask", "segm")])
def test_the_published_figures(real_data, shape, name):
    folder = real_data / "coco_known_answers"
    labels, results = folder / "instances_val2014_100.json", folder / f"instances_val2014_fake{name}100_results.json"
    assert_equals_pycocotools(labels, results, shape)
    section = (folder / "val2014_fake_eval_res.txt").read_text().partition(name)[2]
    published = [float(value) for value in re.findall(r"\] = ([\d.]+)", section)[:12]]
    rows = json.loads(command("score", labels, results, "--json").stdout)
    ours = {(row["metric"], row["iou"]): row["value"] for row in rows if row["class_name"] is None}
    assert [round(ours[f"coco_{shape}_{figure}", iou], 3) for figure, iou in TWELVE] == published


def scores(dataset, rows):
    return Scoring(EvalSet(dataset, detected(rows))).table()


def test_no_predictions_score_zero():
    table = scores(labelled([("a", "cat", 0, 0, 10, 10)]), [])
    assert {"coco_box_ap", "voc07_ap", "voc12_ap", "trapezoid_ap"} <= set(table.metric)
    assert set(table.value) == {0}


def test_150_objects_in_one_image_all_found():
    places = [(x, y, x + 5, y + 5) for x in range(0, 90, 6) for y in range(0, 60, 6)]
    table = scores(labelled([("a", "cat", *box) for box in places]), [("a", "cat", 0.9, *box) for box in places])
    assert look_up(table, "coco_box_ap") == pytest.approx(1)


def test_one_of_ten_found():
    table = scores(labelled([("a", "cat", x, 0, x + 5, 5) for x in range(0, 100, 10)]), [("a", "cat", 0.9, 0, 0, 5, 5)])
    values = [look_up(table, metric) for metric in ("coco_box_ap", "voc07_ap", "voc12_ap", "trapezoid_ap")]
    assert values == pytest.approx([11 / 101, 2 / 11, 0.1, 0.1])


def test_a_class_without_objects_is_not_measured_but_its_false_alarms_show():
    found = detected([("a", "cat", 0.9, 0, 0, 10, 10), ("a", "dog", 0.9, 50, 50, 60, 60)])
    table = Scoring(EvalSet(labelled([("a", "cat", 0, 0, 10, 10)]), found), {"cat": 0.5, "dog": 0.5}).table()
    assert look_up(table, "coco_box_ap") == pytest.approx(1)
    assert look_up(table, "coco_box_ap", "dog") is None
    assert look_up(table, "precision", "dog", 0.5) == 0


@pytest.mark.parametrize("found", [[], [("a", "cat", 0.95, 50, 50, 60, 60)]])
def test_a_difficult_object_is_neither_a_miss_nor_a_false_positive(found):
    dataset = labelled([("a", "cat", 0, 0, 10, 10), ("a", "cat", 50, 50, 60, 60)], is_difficult=[False, True])
    table = scores(dataset, [("a", "cat", 0.9, 0, 0, 10, 10), *found])
    assert [look_up(table, metric) for metric in ("coco_box_ap", "voc12_ap")] == pytest.approx([1, 1])


@pytest.mark.parametrize("seed", range(3))
def test_removing_the_lowest_scores_never_raises_ap(tmp_path, seed):
    eval_set, metrics = (
        eval_set_of(*as_files(tmp_path, *random_case(seed))),
        ["coco_box_ap", "voc07_ap", "voc12_ap", "trapezoid_ap"],
    )
    values = [
        Scoring(eval_set.with_detections(eval_set.detections.score > floor)).table(only=metrics).value
        for floor in np.arange(0.05, 1, 0.2)
    ]
    assert (np.diff(values, axis=0) <= 1e-12).all()
