"""`status`, `promote` and versions' names, with stand-ins for training."""

from unittest import mock

import pytest

from detection_assets.errors import UserError
from detection_assets.pipeline.champion import promote
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.serving import served
from detection_assets.pipeline.status import status
from detection_assets.release.judge import Judgement
from detection_assets.state.registry import Registry
from detection_assets_tests.sequences import actions
from detection_assets_tests.sequences.episodes import run


@pytest.fixture(autouse=True)
def judge():
    with mock.patch("detection_assets.pipeline.champion.judge", return_value=Judgement(False, 0, "no better")) as judge:
        yield judge


def another_version(world, seed):
    world.entry["models"]["a"]["seed"] = seed
    return ModelPipeline(run(world), "a").current_model().version


def in_service(world):
    return status(world.pipeline()).champion.version


def promoted(world, name):
    return promote(world.pipeline(), served(world.pipeline(), name))


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        (lambda world: None, []),
        (actions.add_photos, ["files"]),
        (lambda world: world.entry.update(rename_classes={"red": "crimson"}), ["masks"]),
        (lambda world: world.entry.update(split_seed=3), ["splits"]),
        (lambda world: world.entry["models"]["a"].update(seed=3), ["a/model"]),
        (lambda world: world.entry["models"]["a"].update(tta=True), ["a/model"]),
        (lambda world: world.entry["models"]["a"].update(device="cpu"), []),
        (lambda world: world.entry.update(precision_target=0.9), ["a/metrics"]),
    ],
)
def test_status_names_what_a_run_would_do_and_does_none_of_it(world, change, stale):
    def stored():
        files = [path for area in ("state", "artifacts", "history") for path in (world.store / area).rglob("[!.]*")]
        return {path: path.read_bytes() for path in files if path.is_file()}

    change(world)
    world.save()
    before = stored()
    assert [each.asset for each in status(world.pipeline()).stale] == stale
    assert stored() == before
    assert status(run(world)).stale == []


def test_status_sees_a_training_while_it_runs(world):
    from detection_assets.training import recipe

    seen = []
    fit = recipe.fit
    with (
        mock.patch.object(recipe, "fit", lambda *given: seen.append(status(world.pipeline()).running) or fit(*given)),
        world.pipeline().state.locked("run"),
    ):
        another_version(world, 1)
    assert [*seen, status(world.pipeline()).running] == ["training a, in epoch 1", None]


def test_a_rejection_is_overridden_and_a_rollback_undone_and_runs_leave_both(world):
    first = in_service(world)
    second = another_version(world, 1)
    assert "although it was rejected: no better" in promoted(world, "a").reason
    assert promoted(world, second) is None
    assert status(run(world)).champion.version == second
    Registry(world.pipeline().state).rollback()
    restored = status(run(world))
    assert (restored.champion.version, restored.champion.decision) == (first, "restored")
    assert [each.version for each in restored.former_champions] == [second]
    promoted(world, second)
    decisions = [(row.decision, row.version) for row in Registry(run(world).state).releases()[1:]]
    assert decisions == [(each, second) for each in ("rejected", "promoted", "rolled_back", "promoted")]


def test_an_earlier_rejected_version_gets_its_report_and_leaves_the_current_one_alone(world):
    world.entry["gate"] = {"floors": [{"min": 1, "split": "test"}]}
    earlier = another_version(world, 1)
    current = another_version(world, 2)
    promoted(world, earlier)
    after = status(world.pipeline())
    assert (after.champion.version, after.models[0].version, after.stale) == (earlier, current, [])
    assert earlier in after.champion.report.read_text()
    assert status(run(world)).champion.version == earlier


def test_a_version_that_is_too_slow_is_not_promoted(world):
    world.entry["max_latency_ms"] = 80
    world.entry["models"]["a"]["image_size"] = 96
    with pytest.raises(UserError, match=r"`max_latency_ms` is 80\. Raise that limit"):
        promoted(world, another_version(world, 1))


def test_every_printed_name_of_a_version_finds_it(world):
    first = in_service(world)
    second = another_version(world, 1)
    another_version(world, 2)
    data = world.pipeline()
    for version in (first, second):
        for name in (version, version[:6].upper(), f"a {version}", f"d/a {version}", f"a-{version}"):
            assert served(data, name).version == version
    assert served(data, Registry(data.state).champion().bundle).version == served(data, "champion").version == first
    assert served(data, second).calibration.score_thresholds.keys() == {"red", "green"}
    with pytest.raises(UserError, match="no model or version 'b'"):
        served(data, "b")
    for seed in range(3, 6):
        another_version(world, seed)
    with pytest.raises(UserError, match="have been pruned"):
        served(world.pipeline(), second)
