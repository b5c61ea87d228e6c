"""Runs through real worker processes, Redis and PostgreSQL."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import dagster as dg
import psutil
import pytest
from filelock import FileLock

from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import load_project
from detection_assets_tests.support import (
    SCRIPTS,
    TINY,
    current,
    materialise_command,
    run_data,
    stages_for,
    wait_for,
    write,
    write_project,
)

QUICK = {"image_size": 64, "epochs": 6, "masks": False, "attributes": False}


def two_datasets(folder, shapes, executor):
    datasets = {
        "a": {"path": str(shapes), "models": {"m": QUICK | {"epochs": 25}}},
        "b": {"path": str(shapes), "split_seed": 1, "models": {"m": QUICK}},
    }
    project = {"output": "store", "executor": executor, "datasets": datasets}
    loaded = load_project(write(folder / "detection.yaml", json.dumps(project)))
    return [DatasetPipeline.open(name, loaded) for name in loaded.datasets]


@contextmanager
def started(command, **options):
    """A process in a group of its own, all of which is killed at the end."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def log_of(instance):
    return [entry for run in instance.get_runs() for entry in instance.all_logs(run.run_id)]


def workers_of(instance, step):
    """The process ids of the workers that have begun a step."""
    events = [entry.dagster_event for entry in log_of(instance) if entry.step_key == step and entry.dagster_event]
    begun = [event.engine_event_data.metadata for event in events if "in celery worker" in (event.message or "")]
    return [int(metadata["Celery worker"].value.partition("@")[0]) for metadata in begun]


@pytest.mark.thorough
def test_celery_survives_a_killed_worker_and_equals_the_in_process_run(tmp_path, shapes, redis_url, postgres_url):
    storage = {"telemetry": {"enabled": False}, "storage": {"postgres": {"postgres_url": postgres_url}}}
    write(tmp_path / "dagster.yaml", json.dumps(storage))
    executor = {"kind": "celery", "broker": redis_url, "lost_after_seconds": 6}
    datasets, worker = two_datasets(tmp_path, shapes, executor), [SCRIPTS / "detection-assets", "worker"]
    one_thread = {"env": os.environ | {"OMP_NUM_THREADS": "1"}}  # on both sides, since it decides the rounding
    with (
        dg.DagsterInstance.get() as instance,
        started(worker, **one_thread),
        started(worker, **one_thread),
        started(materialise_command("*a/m/metrics,*b/m/model")) as run,
    ):
        wait_for(lambda: run.poll() is not None or any((tmp_path / "store/checkpoints/a/m/weights").glob("[!.]*")))
        os.killpg(workers_of(instance, "a__m__model")[0], signal.SIGKILL)
        assert run.wait(400) == 0
        messages = [entry.message or entry.user_message for entry in log_of(instance)]
        assert len(set(workers_of(instance, "a__m__model"))) == len(workers_of(instance, "a__m__model")) == 2
        assert len(workers_of(instance, "b__m__model")) == 1  # though it outlasts `lost_after_seconds`
    assert any("Resuming after" in message for message in messages)
    assert any('"a__m__model" to queue "gpu"' in message for message in messages)
    assert any('"a__masks" to queue "dagster"' in message for message in messages)

    alone, _ = two_datasets(tmp_path / "alone", shapes, "in_process")
    subprocess.run(materialise_command("*a/m/metrics"), cwd=tmp_path / "alone", check=True, **one_thread)
    expected = current(alone, "m/metrics").table("metrics")
    assert expected.query("metric == 'coco_box_ap'").value.max() > 0
    assert current(datasets[0], "m/metrics").table("metrics").equals(expected)


def test_cancelling_a_celery_run_stops_its_training(tmp_path, shapes, redis_url):
    executor = {"executor": {"kind": "celery", "broker": redis_url.replace("/0", "/1"), "lost_after_seconds": 6}}
    data = write_project(tmp_path, executor, path=str(shapes), models={"m": TINY | {"epochs": 10_000}})
    run_data(data)
    with started([SCRIPTS / "detection-assets", "worker"]) as worker, started(materialise_command("d/m/model")) as run:
        wait_for((data.cache.home("m/model") / "epochs.parquet").exists)
        [step] = psutil.Process(worker.pid).children()
        run.send_signal(signal.SIGINT)
        assert run.wait(60) != 0
        wait_for(lambda: not step.is_running(), 30)
        assert worker.poll() is None


def test_a_multiprocess_run_waits_for_its_datasets_lock(tmp_path, shapes):
    data = write_project(tmp_path, {"executor": "multiprocess"}, path=str(shapes))
    (data.state.folder / "run.lock").parent.mkdir(parents=True)
    command = materialise_command("*d/annotations")
    with FileLock(data.state.folder / "run.lock") as lock, started(command, stderr=subprocess.PIPE, text=True) as run:
        assert any("Waiting for another run of d" in line for line in run.stderr)
        assert not data.cache.was_built("files")
        lock.release()
        assert "multiprocess executor" in run.stderr.read()
        assert run.wait() == 0
    assert len(current(data, "annotations").table("images")) == 60


def alive(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


@pytest.mark.thorough
def test_ranks_end_with_their_step_and_resume(tmp_path, shapes):
    stages = stages_for(tmp_path, shapes, devices=2, epochs=30)
    checkpoints = tmp_path / "store/checkpoints/d/m/weights"
    for ending in (signal.SIGINT, signal.SIGKILL):
        stamps = {path.stat().st_mtime_ns for path in checkpoints.glob("[!.]*")}
        with started(materialise_command("d/m/model")) as run:
            wait_for(lambda stamps=stamps: {path.stat().st_mtime_ns for path in checkpoints.glob("[!.]*")} - stamps)
            family = [each for each in psutil.Process(run.pid).children(True) if "pipes" in " ".join(each.cmdline())]
            assert len(family) == 3  # torchrun and two ranks
            listening = [link.laddr.ip for each in family for link in each.net_connections() if link.status == "LISTEN"]
            assert set(listening) == {"127.0.0.1"}
            run.send_signal(ending)
            wait_for(lambda family=family: not alive(family), 30)
        assert not stages.was_built("model")
    log = subprocess.run(materialise_command("d/m/model"), check=True, capture_output=True, text=True).stderr
    assert any("INFO" in line and "Resuming after" in line for line in log.splitlines())  # through Pipes
    model = stages.model()
    assert model.artifact.reused
    assert model.artifact.table("epochs").epoch.tolist() == list(range(1, 31))
    assert sum(model.provenance.training.val_images_by_rank) == len(stages.dataset.dataset().split("val").images)


def test_a_broker_that_is_not_set_is_named(tmp_path, shapes):
    write_project(tmp_path, {"executor": {"kind": "celery", "broker": "$NO_SUCH_VARIABLE"}}, path=str(shapes))
    failed = subprocess.run([SCRIPTS / "detection-assets", "worker"], capture_output=True, text=True)
    assert "names $NO_SUCH_VARIABLE, which does not hold a redis:// URL" in failed.stderr
