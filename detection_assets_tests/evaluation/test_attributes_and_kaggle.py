from dataclasses import replace

import numpy as np
import pytest

from detection_assets.evaluation import attributes, kaggle
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.scoring import Scoring, look_up
from detection_assets_tests.evaluation.random_cases import as_files, eval_set_of, random_case
from detection_assets_tests.support import detected, encoded, labelled


@pytest.fixture
def fashionpedia_ap(monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)  # the API predates NumPy 1.24
    from fashionpedia.fp import Fashionpedia
    from fashionpedia.fp_eval import FPEval

    def ap(labels, results, kind, classes_with_attributes=None):
        truth = Fashionpedia(str(labels))
        evaluation = FPEval(truth, truth.loadRes(str(results)), kind)
        evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
        if classes_with_attributes:
            evaluation.FPParams.catsWithAttributes = classes_with_attributes
        evaluation.evaluate(), evaluation.accumulate()
        return evaluation._summarize("ap")

    return ap


@pytest.mark.parametrize("seed", range(6))
def test_attribute_ap_equals_the_fashionpedia_api(tmp_path, fashionpedia_ap, seed):
    files = as_files(tmp_path, *random_case(seed, masks=seed % 2 == 1, attributes=True))
    ours = Scoring(eval_set_of(*files, classes_with_attributes=["c0", "c2"])).table(only=["attribute_ap"])
    assert look_up(ours, "attribute_ap") == pytest.approx(
        fashionpedia_ap(*files, "segm" if seed % 2 else "bbox", [0, 2]), abs=1e-9
    )


def test_attribute_ap_on_the_fashionpedia_sample(real_data, fashionpedia_ap):
    files = [real_data / "fashion_samples/fashionpedia/data" / name for name in ("sample.json", "fake_results.json")]
    ours = Scoring(eval_set_of(*files)).table(only=["attribute_ap"])
    assert look_up(ours, "attribute_ap") == pytest.approx(fashionpedia_ap(*files, "segm"), abs=1e-9)


def test_attribute_f1_leaves_out_unknown_objects():
    places = [(x, 0, x + 5, 5) for x in (0, 10, 20, 30)]
    dataset = labelled(
        [("a", "cat", *box) for box in places],
        attributes=[["x"], ["x", "y"], [], []],
        attributes_known=[True, True, True, False],
    )
    found = detected([("a", "cat", 0.9, *box) for box in places], attributes=[["x"], ["y"], ["x"], ["x", "y"]])
    matches = match(EvalSet(replace(dataset, attribute_ids={"x": 0, "y": 1}), found))
    assert {figure.class_name: figure.value for figure in attributes.f1_figures(matches)} == {
        "x": 0.5,
        "y": 1,
        None: 0.75,
    }


def test_kaggle_score_needs_iou_strictly_above_and_averages_images():
    def strip(row, length):
        mask = np.zeros((10, 10))
        mask[row, :length] = 1
        return encoded(mask)

    dataset = labelled(
        [("a", "n", 0, 0, 10, 1), ("a", "n", 0, 5, 10, 6)],
        images=["a", "empty"],
        size=10,
        rle=[strip(0, 10), strip(5, 10)],
    )
    found = detected([("a", "n", 0.9, 0, 0, 7, 1), ("a", "n", 0.1, 0, 5, 10, 6)], rle=[strip(0, 7), strip(5, 10)])
    figures = {figure[:3]: figure.value for figure in kaggle.figures(EvalSet(dataset, found), np.array([True, False]))}
    # IoU 0.7 passes four thresholds, where one of two objects is found.
    assert figures["kaggle_score", None, None] == pytest.approx((0.4 * 1 / 2 + 1) / 2)
    assert figures["kaggle_f2", None, 0.5] == pytest.approx((5 / 9 + 1) / 2)
