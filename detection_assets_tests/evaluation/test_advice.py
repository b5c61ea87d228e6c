import pandas as pd
import pytest

from detection_assets.evaluation.advice import TrainingFacts, advise
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import Scoring
from detection_assets_tests.support import detected, labelled

BOXES = {"cat": (0, 0, 40, 40), "dog": (50, 50, 90, 90)}
IMAGES = [f"i{number}" for number in range(10)]


def advice(found, boxes=BOXES, dogs_in_train=500, curve=None):
    """`found` are the detections in each image, as (class, box)."""
    dataset = labelled([(image, name, *box) for image in IMAGES for name, box in boxes.items()])
    detections = detected([(image, name, 0.9, *box) for image in IMAGES for name, box in found])
    epochs = curve and pd.DataFrame({"epoch": range(1, len(curve) + 1), "val_ap": curve})
    training = TrainingFacts({"cat": 500, "dog": dogs_in_train}, images=100, image_size=100, epochs=epochs)
    scoring = Scoring(EvalSet(dataset, detections), dict.fromkeys(boxes, 0.5))
    return " ".join(f"{each.finding} {each.action}" for each in advise(scoring, training))


def test_a_faultless_model_gets_none():
    assert advice(BOXES.items()) == ""


def test_a_class_that_is_never_found_is_named_with_its_cause_and_loose_boxes_are_not_blamed():
    loose_cats = [("cat", (0, 0, 40, 24))]
    rare = advice(loose_cats, dogs_in_train=12)
    assert rare == "dog (AP50 0.00) is almost never found. Train has only 12 of dog: label more."
    small = advice(loose_cats, BOXES | {"dog": (50, 50, 58, 58)})
    assert "dog is 8 px across: raise `image_size` from 100" in small
    assert "label more" not in small


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([("cat", (0, 0, 40, 24)), ("dog", (50, 50, 90, 74))], "their boxes are loose: AP50 is 1.00, and AP75 0.00"),
        ([("cat", BOXES["cat"]), ("cat", BOXES["dog"])], "dog is taken for cat 10 times in 10"),
        ([("dog", (0, 60, 30, 90)), *BOXES.items()], "10 detections lie on no label, most of them dog"),
    ],
)
def test_the_commonest_mistake_is_named(found, expected):
    assert expected in advice(found)


@pytest.mark.parametrize(
    ("curve", "expected"), [([0.1, 0.2, 0.3, 0.4], "Raise `epochs`"), ([0.5, 0.6, 0.4, 0.3], "It overfits")]
)
def test_the_learning_curve_is_read(curve, expected):
    assert expected in advice([("cat", BOXES["cat"])], curve=curve)
    assert expected not in advice([("cat", BOXES["cat"])], curve=[0.4, 0.4, 0.4, 0.4])
