import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.devices import choose_hardware
from detection_assets.inference.predictor import Predictor
from detection_assets.inference.torch_engine import torch_engine
from detection_assets.models.grid.detector import Grid
from detection_assets.models.kinds import detector_class
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.release.judge import holm, judge
from detection_assets.release.parity import compare_engines
from detection_assets_tests.models.builders import card, exported
from detection_assets_tests.support import detected, labelled, thorough


def finder(images=100, **found):
    """An evaluation set where each image holds one object of each class, found in the given images."""
    dataset = labelled([(f"{image}", name, 0, 0, 9, 9) for image in range(images) for name in found])
    return EvalSet(
        dataset, detected([(f"{image}", name, 0.9, 0, 0, 9, 9) for name, own in found.items() for image in own])
    )


@pytest.mark.parametrize(
    ("challenger", "challengers", "better", "reason"),
    [
        (finder(cat=range(70), dog=range(50)), 1, True, "better: box AP"),
        (finder(cat=range(50), dog=range(50)), 1, False, "not shown"),
        (finder(cat=range(48, 100), dog=range(50)), 1, False, "not shown"),
        (finder(cat=range(56), dog=range(50)), 1, True, "better"),
        (finder(cat=range(56), dog=range(50)), 20, False, "not shown"),
        (finder(cat=range(100), dog=range(35)), 1, False, "significantly worse on dog"),
    ],
)
def test_judgements(challenger, challengers, better, reason):
    judgement = judge(challenger, finder(cat=range(50), dog=range(50)), challengers)
    assert judgement.better == better
    assert judgement.reason.startswith(reason)


def test_a_narrow_win_does_not_count_after_many_tries():
    eval_sets = finder(cat=range(56)), finder(cat=range(50))
    assert [judge(*eval_sets, earlier=earlier).better for earlier in (0, 30)] == [True, False]


def test_three_images_prove_nothing():
    assert not judge(finder(3, cat=range(3)), finder(3, cat=[])).better


def test_holm_steps_down_and_stops():
    assert holm({"a": 0.02, "b": 0.01, "c": 0.2}, 0.05) == ["b", "a"]
    assert holm({"a": 0.03, "b": 0.04}, 0.05) == []


@pytest.fixture
def champion(trained):
    return trained.store.root / "champions/d"


@pytest.mark.parametrize("size", [(640, 360), (200, 500)])
def test_onnx_and_pytorch_agree_on_an_oblong_image(champion, shapes, tmp_path, size):
    Image.open(shapes / "train/synthetic_0003.jpg").resize(size).save(tmp_path / "a.png")
    first, second = (
        Predictor(champion, engine=engine).predict(tmp_path / "a.png", min_score=0.05) for engine in ("torch", "onnx")
    )
    assert len(first) > 0
    assert first[["score", *XYXY]].to_numpy() == pytest.approx(second[["score", *XYXY]].to_numpy(), abs=0.01)
    assert (
        first[["class_name", "attributes", "rle"]].to_numpy().tolist()
        == second[["class_name", "attributes", "rle"]].to_numpy().tolist()
    )


def test_the_export_is_verified_and_carries_its_card(trained, champion):
    stages = ModelPipeline(trained, "grid")
    assert stages.export().facts.verified
    carried = onnxruntime.InferenceSession(champion / "model.onnx").get_modelmeta().custom_metadata_map["card"]
    card = json.loads((champion / "card.json").read_text())
    assert json.loads(carried) == card
    assert card["score_thresholds"] == stages.metrics().artifact.facts.score_thresholds
    assert (card["format"], card["image_size"], card["network"]["channels"]) == (2, 128, 64)
    assert not re.search("epochs|learning_rate|device", carried)


def test_the_manuals_onnx_example_finds_what_the_predictor_finds(champion, shapes, tmp_path, capsys):
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    [example] = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "onnxruntime" in code]
    shutil.copytree(champion, tmp_path / "data/store/champions/cells")
    shutil.copy(shapes / "train/synthetic_0003.jpg", tmp_path / "photo.jpg")
    exec(example, {})
    expected = Predictor(champion).predict("photo.jpg").class_name.tolist()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == expected != []


@pytest.mark.parametrize("kind", [thorough("grid"), "yolo_v1"])
def test_an_export_that_finds_nothing_gives_empty_rows(tmp_path, kind):
    detector = detector_class(kind)(card(kind, instances=kind == "grid"))
    detector.state_dict()["head.logits.bias" if kind == "grid" else "head.output.bias"].fill_(-20)
    detections = exported(detector, tmp_path)(np.zeros((3, 64, 64, 3), np.uint8))
    assert set(map(len, detections.outputs().values())) == {0}


def test_parity_fails_on_moved_boxes():
    dataset, found = labelled([("a", "cat", 0, 0, 50, 50)]), detected([("a", "cat", 0.9, 0, 0, 50, 50)])
    assert compare_engines(dataset, found, found, masks=False).passed
    assert not compare_engines(dataset, found, found.assign(x2=52.0), masks=False).passed
    assert not compare_engines(dataset, found, found.assign(score=0.5), masks=False).passed


def test_a_traced_graph_serves_any_weights(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (1, 64, 96, 3), np.uint8)
    for seed in (1, 2):
        torch.manual_seed(seed)
        detector = Grid(card(channels=16)).eval()
        torch.nn.init.zeros_(detector.head.logits.bias)
        served = exported(detector, tmp_path)(images)
        expected = torch_engine(detector, choose_hardware("cpu", "float32"))(images)
        assert served.score[:10] == pytest.approx(expected.score[:10], abs=1e-5)
