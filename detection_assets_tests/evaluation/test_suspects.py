import numpy as np
import pandas as pd

from detection_assets.evaluation import suspects
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import Scoring
from detection_assets.evaluation.usefulness import varied_order
from detection_assets_tests.support import detected, labelled


def test_a_part_or_a_group_of_labelled_objects_is_not_an_unlabelled_one():
    dataset = labelled([("a", "roo", 20, 20, 60, 60)])
    rows = [("roo", 22, 22, 32, 32), ("roo", 0, 0, 100, 100), ("roo", 70, 70, 90, 90), ("bird", 22, 22, 32, 32)]
    scoring = Scoring(EvalSet(dataset, detected([("a", name, 0.9, *box) for name, *box in rows])))
    found = suspects.unlabelled_detections(scoring)
    assert found[["class_name", "x1"]].to_numpy().tolist() == [["roo", 70], ["bird", 22]]


def test_labels_are_found_by_their_looks_even_where_a_third_of_a_class_is_wrong():
    truth = np.repeat([0, 1], 150)
    vectors = np.eye(16)[truth] + np.random.default_rng(0).normal(0, 0.03, (300, 16))
    names = np.array(["kangaroo", "raccoon"])[np.where(np.arange(300) < 50, 1, truth)]
    objects = pd.DataFrame({"image_id": range(300), "group": range(300), "class_name": names, "kind": None})
    found = suspects.by_appearance(objects.assign(suspicion=np.nan, x1=0, y1=0, x2=1, y2=1), vectors)
    assert sorted(found.image_id) == list(range(50))
    assert suspects.described(found.iloc[0]) == "labelled raccoon, but looks like kangaroo"


def test_photos_like_a_labelled_or_a_chosen_one_come_last_however_uncertain():
    labelled_scene, new_scene, third_scene = np.eye(3)
    vectors = np.array([labelled_scene, new_scene, new_scene, third_scene])
    assert varied_order(np.array([1, 0.9, 0.8, 0.1]), vectors, labelled_scene[None])[:2] == [1, 3]
