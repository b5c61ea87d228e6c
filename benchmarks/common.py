"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from detection_assets.pipeline.dataset import DatasetPipeline

SCRIPTS = Path(sys.executable).parent


def real_data():
    if "DETECTION_TEST_DATA" not in os.environ:
        sys.exit("Set DETECTION_TEST_DATA to the folder that holds bccd, aquarium and nuclei.")
    return Path(os.environ["DETECTION_TEST_DATA"]).resolve()


def project(folder, **dataset):
    """Write a project of one dataset, `d`, point Dagster and the CLI at it, and return its pipeline."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "detection.yaml").write_text(json.dumps({"output": "store", "datasets": {"d": dataset}}, default=str))
    (folder / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    os.environ |= {"DETECTION_PROJECT": str(folder / "detection.yaml"), "DAGSTER_HOME": str(folder)}
    return DatasetPipeline.open("d")


def prepare(data):
    data.files()
    data.audit()
    return data


def materialise(selection):
    return [SCRIPTS / "dagster", "asset", "materialize", "-m", "detection_assets.definitions", "--select", selection]


def measured(*command):
    """Run a process. Returns its wall seconds, its peak resident megabytes and what it printed."""
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        output = run.stdout.read()
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit(output[-4000:])
    return time.perf_counter() - started, usage.ru_maxrss / 1024, output


def step_seconds():
    """Of the latest run."""
    import dagster as dg  # which the GPU benchmark does without

    with dg.DagsterInstance.get() as instance:
        steps = instance.get_run_step_stats(instance.get_runs()[0].run_id)
    return {step.step_key.rpartition("__")[2]: step.end_time - step.start_time for step in steps}


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started
