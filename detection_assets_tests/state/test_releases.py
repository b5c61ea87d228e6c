"""Versions, promotions and rollbacks, with stand-ins for training."""

import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest

from detection_assets.errors import UserError
from detection_assets.pipeline.baseline import measure_baselines
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.release.judge import Judgement
from detection_assets.state.registry import Registry
from detection_assets_tests.sequences import actions, stand_ins
from detection_assets_tests.sequences.episodes import run, run_job
from detection_assets_tests.support import Killed, write


@pytest.fixture
def judge():
    """Every challenger that gets as far as a comparison wins it, until a test says otherwise."""
    with mock.patch("detection_assets.pipeline.champion.judge", return_value=Judgement(True, 1, "better")) as judge:
        yield judge


def challenge(world, seed, **settings):
    """Train another version, and return the decision on it."""
    world.entry["models"]["a"] |= {"seed": seed, **settings}
    return Registry(run(world).state).releases()[-1]


def in_service(world):
    return json.loads((world.store / "champions/d/provenance.json").read_text())["version"]


def test_a_restored_backup_trains_nothing_and_changes_no_history(world, judge):
    actions.add_photos(world)
    run(world)
    version = in_service(world)
    history = {path: path.read_bytes() for path in world.store.glob("history/d/a/*")}
    actions.restore_the_backup_alone(world)
    assert ModelPipeline(run(world), "a").current_model().version == in_service(world) == version
    assert {path: path.read_bytes() for path in world.store.glob("history/d/a/*")} == history
    assert [bool(job.parent) for job in world.machine.trainings] == [False, True]


def test_other_weights_from_the_same_inputs_are_another_version(world, judge, monkeypatch):
    judge.return_value = Judgement(False, 0, "no better")
    first = challenge(world, 1).version
    actions.restore_the_backup_alone(world)
    digest = stand_ins.digest
    monkeypatch.setattr(stand_ins, "digest", lambda *values: digest("on another clock", *values))
    second = challenge(world, 1).version
    assert first != second
    assert {first, second} <= {path.stem for path in world.store.glob("history/d/a/*.parquet")}


def test_a_warm_starts_parent_is_part_of_its_version(world):
    actions.add_photos(world)
    warm = ModelPipeline(run(world), "a").current_model()
    world.entry["models"]["a"]["warm_start"] = False
    cold = ModelPipeline(run(world), "a").current_model()
    assert (warm.provenance.warm_started, cold.provenance.warm_started) == (True, False)
    assert warm.version != cold.version


def test_a_promoted_versions_report_compares_it_with_the_one_that_it_replaced(world, judge):
    first = in_service(world)
    challenge(world, 1)
    assert f"a {first} on val" in (world.store / "reports/d/a.html").read_text()


def test_a_promotion_or_a_rollback_alone_trains_nothing(world, judge):
    actions.add_photos(world)
    run(world), run(world)
    Registry(world.pipeline().state).rollback()
    run(world)
    assert len(world.machine.trainings) == 2


def test_a_renamed_model_finds_its_release(world):
    world.entry["models"] = {"renamed": world.entry["models"]["a"]}
    assert len(Registry(run(world).state).releases()) == len(world.machine.trainings) == 1


def test_other_hardware_trains_nothing_and_a_lost_cache_repeats_the_size(world, judge):
    judge.return_value = Judgement(False, 0, "no better")
    version = challenge(world, 1).version
    world.machine.gpu = True
    actions.restore_the_backup_alone(world)
    assert ModelPipeline(run(world), "a").current_model().version == version
    assert [job.settings.size for job in world.machine.trainings] == ["small"] * 3


def test_every_champion_keeps_its_report(world, judge):
    versions = [in_service(world), *(challenge(world, seed).version for seed in range(1, 6))]
    for version in versions:
        assert f'"Model version": "{version}"' in (world.store / f"history/d/a/{version}.html").read_text()


def test_rollback_walks_back_through_the_champions(world, judge):
    versions = [in_service(world), challenge(world, 1).version, challenge(world, 2).version]
    world.entry["precision_target"] = 1.0  # an update is no step to walk back through
    registry = Registry(run(world).state)
    assert (registry.releases()[-1].decision, in_service(world)) == ("updated", versions[2])
    assert [registry.rollback().version for _ in range(2)] == [versions[1], versions[0]]
    with pytest.raises(UserError, match="no earlier champion"):
        registry.rollback()
    run(world)
    assert in_service(world) == versions[0]


@pytest.mark.parametrize("unzipped_as", ["folder", "file", "nothing"])
def test_a_promotion_goes_into_service_after_the_link_was_zipped(world, judge, unzipped_as):
    link = world.store / "champions/d"
    bundle = link.resolve()
    link.unlink()
    if unzipped_as == "folder":
        shutil.copytree(bundle, link)
    elif unzipped_as == "file":
        write(link, f"../releases/d/{bundle.name}")
    assert challenge(world, 1).version == in_service(world)
    assert link.is_symlink()


