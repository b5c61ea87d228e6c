from dataclasses import replace

import numpy as np
import pytest

from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import Scoring, look_up
from detection_assets.release.judge import judge
from detection_assets_tests.support import detected, encoded, labelled

BOX = (0, 0, 10, 10)


def with_images(dataset, **columns):
    return replace(dataset, images=dataset.images.assign(**columns))


@pytest.mark.parametrize(("box", "expected"), [((50, 50, 60, 60), 1), (BOX, 0.5), ((0, 0, 4, 4), 1)])
def test_an_unknown_class_is_a_false_alarm_only_on_a_labelled_object(box, expected):
    dataset = labelled([("a", "roo", *BOX), ("b", "person", *BOX)])
    dataset = with_images(dataset, unknown_classes=[["person"], None])
    found = detected([("a", "person", 0.9, *box), ("b", "person", 0.8, *BOX)])
    metrics = Scoring(EvalSet(dataset, found), {"person": 0.5}).table()
    assert look_up(metrics, "coco_box_ap", "person") == pytest.approx(expected)
    assert look_up(metrics, "voc12_ap", "person") == expected
    assert look_up(metrics, "precision", "person", 0.5) == expected


def test_masks_are_scored_on_the_images_that_have_them():
    mask = encoded(np.pad(np.ones((10, 10)), (0, 90)))
    dataset = labelled([("a", "cat", *BOX), ("b", "cat", *BOX)], rle=[mask, None])
    metrics = Scoring(EvalSet(dataset, detected([("b", "cat", 0.9, *BOX), ("a", "cat", 0.8, *BOX)], rle=mask))).table()
    assert look_up(metrics, "coco_mask_ap") == pytest.approx(1)


def test_a_new_class_or_source_does_not_hide_that_the_old_were_forgotten():
    def verdict(objects, champion_finds, challenger_finds, **columns):
        dataset = with_images(labelled([(str(number), name, *BOX) for number, name in enumerate(objects)]), **columns)
        challenger, champion = (
            EvalSet(dataset, detected([(str(number), objects[number], 0.9, *BOX) for number in finds]))
            for finds in (challenger_finds, champion_finds)
        )
        return judge(challenger, champion, resamples=200)

    objects = [f"old{number // 4}" for number in range(40)] + [f"new{number // 4}" for number in range(40)]
    assert verdict(objects, range(40), range(80)).better
    halved = [*range(0, 40, 2), *range(40, 80)]
    assert "worse on the champion's classes together" in verdict(objects, range(40), halved).reason
    sources = ["old"] * 40 + ["new"] * 80
    assert (
        "worse on the source old,"
        in verdict(["cat"] * 120, range(40), [*halved, *range(80, 120)], source=sources).reason
    )
