import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import detection_assets as da
from detection_assets.evaluation.scoring import look_up
from detection_assets.state.registry import Registry
from detection_assets_tests.support import TINY, detected, pixels, voc_image, voc_object


def test_importing_every_name_changes_nothing_in_the_process():
    script = """
import gc, logging, os, signal, sys, warnings
import numpy, pandas, ruamel.yaml, scipy.ndimage, scipy.sparse  # which add filters for their own warnings
def state():
    root = logging.getLogger()
    return [dict(os.environ), gc.get_threshold(), root.level, root.handlers[:], warnings.filters[:], sys.path[:],
            signal.getsignal(signal.SIGINT), sys.excepthook]
before = state()
from detection_assets import *
import detection_assets
assert all(getattr(detection_assets, name).__doc__ for name in detection_assets.__all__)
assert state() == before
assert not {"torch", "dagster"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_train_fills_the_store_once_and_returns_the_measured_model(shapes, tmp_path, trainings):
    torch.manual_seed(5)
    state = torch.get_rng_state()
    settings = TINY | {"output": "out", "name": "cells", "rename_classes": {"star": "sun"}, "masks": False}
    model = da.train(shapes, **settings)
    assert torch.equal(torch.get_rng_state(), state)
    assert "sun" in model.card.classes
    assert model.version in model.report.read_text()
    assert da.train(shapes, **settings).version == model.version
    assert len(trainings) == 1
    champion = da.load("out/champions/cells")
    exported = da.load(model.export("bundle"))
    assert (champion.report, exported.report) == (model.report, None)
    for other in (champion, exported):
        assert other.version == model.version
        assert other.metrics.value.tolist() == pytest.approx(model.metrics.value.tolist(), nan_ok=True)
        assert other.metrics.class_name.equals(model.metrics.class_name)


def test_train_names_a_mistyped_setting_and_a_failed_audit(shapes, tmp_path):
    with pytest.raises(da.UserError, match="did you mean `epochs`"):
        da.train(shapes, epoch=3)
    voc_image(tmp_path / "one", "a")
    with pytest.raises(da.UserError, match=r"one failed its audit.*profile\.html"):
        da.train("one")


def test_train_in_a_projects_store_keeps_to_its_gate_and_its_data(world, tmp_path, monkeypatch):
    world.entry["gate"] = {"floors": [{"min": 1}]}
    world.save()
    monkeypatch.chdir(world.root)
    model = da.train("data", output="store", name="d", image_size=96)
    last = Registry(world.pipeline().state).releases()[-1]
    assert (last.version, last.decision, bool(last.floors)) == (model.version, "rejected", True)
    with pytest.raises(da.UserError, match="keeps d in this store, with another `path`"):
        da.train("new", output="store", name="d")


def test_read_and_score_by_hand(tmp_path):
    voc_image(tmp_path / "data", "a", voc_object() + voc_object(box=(21, 1, 30, 10)) + voc_object(box=(5, 5, 5, 5)))
    labels = da.read(shutil.make_archive("data", "zip", "data"), rename_classes={"cat": "lion"})
    assert (labels.classes, len(labels.instances), labels.problems.action.tolist()) == (["lion"], 2, ["dropped"])
    assert Path(labels.images.path[0]).is_file()
    one_of_two = detected([("a", "lion", 0.9, 0, 0, 10, 10)])
    assert look_up(da.score(labels, one_of_two, metric="voc12_ap", iou=0.5), "voc12_ap") == 0.5
    with pytest.raises(da.UserError, match="no column `score`"):
        da.score(labels, one_of_two.drop(columns="score"))
    with pytest.raises(da.UserError, match="names the class 'lion'"):
        da.score("data", one_of_two)


def test_scoring_a_models_table_gives_the_pipelines_ap(trained):
    model = da.load(trained.store.root / "champions/d")
    test = trained.dataset().split("test")
    scored = da.score(test, model.predict(test.images.path, min_score=0))
    for metric in ("coco_box_ap", "coco_mask_ap"):
        assert look_up(scored, metric) == pytest.approx(
            look_up(model.metrics.query("split == 'test'"), metric), abs=0.005
        )


def test_results_convert_to_supervision(trained, shapes):
    model = da.load(trained.store.root / "champions/d")
    found = model.predict(shapes / "train/synthetic_0003.jpg", min_score=0.02)
    converted = da.to_supervision(found)
    ids = trained.dataset().class_ids
    assert converted.class_id.tolist() == [ids[name] for name in converted["class_name"]]
    assert converted.xyxy[0].tolist() == pytest.approx(found[["x1", "y1", "x2", "y2"]].iloc[0].tolist())
    assert (converted.mask[0] == pixels(found.rle[0], found.image_height[0], found.image_width[0])).all()
    assert len(da.to_supervision(found[:0])) == 0
    with pytest.raises(da.UserError, match="of 2 images"):
        da.to_supervision(model.predict(sorted(shapes.glob("train/*.jpg"))[:2], min_score=0))
