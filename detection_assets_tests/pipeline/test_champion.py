import shutil

import pandas as pd
import pytest

from detection_assets.evaluation.usefulness import by_uncertainty
from detection_assets.formats import demo
from detection_assets.pipeline import labelling, outputs
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.release import export
from detection_assets.state.registry import Registry
from detection_assets_tests.support import TINY, detected, run_all, run_data, write, write_project


@pytest.fixture(autouse=True)
def no_onnx(monkeypatch):
    """The export has tests of its own, and takes longer than these trainings."""
    monkeypatch.setattr(export, "trace_graph", lambda *_: "this test skips it")


@pytest.fixture
def project(tmp_path, trained, shapes):
    """A copy of the trained project, to be written again with changes."""
    shutil.copytree(trained.store.root, tmp_path / "store", symlinks=True)
    shutil.copytree(shapes, tmp_path / "data")
    own = trained.settings.model_dump(mode="json", exclude_defaults=True) | {"path": "data"}

    def written(**changes):
        data = write_project(tmp_path, **own | changes)
        data.files()
        return data

    return written


def test_a_crippled_challenger_is_rejected_once_and_its_report_says_so(project):
    data = project(models={"grid": TINY})
    champion = Registry(data.state).champion()
    [decision] = run_all(data)
    assert (decision.decision, decision.reason[:22]) == ("rejected", "not shown to be better")
    assert run_all(data) == []
    assert Registry(data.state).champion() == champion
    report = ModelPipeline(data, "grid").report()[1].read_text()
    assert "Not in service: rejected." in report
    assert f"Worse than grid {champion.version}" in report
    assert f"detection-assets diff d {champion.version[:8]} {decision.version[:8]}" in decision.reason


def test_floors_hold_back_a_first_model_until_they_change(tmp_path, shapes):
    def decisions(floor):
        return [
            each.decision
            for each in run_all(write_project(tmp_path, path=str(shapes), models={"m": TINY}, gate={"floors": [floor]}))
        ]

    assert decisions({"min": 0.9}) == ["rejected"]
    assert decisions({"min": 0.9}) == []
    assert decisions({"min": 0.9, "split": "test"}) == ["rejected"]
    assert decisions({"min": 0}) == ["promoted"]


def test_an_export_that_differs_from_pytorch_cannot_win(tmp_path, shapes, trained, monkeypatch):
    someone_elses = trained.store.root / "champions/d/model.onnx"
    monkeypatch.setattr(export, "trace_graph", lambda *_: None)
    monkeypatch.setattr(export, "write_onnx", lambda folder, graph: shutil.copy(someone_elses, folder))
    [decision] = run_all(write_project(tmp_path, path=str(shapes), models={"m": TINY}))
    assert (decision.decision, decision.reason) == ("rejected", "its ONNX export does not give PyTorch's detections")


@pytest.mark.thorough
def test_a_warm_start_needs_the_same_settings_and_no_leak(tmp_path, shapes):
    shutil.copytree(shapes, tmp_path / "data")

    def model(count, settings=TINY, **options):
        demo.generate(tmp_path / "data", count)
        data = write_project(tmp_path, path="data", models={"m": settings}, **options)
        run_data(data)
        return data, ModelPipeline(data, "m").model()

    data, first = model(60)
    run_all(data)
    warm = model(64)[1]
    assert warm.provenance.parent == first.version
    assert first.trained_on() < warm.trained_on()
    assert ModelPipeline(data, "m").model(force=True).provenance.parent is None
    assert model(64, TINY | {"seed": 1})[1].provenance.parent is None
    write(tmp_path / "splits.csv", f"image_id,split\n{data.dataset().split('train').images.image_id[0]},test\n")
    assert model(64, splits="splits.csv")[1].provenance.parent is None


def test_unlabelled_images_get_a_submission_and_fresh_suggestions(project, tmp_path):
    demo.generate(tmp_path / "new", count=3, seed=1)
    write(tmp_path / "new/stage1_sample_submission.csv", "id,predicted\nof_another_stage,\n")
    data = project(unlabelled="new/train")
    rows = pd.read_csv(outputs.submission(ModelPipeline(data, "grid"))[1])
    assert list(rows.columns) == ["ImageId", "EncodedPixels", "ClassId", "AttributesIds"]
    assert set(rows.ImageId) == {f"synthetic_000{number}" for number in range(3)}
    before = labelling.suggestions(data).table("predictions")
    demo.generate(tmp_path / "new", count=4, seed=1)
    write(tmp_path / "new/train/broken.jpg", "")
    after = labelling.suggestions(data)
    assert after.table("suggestions")["rank"].tolist() == [1, 2, 3, 4]
    assert after.table("predictions").score[: len(before)].tolist() == before.score.tolist()
    assert after.facts.unreadable == [str(tmp_path / "new/train/broken.jpg")]
    assert after.facts.images_predicted == 1


def test_images_with_scores_near_the_threshold_rank_first():
    found = detected([("sure", "cat", 0.99, 0, 0, 1, 1), ("unsure", "cat", 0.45, 0, 0, 1, 1)])
    ranked = by_uncertainty(pd.DataFrame({"image_id": ["empty", "sure", "unsure"]}), found, {"cat": 0.5})
    assert ranked.image_id.tolist() == ["unsure", "sure", "empty"]
