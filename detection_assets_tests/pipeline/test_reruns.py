"""What runs again when something changes, and what is pruned."""

import shutil

import pandas as pd
import pytest

from detection_assets.formats import demo
from detection_assets.pipeline.model import ModelStages
from detection_assets.pipeline.pruning import prune
from detection_assets.store.views import connect
from detection_assets_tests.support import TINY, run_data, run_model, write_project


@pytest.fixture
def data(tmp_path, shapes):
    shutil.copytree(shapes, tmp_path / "data")
    return write_project(tmp_path, path="data", models={"grid": TINY})


def rebuilt(data):
    return [name for name, artifact in (run_data(data) | run_model(data)).items() if not artifact.reused]


def edit_a_label(data, split):
    image_id = data.dataset().split(split).images.image_id[0]
    labels = pd.read_csv(data.settings.path / "train.csv", dtype=str)
    row = labels.index[labels.ImageId == image_id][0]
    labels.loc[row, "EncodedPixels"] = labels.EncodedPixels[row].split(" ", 2)[2]
    labels.to_csv(data.settings.path / "train.csv", index=False)


def test_an_edit_reruns_just_what_depends_on_it(data):
    reading = ["files", "annotations", "masks", "splits", "audit"]
    assert rebuilt(data) == [*reading, "targets", "model", "predictions", "metrics"]
    assert rebuilt(data) == []
    for split, stages in {
        "test": ["metrics"],
        "val": ["model", "predictions", "metrics"],
        "train": ["targets", "model", "predictions", "metrics"],
    }.items():
        edit_a_label(data, split)
        assert rebuilt(data) == reading + stages
        assert data.current("masks").facts["images_opened"] == data.current("splits").facts["images_decoded"] == 0
    assert data.current("grid/targets").facts["images_decoded"] == 0


def test_moving_the_data_trains_nothing(data, tmp_path):
    rebuilt(data)
    (tmp_path / "data").rename(tmp_path / "moved")
    assert "model" not in rebuilt(write_project(tmp_path, path="moved", models={"grid": TINY}))


def test_only_added_images_are_decoded(data):
    rebuilt(data)
    before = data.current("splits").facts["train"]
    demo.generate(data.settings.path, count=66)
    rebuilt(data)
    splits = data.current("splits").facts
    assert data.current("masks").facts["images_opened"] == splits["images_decoded"] == 6
    assert data.current("grid/targets").facts["images_decoded"] == splits["train"] - before


def test_no_figure_is_computed_on_an_image_that_was_trained_on(data, tmp_path):
    rebuilt(data)
    moved = data.dataset().split("train").images.image_id[0]
    (tmp_path / "splits.csv").write_text(f"image_id,split\n{moved},test\n")
    data = write_project(tmp_path, path="data", splits="splits.csv", models={"grid": TINY})
    run_data(data)
    predicted = ModelStages(data, "grid").predictions().table("images").image_id
    assert set(data.dataset().split("val", "test").images.image_id) - set(predicted) == {moved}


def test_pruning_bounds_the_store_and_keeps_history(data):
    rebuilt(data)
    for _ in range(4):
        edit_a_label(data, "train")
        rebuilt(data)
        prune(data)
    for stage in ("masks", "grid/targets", "grid/model"):
        assert sum(path.is_dir() for path in data.store.home(f"d/{stage}").iterdir()) == 3
    assert rebuilt(data) == []
    assert connect(data.store, {"d": ["grid"]}).execute(
        "SELECT count(DISTINCT version) FROM metric_history"
    ).fetchall() == [(5,)]
