"""Training and prediction on BCCD, on a quiet machine and beside one busy process for each core."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd

from benchmarks.common import prepare, project, real_data
from detection_assets.cores import usable_cores
from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline

WORKS = ["training", "PyTorch, a folder", "ONNX, one image", "ONNX, a folder"]
OPENMP_SPINS = 300_000  # its own default


@contextmanager
def busy_machine():
    with ExitStack() as stack:
        for _ in range(usable_cores()):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def rate(work, images, seconds):
    started = time.perf_counter()
    calls = 0
    while time.perf_counter() - started < seconds:
        work()
        calls += 1
    return calls * images / (time.perf_counter() - started)


def serve():
    """Print the images a second of each work that is named. OpenMP reads its settings once, so each has a process."""
    from benchmarks.steps import Steps  # it imports PyTorch, which must come after `detection_assets`

    stages = ModelPipeline(DatasetPipeline.open("d"), "m")
    folder = stages.export().folder
    photos = stages.dataset.dataset().images.path[:32].tolist()
    onnx, pytorch = (Predictor(folder, engine=engine, device="cpu") for engine in ("onnx", "torch"))
    steps = Steps(stages)
    works = [
        (steps.whole, steps.batch_size),
        (lambda: pytorch.predict(photos[:16]), 16),
        (lambda: onnx.predict(photos[0]), 1),
        (lambda: onnx.predict(photos), len(photos)),
    ]
    for line in sys.stdin:
        work, seconds = json.loads(line)
        print(rate(*works[WORKS.index(work)], seconds), flush=True)


def rates(sides, rounds, seconds):
    """The sides take short turns, because a shared machine's speed drifts."""
    rows = []
    for number, work in itertools.product(range(rounds), WORKS):
        for spins, side in list(sides.items())[:: -1 if number % 2 else 1]:
            print(json.dumps([work, seconds]), file=side.stdin, flush=True)
            rows.append({"work": work, "spins": spins, "rate": float(side.stdout.readline())})
    return pd.DataFrame(rows).groupby(["work", "spins"]).rate.median()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spins", nargs="+", default=[os.environ["GOMP_SPINCOUNT"], str(OPENMP_SPINS)])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        model = {"image_size": 320, "epochs": 2, "device": "cpu"}
        stages = ModelPipeline(prepare(project(Path(scratch), path=real_data() / "bccd", models={"m": model})), "m")
        stages.model()
        stages.export()
        command = [sys.executable, "-c", "from benchmarks.busy import serve; serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = {
            spins: stack.enter_context(subprocess.Popen(command, env=os.environ | {"GOMP_SPINCOUNT": spins}, **pipes))
            for spins in options.spins
        }
        rates(sides, 1, 0.1)  # to warm up
        quiet = rates(sides, 16, 0.6)
        with busy_machine():
            busy = rates(sides, 3, 3)  # longer, since the scheduler favours a process that has just woken
    print(pd.DataFrame({"quiet": quiet, "busy": busy, "slower by": quiet / busy}).round(1).to_string())
