"""Schedules and sensors, evaluated without a daemon."""

import dagster as dg
import pytest

from detection_assets.errors import UserError
from detection_assets.orchestration import scanning
from detection_assets.orchestration.project_defs import build_defs
from detection_assets.project import load_project
from detection_assets.state.folder import State
from detection_assets_tests.support import voc_image, wait_for, write_project


def test_the_schedule_has_its_zone_and_runs_by_default(tmp_path):
    write_project(tmp_path, path="data", schedule="0 2 * * *", timezone="Asia/Tokyo")
    schedule = build_defs(load_project()).resolve_schedule_def("d_schedule")
    assert (schedule.cron_schedule, schedule.execution_timezone, schedule.default_status.value) == (
        "0 2 * * *",
        "Asia/Tokyo",
        "RUNNING",
    )
    write_project(tmp_path, path="data", schedule="nightly")
    with pytest.raises(UserError, match="not a cron line"):
        build_defs(load_project())


def test_the_sensor_fires_once_content_has_changed_and_settled(tmp_path, monkeypatch):
    file = voc_image(tmp_path / "data", "a")
    write_project(tmp_path, path="data", watch=True, settle_seconds=100)
    sensor = build_defs(load_project()).resolve_sensor_def("d_changed")
    context = dg.build_sensor_context(instance=dg.DagsterInstance.ephemeral())

    def fires(*moments):
        results = []
        for moment in moments:
            monkeypatch.setattr("time.time", lambda moment=moment: moment)
            results.append(isinstance(sensor(context), dg.RunRequest))
        return results

    assert fires(0, 50, 100, 300) == [False, False, True, False]
    file.touch()
    assert fires(400, 600) == [False, False]
    voc_image(tmp_path / "data", "b")
    assert fires(700) == [False]
    voc_image(tmp_path / "data", "c")
    assert fires(800, 850, 900) == [False, False, True]


@pytest.mark.parametrize(("ending", "runs"), [("report_run_failed", 1), ("report_run_canceled", 0)])
def test_ticks_during_a_run_become_one_run_unless_it_is_terminated(tmp_path, monkeypatch, ending, runs):
    write_project(tmp_path, path="data", schedule="* * * * *")
    defs = build_defs(load_project())
    instance = dg.DagsterInstance.get()

    def tick():
        schedule = defs.resolve_schedule_def("d_schedule")
        context = dg.build_schedule_context(instance, repository_def=defs.get_repository_def())
        return len(schedule.evaluate_tick(context).run_requests)

    def released():
        results = [defs.resolve_sensor_def("d_waiting_tick")(dg.build_sensor_context(instance)) for _ in range(3)]
        return sum(isinstance(result, dg.RunRequest) for result in results)

    assert tick() == 1
    with monkeypatch.context() as training:
        training.setattr(State, "is_running", lambda _: True)
        assert [tick() for _ in range(3)] == [0, 0, 0]
        assert released() == 0
    getattr(instance, ending)(instance.add_run(dg.DagsterRun("d_job", status=dg.DagsterRunStatus.STARTED)))
    assert released() == runs


def test_a_scan_that_outlasts_a_sensors_tick_is_collected_by_a_later_one(tmp_path, monkeypatch):
    voc_image(tmp_path / "data", "a")
    data = write_project(tmp_path, path="data")
    whole = scanning.scanned(data)
    monkeypatch.setattr(scanning, "WAIT_SECONDS", 0)
    assert scanning.scanned(data) is None
    wait_for((data.cache.memos / "watched").exists, 60)
    assert whole
    assert scanning.scanned(data) == whole
