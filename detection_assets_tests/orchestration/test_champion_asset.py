"""What the pages and Dagster say of service, with stand-ins for training."""

import json
from unittest import mock

import dagster as dg
import pytest

from detection_assets.commands import releases, status
from detection_assets.orchestration.project_defs import build_defs
from detection_assets.release.judge import Judgement
from detection_assets.state.registry import Registry
from detection_assets_tests.sequences.episodes import run

CHAMPION = dg.AssetKey(["d", "champion"])


@pytest.fixture(autouse=True)
def every_challenger_wins(world, monkeypatch):
    monkeypatch.setenv("DETECTION_PROJECT", str(world.root / "detection.yaml"))
    with mock.patch("detection_assets.pipeline.champion.judge", return_value=Judgement(True, 1, "better")):
        yield


def champion(world):
    return Registry(world.pipeline().state).champion().version


def states(world):
    return {version: each.state for version, each in world.pipeline().reports.context().standings.items()}


def version_in(world, page):
    return json.loads((world.store / "reports/d" / page).read_text())[1]["Model version"]


def test_a_tick_after_a_promoted_override_keeps_the_champions_report_and_says_what_it_did(world, caplog):
    first = champion(world)
    run(world, overrides={"seed": 1})
    second = champion(world)
    with caplog.at_level("INFO", "detection_assets"):
        run(world)
    assert f"Back to version {first}" in caplog.text
    assert f"{second} had others, and stays in service" in caplog.text
    assert [version_in(world, page) for page in ("a.html", f"a.{second}.html", "champion.html")] == [
        first,
        second,
        second,
    ]
    assert states(world) == {first: "replaced", second: "in service"}
    assert status.summary(world.pipeline(), ["a"])[1].endswith("; a former champion")


def test_a_rollback_shows_at_once_in_the_pages_and_in_dagster(world):
    first = champion(world)
    run(world, overrides={"seed": 1})
    second = champion(world)
    instance = dg.DagsterInstance.get()
    releases.rollback("d")
    assert states(world) == {first: "in service", second: "rolled back"}
    assert version_in(world, "champion.html") == first
    shown = instance.get_latest_materialization_event(CHAMPION).asset_materialization.metadata
    assert shown["champion"].value == f"a {first}"
    [observed] = instance.fetch_observations(dg.AssetKey(["d", "a", "report"]), limit=1).records
    assert observed.asset_observation.metadata["service"].value.startswith("Rolled back.")
    assert shown["open"].value.endswith("/d/champion.html")


def test_with_every_model_rejected_the_check_fails_and_says_why(world):
    world.entry["gate"] = {"floors": [{"min": 1.0}]}
    world.store.rename(world.root / "elsewhere")
    data = run(world)
    defs = build_defs(data.project)
    result = dg.materialize(defs.assets, resources=defs.resources, selection="d/champion")
    [check] = result.get_asset_check_evaluations()
    assert not check.passed
    assert "under its floor" in check.description
    assert "No model is in service" in (world.store / "reports/d/leaderboard.md").read_text()


def test_given_thresholds_are_served_without_a_training_and_can_be_taken_back(world):
    def served():
        registry = Registry(run(world).state)
        return registry.open(registry.champion()).calibration.score_thresholds

    chosen = served()
    world.entry["score_thresholds"] = {"green": 0.125}
    assert served() == chosen | {"green": 0.125}
    del world.entry["score_thresholds"]
    assert served() == chosen
    assert len(world.machine.trainings) == 1
