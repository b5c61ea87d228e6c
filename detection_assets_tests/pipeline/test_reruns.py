"""What runs again when something changes, and what is pruned."""

import shutil

import pandas as pd
import pytest

from detection_assets.formats import demo
from detection_assets.models.grid.settings import GridSettings
from detection_assets.models.kinds import kind_names, settings_class
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.pruning import prune
from detection_assets.pipeline.views import connect
from detection_assets.stages.training import Recipe
from detection_assets.store.fingerprints import fingerprint
from detection_assets_tests.support import TINY, run_data, run_model, write_project


@pytest.fixture
def data(tmp_path, shapes):
    shutil.copytree(shapes, tmp_path / "data")
    return write_project(tmp_path, path="data", models={"grid": TINY})


def rebuilt(data):
    return {
        name: artifact.facts for name, artifact in (run_data(data) | run_model(data)).items() if not artifact.reused
    }


def images_decoded(data):
    return data.copies(data.photos()).facts.images_decoded


def edit_a_label(data, split):
    image_id = data.dataset().split(split).images.image_id[0]
    labels = pd.read_csv(data.settings.path / "train.csv", dtype=str)
    row = labels.index[labels.ImageId == image_id][0]
    labels.loc[row, "EncodedPixels"] = labels.EncodedPixels[row].split(" ", 2)[2]
    labels.to_csv(data.settings.path / "train.csv", index=False)


def test_an_edit_reruns_just_what_depends_on_it(data):
    reading = ["files", "annotations", "masks", "splits", "audit"]
    assert list(rebuilt(data)) == [*reading, "targets", "model", "predictions", "metrics"]
    assert rebuilt(data) == {}
    copies = data.copies(data.photos())
    for split, stages in {
        "test": ["metrics"],
        "val": ["model", "predictions", "metrics"],
        "train": ["targets", "model", "predictions", "metrics"],
    }.items():
        edit_a_label(data, split)
        facts = rebuilt(data)
        assert list(facts) == reading + stages
        assert facts["masks"].images_opened == 0
        assert data.copies(data.photos()).key == copies.key
    assert facts["targets"].images_decoded == 0


def test_moving_and_renaming_the_photos_trains_nothing(data, tmp_path):
    rebuilt(data)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    for photo in moved.glob("train/*"):
        photo.rename(photo.with_stem(photo.stem[::-1]))
    labels = pd.read_csv(moved / "train.csv", dtype=str)
    labels.assign(ImageId=labels.ImageId.str[::-1]).to_csv(moved / "train.csv", index=False)
    assert not {"targets", "model"} & set(rebuilt(write_project(tmp_path, path="moved", models={"grid": TINY})))


def test_a_setting_that_changes_no_weight_reruns_nothing(data, tmp_path):
    rebuilt(data)
    for change in [
        {"device": "cpu"},
        {"devices": 2},
        {"warm_start": False},
        {"size": "small", "channels": 64},
        {"tile_overlap": 0.4},
        {"augment": ["colour", "flip", "zoom", "mosaic"], "seed": 0},
    ]:
        assert set(rebuilt(write_project(tmp_path, path="data", models={"grid": TINY | change}))) <= {"audit"}, change


def test_a_setting_that_a_later_release_adds_retrains_nothing(data, trainings):
    class Later(GridSettings):
        label_smoothing: float = 0

    first = ModelPipeline(data, "grid").model()
    assert ModelPipeline(data, "grid").model(Later(**TINY)).version == first.version
    assert ModelPipeline(data, "grid").model(Later(**TINY, label_smoothing=0.1)).version != first.version
    assert len(trainings) == 2


def test_a_kinds_defaults_change_only_with_its_revision():
    """A default is in no key, so whoever changes one raises `revision`. A new setting only changes these hashes."""
    pinned = {}
    for kind in kind_names():
        settings = settings_class(kind)(**{"checkpoint": "a/b"} if kind == "huggingface" else {})
        values = [Recipe.of(settings.sized(gpu=gpu)).values() for gpu in (False, True)]
        pinned[kind] = (settings.revision, fingerprint(values))
    assert pinned == {
        "grid": (1, "1bdb5855bfa73237"),
        "yolo_v1": (1, "21896d85bcca8cd0"),
        "mask_rcnn": (1, "51fbc39da0c3e5dc"),
        "huggingface": (2, "5306615ec22599ca"),
    }


def test_only_added_images_are_decoded(data):
    before = rebuilt(data)["splits"].train
    demo.generate(data.settings.path, count=66)
    facts = rebuilt(data)
    assert facts["masks"].images_opened == images_decoded(data) == 6
    assert facts["targets"].images_decoded == facts["splits"].train - before


def test_no_figure_is_computed_on_an_image_that_was_trained_on(data, tmp_path):
    rebuilt(data)
    moved = data.dataset().split("train").images.image_id[0]
    (tmp_path / "splits.csv").write_text(f"image_id,split\n{moved},test\n")
    data = write_project(tmp_path, path="data", splits="splits.csv", models={"grid": TINY})
    run_data(data)
    predicted = ModelPipeline(data, "grid").predictions().artifact.table("images").image_id
    assert set(data.dataset().split("val", "test").images.image_id) - set(predicted) == {moved}


def test_pruning_bounds_the_store_and_keeps_history(data):
    rebuilt(data)
    for _ in range(4):
        edit_a_label(data, "train")
        rebuilt(data)
        prune(data)
    for stage in ("masks", "grid/targets", "grid/weights", "grid/model"):
        assert sum(path.is_dir() for path in data.cache.home(stage).iterdir()) in (3, 4)  # the photos' first masks stay
    assert rebuilt(data) == {}
    assert connect(data.project).execute("SELECT count(DISTINCT version) FROM metric_history").fetchall() == [(5,)]
