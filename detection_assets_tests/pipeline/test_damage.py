"""Damage to the cache is mended by the next run. Damage to the state is named."""

import re
import shutil

import pytest

from detection_assets.errors import DamagedError
from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.serving import served
from detection_assets.state.registry import Registry
from detection_assets.training.checkpoints import Checkpoints
from detection_assets_tests.sequences import actions
from detection_assets_tests.sequences.episodes import answers, run, run_job
from detection_assets_tests.support import Killed, stages_for, thorough, write

HARMS = {
    "cut": lambda path: write(path, path.read_bytes()[: path.stat().st_size // 2]),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", ["cut", thorough("missing")])
@pytest.mark.parametrize(
    "pattern",
    ["cache/d/*/*", "cache/d/shards*/*/*/*", "artifacts/**/*.parquet", "artifacts/**/*.npy", "artifacts/**/*.json",
     "artifacts/**/*.safetensors", "artifacts/**/*.onnx", "artifacts/**/CURRENT", "detection-store.json"],
)  # fmt: skip
def test_a_damaged_cache_is_made_again(world, pattern, harm):
    before = answers(world.pipeline())
    files = [path for path in world.store.glob(pattern) if path.is_file()]
    assert files
    for path in files:
        HARMS[harm](path)
    assert answers(run(world)) == before
    assert len(world.machine.trainings) == 1  # the release has the weights
    run(world, force=True)


def test_a_step_that_is_selected_alone_mends_its_parents(world):
    before = answers(world.pipeline())
    for path in world.store.glob("artifacts/d/**/*.parquet"):
        HARMS["cut"](path)
    assert ModelPipeline(world.pipeline(), "a").metrics().artifact.table("metrics").size
    assert answers(run(world)) == before


def test_a_damaged_checkpoint_starts_the_training_again(tmp_path, shapes, monkeypatch):
    unbroken = stages_for(tmp_path / "a", shapes, epochs=2).model()
    stages = stages_for(tmp_path / "b", shapes, epochs=2)
    save = Checkpoints.save

    def save_half_and_die(self, *state):
        save(self, *state)
        HARMS["cut"](self.path)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Checkpoints, "save", save_half_and_die)
        stages.model()
    assert stages.model().version == unbroken.version


@pytest.mark.parametrize("name", ["weights.safetensors", "model.onnx", "card.json", "manifest.json"])
def test_a_damaged_release_is_noticed_by_the_next_run_and_copied_again(world, name):
    path = world.store / "champions/d" / name
    intact = path.read_bytes()
    HARMS["cut"](path)
    run(world)
    assert path.read_bytes() == intact


def test_a_damaged_release_without_a_copy_fails_the_run_until_it_is_rolled_back(world):
    world.entry["models"] = {"b": {"image_size": 64, "seed": 1, "warm_start": False}}
    world.save()
    shutil.rmtree(world.store / "artifacts")
    HARMS["cut"](world.store / "champions/d/weights.safetensors")
    assert "weights.safetensors is damaged. Restore" in run_job(world.pipeline())
    with pytest.raises(DamagedError, match="rollback d"):
        served(world.pipeline())
    registry = Registry(world.pipeline().state)
    assert registry.rollback() is None
    assert not registry.link.exists()
    run(world)
    assert registry.champion().model == "b"


@pytest.mark.parametrize("pattern", ["splits-*", "releases.parquet", "class_ids.json", "trainings/*/*", "signatures/*"])
def test_damaged_state_is_named(world, pattern):
    [path] = (world.store / "state/d").glob(pattern)
    HARMS["cut"](path)
    if pattern == "signatures/*":
        actions.add_photos(world)
        world.save()
    assert f"{path.name} is damaged, and cannot be made again. Restore it from a backup" in run_job(world.pipeline())


@pytest.mark.parametrize("name", ["weights.safetensors", "model.onnx"])
def test_a_damaged_copy_of_a_bundle_is_named(tmp_path, trained, name):
    shutil.copytree(trained.store.root / "champions/d", tmp_path / "copy")
    HARMS["cut"](tmp_path / "copy" / name)
    with pytest.raises(DamagedError, match=f"{name} cannot be loaded"):
        Predictor(tmp_path / "copy", engine="onnx" if name == "model.onnx" else "torch")


@pytest.mark.parametrize("pattern", ["splits-*", "releases.parquet"])
def test_missing_state_is_not_taken_for_a_fresh_start(world, pattern):
    next((world.store / "state/d").glob(pattern)).unlink()
    assert re.search("is missing.*Restore it from a backup", run_job(world.pipeline()))
