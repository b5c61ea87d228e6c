import numpy as np
import pytest

from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference import tta
from detection_assets.inference.fusion import choose_weights, cluster, fuse
from detection_assets.inference.predictor import Predictor
from detection_assets.models.detections import Detections
from detection_assets.pipeline import outputs
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.model import ModelPipeline
from detection_assets_tests.models.builders import card
from detection_assets_tests.support import TINY, detected, labelled, run_data, run_model, stages_for, write_project


def fused(*sources, weights=(1, 1), limit=10):
    found = fuse(cluster(list(map(detected, sources))), weights, limit)
    return found[["class_name", "score", *XYXY]].round(6).to_numpy().tolist()


def test_nothing_fuses_to_nothing():
    assert fused([], []) == []


@pytest.mark.parametrize(("weights", "expected"), [((1, 1), [0.6, 0.5, 0, 10.5, 10]), ((1, 3), [0.45, 1, 0, 11, 10])])
def test_boxes_are_averaged_by_score_and_weight(weights, expected):
    first, second = [("i", "cat", 0.9, 0, 0, 10, 10)], [("i", "cat", 0.3, 2, 0, 12, 10)]
    assert fused(first, second, weights=weights) == [["cat", *expected]]


def test_other_images_classes_and_places_stay_apart_and_a_miss_counts_as_0():
    first = [("i", "cat", 0.8, 0, 0, 10, 10)]
    second = [("j", "cat", 0.2, 0, 0, 10, 10), ("i", "dog", 0.6, 0, 0, 10, 10), ("i", "cat", 0.4, 5, 0, 15, 10)]
    assert [row[1] for row in fused(first, second)] == [0.4, 0.3, 0.2, 0.1]
    assert [row[1] for row in fused(first, second, limit=1)] == [0.4, 0.1]


def test_a_source_counts_once_for_an_object():
    twice = [("i", "cat", 0.8, 0, 0, 10, 10), ("i", "cat", 0.6, 0, 0, 10, 10)]
    assert [row[1] for row in fused([("i", "cat", 1, 0, 0, 10, 10)], twice)] == [0.9, 0.3]


def test_a_worse_source_gets_less_weight():
    truth = labelled([("i", "cat", 0, 0, 20, 20)])
    sources = [detected([("i", "cat", 0.9, 5, 0, 25, 20)]), detected([("i", "cat", 0.9, 0, 0, 20, 20)])]
    weights = choose_weights(cluster(sources), 2, 10, lambda found: coco.mean_ap(EvalSet(truth, found)))
    assert weights == pytest.approx([1 / 11, 10 / 11])


def test_a_mirrored_pass_gives_boxes_and_masks_the_right_way_round():
    def brightest(images, min_scores):
        x = images[0, 0, :, 0].argmax()
        box = np.array([[x, 0, x + 1, 2]], float)
        zero = np.zeros(1, int)
        return Detections(zero, box, zero, zero, images[:, :1, x - 1 : x + 2, 0], box + np.array([-1, 0, 1, 0]))

    images = np.zeros((1, 2, 8, 3), np.uint8)
    images[0, 0, 1:3] = [[5], [9]]
    passes = tta.passes(card(size=320, tta=["flip", "zoom"]), brightest)
    assert [own.image_size for own, _ in passes] == [320, 320, 256, 384]
    assert {name: values.tolist() for name, values in passes[1][1](images).outputs().items()} == {
        "image": [0],
        "score": [0],
        "label": [0],
        "box": [[2, 0, 3, 2]],
        "mask_window": [[1, 0, 4, 2]],
        "mask": [[[5, 9, 0]]],
    }
    assert len(tta.passes(card(tta=["zoom"]), brightest)) == 3


def test_turning_tta_on_trains_nothing(tmp_path, shapes, trainings):
    plain = stages_for(tmp_path, shapes).model()
    stages = stages_for(tmp_path, shapes, tta=True)
    model = stages.model()
    assert model.version != plain.version
    assert stages_for(tmp_path, shapes).model().version == plain.version
    assert len(trainings) == 1
    image = stages.dataset.dataset().images.path[0]
    assert not Predictor(model.folder).predict(image).equals(Predictor(plain.folder).predict(image))


@pytest.mark.thorough
def test_an_ensemble_is_scored_ranked_exported_and_served(tmp_path, shapes):
    small = TINY | {"epochs": 6, "channels": 16}
    models = {
        "a": small | {"tta": True},
        "b": small | {"tile": 128, "masks": False, "epochs": 2},
        "both": {"kind": "ensemble", "members": ["a", "b"]},
    }
    data = write_project(tmp_path, path=str(shapes), models=models)
    run_data(data)
    made = [run_model(data, name) for name in models][-1]
    stages = ModelPipeline(data, "both")
    assert sum(stages.current_model().card.weights.values()) == pytest.approx(1)
    assert "coco_mask_ap" not in set(made["metrics"].table("metrics").metric)  # one member has no masks
    assert "Members" in stages.report()[1].read_text()
    assert "ensemble" in outputs.leaderboard(data)[1].read_text()
    export = stages.export().facts
    assert (export.served_by, export.verified) == ("ONNX", True)
    assert [each.decision for each in promote_best(data)] == ["promoted"]
    val = data.dataset().split("val").images
    served = Predictor(tmp_path / "store/champions/d", engine="onnx").predict_listed(val, min_score=0)
    scored = made["predictions"].table("predictions").query("split == 'val'")
    assert served.score.max() == pytest.approx(scored.score.max(), abs=1e-3)