@pytest.mark.parametrize("gate", [{"floors": [{"min": 1, "split": "test"}]}, {"baseline": "baseline.json"}], ids=str)
def test_a_model_whose_gate_fails_is_promoted_only_once_it_passes(world, judge, gate):
    val_split = ModelPipeline(world.pipeline(), "a").metrics().artifact.facts.val_split
    write(world.root / "baseline.json", json.dumps({"d/a": {"val_split": val_split, "metrics": {"coco_box_ap": 1}}}))
    world.entry["gate"] = gate
    decision = challenge(world, 1)
    assert (decision.decision, judge.called) == ("rejected", False)
    assert "under its floor" in decision.reason
    del world.entry["gate"]
    assert challenge(world, 1).decision == "promoted"


def test_a_box_only_model_never_replaces_a_mask_champion_even_if_a_val_label_lacks_its_mask(world, judge):
    image_id = world.photos.index(world.photo_in("val")) + 1
    world.entry["models"]["a"]["masks"] = False
    world.save()
    labels = json.loads((world.root / "data/labels.json").read_text())
    del next(label for label in labels["annotations"] if label["image_id"] == image_id)["segmentation"]
    write(world.root / "data/labels.json", json.dumps(labels))
    assert run_job(world.pipeline()) is None
    decision = Registry(world.pipeline().state).releases()[-1]
    assert decision.decision == "rejected"
    assert decision.reason.startswith("it has no masks, which the champion's users get")


def test_only_the_challengers_that_a_champion_has_seen_off_count(world, judge):
    def earlier(seed, wins):
        judge.return_value = Judgement(wins, 0, "so it was")
        challenge(world, seed)
        return judge.call_args.kwargs["earlier"]

    assert [earlier(1, False), earlier(2, True), earlier(3, False)] == [0, 1, 0]
    Registry(world.pipeline().state).rollback()
    assert earlier(4, False) == 1


def test_the_baseline_of_a_warm_start_passes_in_the_store_and_on_an_empty_runner(world, request):
    def engine(card, folder, *options):
        """A warm start finds every object, and a cold one only the red ones."""
        warm = json.loads((folder / "provenance.json").read_text())["warm_started"]
        find = stand_ins.load_engine(card, folder, *options)
        return lambda images, floors: find(images if warm else images * np.array([1, 0, 0], np.uint8), floors)

    patch = mock.patch("detection_assets.inference.predictor.load_engine", engine)
    patch.start()
    request.addfinalizer(patch.stop)  # before the stand-ins go
    actions.add_photos(world)
    world.entry |= {"gate": {"baseline": "baseline.json", "max_drop": 0}, "splits": "splits.csv"}
    write(world.root / "splits.csv", "image_id,split\n")
    dataset = run(world)
    baseline = measure_baselines(dataset)["d/a"]
    assert baseline.metrics["coco_box_ap"] < baseline.with_history["coco_box_ap"] - 0.05
    write(world.root / "baseline.json", json.dumps({"d/a": baseline.model_dump()}))
    dataset.dataset().images[["image_id", "split"]].to_csv(world.root / "splits.csv", index=False)

    def verdicts():
        pipeline = ModelPipeline(run(world), "a")
        return [verdict.passed for verdict in pipeline.gate(pipeline.metrics())]

    assert verdicts() == [True, True]
    shutil.rmtree(world.store)
    assert verdicts() == [True, True]


def test_the_baseline_of_a_gpus_preset_also_has_that_of_a_runner_without_one(world):
    shutil.rmtree(world.store)
    world.machine.gpu = True
    world.entry["gate"] = {"baseline": "baseline.json"}
    assert measure_baselines(run(world))["d/a"].with_history
    assert [job.settings.size for job in world.machine.trainings[1:]] == ["medium", "small"]


def test_a_promotion_is_in_service_even_if_the_step_then_fails(world, judge):
    with mock.patch("detection_assets.pipeline.champion._update_champion", side_effect=Killed), pytest.raises(Killed):
        challenge(world, 1)
    assert Registry(world.pipeline().state).lineage()[1].version == in_service(world)


def decisions(world):
    return [(row.model, row.decision, row.reason) for row in Registry(run(world).state).releases()]


def test_a_slow_model_is_held_back_until_the_limit_is_raised(world, judge):
    world.entry["max_latency_ms"] = 80
    held_back = challenge(world, 1, image_size=96)
    assert held_back.decision == "rejected"
    assert re.match(r"it takes 96\.\d ms an image, and `max_latency_ms` is 80", held_back.reason)
    assert len(decisions(world)) == 2
    world.entry["max_latency_ms"] = 100
    run(world)
    assert in_service(world) == held_back.version


def test_a_champion_that_is_too_slow_gives_way_to_a_model_that_had_lost_to_it(world, judge):
    slow = challenge(world, 1, image_size=96).version
    judge.return_value = Judgement(False, 0, "no better")
    world.entry["models"] |= {"b": {"image_size": 64, "seed": 2}, "boxes": {"image_size": 32, "masks": False}}
    before = len(decisions(world))
    world.entry["max_latency_ms"] = 50
    assert [row[:2] for row in decisions(world)[before:]] == [("b", "rejected"), ("boxes", "rejected")]
    assert in_service(world) == slow
    world.entry["max_latency_ms"] = 80
    [(model, decision, reason)] = decisions(world)[before + 2 :]
    assert (model, decision) == ("b", "promoted")
    assert reason.startswith("the champion is too slow, and no floors are set")
    assert len(decisions(world)) == before + 3
