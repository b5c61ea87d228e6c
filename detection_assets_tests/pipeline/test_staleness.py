"""A used store gives what a fresh one would, whatever changed and whenever."""

import errno
import json
import os
import shutil
from unittest import mock

import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from detection_assets.errors import TransientError, UserError
from detection_assets.formats import demo
from detection_assets.pipeline import outputs
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.stages.reports import WriteReport
from detection_assets.state.registry import Registry
from detection_assets.store.stage import Facts
from detection_assets_tests.sequences import actions
from detection_assets_tests.sequences.episodes import run
from detection_assets_tests.support import (
    TINY,
    run_all,
    run_data,
    stages_for,
    voc_image,
    voc_object,
    write_project,
)


def champion_card(world):
    return json.loads((world.store / f"champions/{world.name}/card.json").read_text())


def test_precision_target_reaches_the_champion_without_training(tmp_path, trained, trainings):
    shutil.copytree(trained.store.root, tmp_path / "store", symlinks=True)
    entry = trained.settings.model_dump(mode="json", exclude_defaults=True)
    before = json.loads((tmp_path / "store/champions/d/card.json").read_text())["score_thresholds"]
    data = write_project(tmp_path, **entry, precision_target=0.05)
    [decision] = run_all(data)
    assert (decision.decision, decision.reason) == ("updated", "its thresholds were chosen again, for precision 0.05")
    card = json.loads((tmp_path / "store/champions/d/card.json").read_text())
    assert card["score_thresholds"] != before
    assert card["score_thresholds"] == pytest.approx(
        ModelPipeline(data, "grid").metrics().artifact.facts.score_thresholds, abs=1e-4
    )
    session = onnxruntime.InferenceSession(tmp_path / "store/champions/d/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["card"]) == card
    assert (run_all(data), trainings) == ([], [])


def test_precision_target_reaches_a_champion_that_is_no_longer_among_the_models(world):
    before = champion_card(world)
    world.entry |= {"models": {"b": {"image_size": 64, "masks": False}}, "precision_target": 1.0}
    assert Registry(run(world).state).champion().model == "a"
    assert champion_card(world)["score_thresholds"] != before["score_thresholds"]
    del world.entry["precision_target"]
    run(world)
    assert champion_card(world) == before


def test_renumbered_categories_reach_the_card_and_the_submission_without_training(world):
    world.class_ids = {"red": 40, "green": 7}
    run(world)
    assert champion_card(world)["class_ids"] == {"red": 40, "green": 7}
    written = pd.read_csv(world.store / "submissions/d/a.csv", dtype=str).ClassId
    assert len(written) > 0
    assert set(written) <= {"40_5", "7_5"}
    assert len(world.machine.trainings) == 1


def test_a_label_file_that_changes_after_its_listing_is_not_stored_under_its_old_hash(tmp_path):
    labels = voc_image(tmp_path / "data", "a", voc_object("cat"))
    data = write_project(tmp_path, path="data")
    data.files()
    voc_image(tmp_path / "data", "a", voc_object("dog"))
    with pytest.raises(TransientError, match=f"{labels} has changed since it was listed"):
        data.annotations()
    voc_image(tmp_path / "data", "a", voc_object("cat"))
    assert run_data(data)["masks"].table("instances").class_name.tolist() == ["cat"]


@pytest.mark.parametrize("fault", ["changed", "absent"])
@pytest.mark.parametrize(
    ("done", "step"),
    [
        ("annotations", "masks"),
        ("masks", "splits"),
        ("audit", "profile"),
        ("audit", "targets"),
        ("model", "predictions"),
    ],
)
def test_a_photo_that_is_changed_or_absent_for_a_moment_leaves_no_trace(tmp_path, shapes, done, step, fault):
    def take(name):
        return getattr(data if hasattr(data, name) else ModelPipeline(data, "m"), name)()

    shutil.copytree(shapes, tmp_path / "data")
    data = write_project(tmp_path, path="data", models={"m": TINY})
    data.files()
    take(done)
    (tmp_path / "data/train").rename(tmp_path / "away")
    if fault == "changed":
        demo.generate(tmp_path / "other", count=60, seed=1)
        (tmp_path / "other/train").rename(tmp_path / "data/train")
    with pytest.raises(TransientError, match=r"synthetic_\d+.jpg (has changed since|cannot be read: No such file)"):
        take(step)
    shutil.rmtree(tmp_path / "data/train", ignore_errors=True)
    (tmp_path / "away").rename(tmp_path / "data/train")
    take(step)
    assert len(data.dataset().split("train", "val", "test").images) == 60
    assert data.splits().splits.table("problems").empty


def test_a_read_error_is_not_recorded_as_a_fault_of_the_labels(tmp_path):
    labels = voc_image(tmp_path / "data", "a")
    data = write_project(tmp_path, path="data")
    data.files()
    system = mock.Mock(
        wraps=os, O_RDONLY=os.O_RDONLY, read=mock.Mock(side_effect=OSError(errno.EIO, "Input/output error"))
    )
    failing = mock.patch("detection_assets.datasets.text.os", system)
    with failing, pytest.raises(TransientError, match=f"{labels} cannot be read: Input/output error"):
        data.annotations()
    assert data.masks().facts.objects == 1


@pytest.mark.thorough
def test_the_onnx_graph_follows_grid_size(tmp_path, shapes):
    for grid_size in (2, 3):
        stages = stages_for(tmp_path, shapes, kind="yolo_v1", grid_size=grid_size)
        stages.model()
        export = stages.export()
        assert (export.facts.served_by, export.facts.verified, export.reused) == ("ONNX", True, False)
    assert len(list(stages.dataset.cache.home("m/graph").glob("*/graph.onnx"))) == 2


def test_retraining_on_other_data_reuses_the_traced_graph(world):
    actions.edit_a_train_label(world)
    assert len(list(run(world).cache.home("a/graph").glob("*/graph.onnx"))) == 1
    assert len(world.machine.trainings) == 2


def test_a_replaced_weights_file_is_started_from_in_place_of_the_champion(tmp_path, shapes, monkeypatch):
    monkeypatch.setattr("detection_assets.release.export.trace_graph", lambda *_: "this test skips it")

    def frozen_layer(seed):
        torch.manual_seed(seed)
        weights = timm.create_model("test_resnet").state_dict()
        save_file(weights, tmp_path / "w.safetensors")
        stages = stages_for(tmp_path, shapes, pretrained=True, weights="w.safetensors")
        run_all(stages.dataset)
        return weights["layer1.0.conv1.weight"], stages.current_model()

    frozen_layer(0)
    given, model = frozen_layer(1)
    assert model.provenance.parent is None
    assert torch.equal(load_file(model.folder / "weights.safetensors")["backbone.body.layer1.0.conv1.weight"], given)


def test_a_report_names_a_champion_that_was_promoted_after_it(world):
    shutil.rmtree(world.store)
    world.entry["models"]["b"] = {"image_size": 64, "seed": 1}
    champion = Registry(run(world).state).champion()
    other = {"a": "b", "b": "a"}[champion.model]
    report = (world.store / f"reports/d/{other}.html").read_text()
    assert f"{champion.model} {champion.version} on val" in report


def test_a_step_that_is_selected_alone_follows_the_settings(world):
    world.entry["rename_classes"] = {"red": "crimson"}
    world.save()
    assert ModelPipeline(world.pipeline(), "a").model().card.classes == ["green", "crimson"]


def test_a_model_without_masks_leaves_no_older_submission(world):
    world.entry["models"]["a"]["masks"] = False
    run(world)
    assert not (world.store / "submissions/d/a.csv").exists()


def test_a_submission_of_a_class_that_has_gone_asks_for_the_model(world):
    world.entry["rename_classes"] = {"red": "crimson"}
    world.save()
    with pytest.raises(UserError, match="predicts 'red', which the labels no longer have"):
        outputs.submission(ModelPipeline(world.pipeline(), "a"))


def test_a_report_that_is_being_written_during_a_promotion_names_the_champion(world):
    shutil.rmtree(world.store)
    world.entry["models"]["b"] = {"image_size": 64, "seed": 1}
    world.save()
    a, b = (ModelPipeline(world.pipeline(), name) for name in "ab")
    a.model(), b.model(), a.export()
    write_report = WriteReport.run

    def overtaken(stage, work) -> Facts:
        if stage.title == "d / b" and not stage.rival:
            promote_best(b.dataset)
        return write_report(stage, work)

    with mock.patch.object(WriteReport, "run", overtaken):
        assert f"a {a.current_model().version} on val" in b.report()[1].read_text()
