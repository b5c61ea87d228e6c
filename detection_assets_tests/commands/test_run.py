import json
import os
import pty
import re
import subprocess

import dagster as dg
import pytest

from detection_assets_tests.support import SCRIPTS, TINY, command, current_model, voc_image, write_project

QUICK = TINY | {"masks": False, "attributes": False}


@pytest.fixture(autouse=True)
def no_dagster_home(project_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME")
    (tmp_path / "dagster.yaml").unlink()


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([SCRIPTS / "detection-assets", *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        return subprocess.run(["cat"], stdin=ours, capture_output=True, text=True).stdout


@pytest.mark.thorough
def test_a_run_is_brief_ends_with_its_result_and_is_in_dagsters_log(tmp_path, shapes):
    data = write_project(tmp_path, path=str(shapes), models={"m": QUICK, "other": QUICK | {"seed": 1}})
    run = command("run", "--model", "m", "--set", "epochs=2")
    assert (run.returncode, run.stderr) == (0, "")
    version = current_model(data, "m").version
    lines = [line for line in run.stdout.splitlines() if not line.startswith("d/suspects")]  # if it finds any
    stages = ["masks", "splits", "audit", "m/model", "m/metrics", "m/export"]
    assert [line.split()[0] for line in lines[:6]] == [f"d/{stage}" for stage in stages]
    assert f"version {version}, 2 epochs" in lines[3]
    assert lines[6] == f"d: m {version} is in service, at {tmp_path}/store/champions/d"
    assert re.match(rf"  m {version}: val box AP \d\.\d{{3}}, .*; promoted: there was no champion", lines[7])
    assert lines[8:] == [f"  Report: {tmp_path}/store/reports/d/m.html"]
    assert not data.cache.was_built("other/model")
    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        [logged] = instance.get_runs()
        assert (logged.job_name, logged.is_success) == ("d_job", True)
        assert instance.get_latest_materialization_event(dg.AssetKey(["d", "champion"]))
    assert not list(tmp_path.rglob("*telemetry*"))
    [status] = json.loads(command("status", "--json").stdout)
    assert status["champion"]["version"] == version
    assert [stale["asset"] for stale in status["stale"]] == ["m/model", "other/model"]  # `epochs` was for one run

    shown = on_a_terminal("run", "d", "--model", "m", "--set", "m.epochs=3")
    assert re.search(r"Training, epochs.*/3", shown)
    assert "Epoch 3 of 3: loss" in shown


def test_a_fault_in_the_data_is_one_message_under_any_executor(tmp_path):
    voc_image(tmp_path / "one", "a")
    write_project(tmp_path, path="one", models={"m": QUICK})
    run = command("run")
    assert run.returncode == 1
    assert re.fullmatch(r"Error: d/audit: splits_filled: .*\n", run.stderr)
    assert run.stdout.endswith(f"{tmp_path}/store/reports/d/profile.html\n")
    write_project(tmp_path, {"executor": "multiprocess"}, path="gone")
    assert command("run").stderr == f"Error: d/files: The path {tmp_path}/gone does not exist.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["e"], "no dataset 'e'; it has d"),
        (["--model", "x"], "its models are m"),
        (["--set", "epoch=2"], "did you mean `epochs`"),
        (["--set", "epochs=0"], "greater than or equal to 1"),
        (["--set", "x.epochs=2"], "No model of this run has the setting `x.epochs`"),
        (["--set", "precision_target=0.9"], "set it in the project file"),
        (["--set", "force=maybe"], "true or false"),
    ],
)
def test_a_mistyped_option_starts_no_run(tmp_path, arguments, message):
    write_project(tmp_path, path="data", models={"m": QUICK})
    run = command("run", *arguments)
    assert run.returncode == 1
    assert message in run.stderr
    assert not (tmp_path / "history").exists()
