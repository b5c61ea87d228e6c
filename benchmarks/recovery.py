"""SIGKILL a run at random moments in every stage, then check that it finishes, undamaged and with the same weights."""

import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
from safetensors.numpy import load_file

from benchmarks.common import materialise, measured, project
from detection_assets.formats import demo

MODELS = {"m": {"image_size": 96, "epochs": 6}}
# In the order in which they run, each with about how long it works.
STEPS = {"files": 0.05, "annotations": 0.1, "masks": 0.15, "splits": 0.2, "audit": 0.1, "m__targets": 5, "m__model": 11}
STEPS |= {"m__predictions": 5, "m__metrics": 0.5, "m__export": 15, "champion": 0.05, "m__report": 0.5, "catalog": 0.2}


def kill_during(step, delay):
    with subprocess.Popen(materialise("*"), stderr=subprocess.PIPE, text=True) as run:
        if not any(re.search(rf"{step} - STEP_START", line) for line in run.stderr):
            raise SystemExit(f"The run ended before {step}.")
        time.sleep(delay)
        run.kill()


def weights(data):
    return {
        name: tensor.tobytes()
        for name, tensor in load_file(data.store.root / "champions/d/weights.safetensors").items()
    }


if __name__ == "__main__":
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        demo.generate(folder / "data", count=60)
        unbroken = project(folder / "unbroken", path=folder / "data", models=MODELS)
        measured(*materialise("*"))
        killed = project(folder / "killed", path=folder / "data", models=MODELS)
        kills = Counter([*STEPS, *["m__model"] * 3, *chance.choices(list(STEPS), k=4)])
        for step, seconds in STEPS.items():
            for _ in range(kills[step]):
                kill_during(step, chance.uniform(0, seconds))
        measured(*materialise("*"))
        tables = [pq.read_table(path) for path in killed.store.root.rglob("[!.]*.parquet")]
        print(f"{kills.total()} kills; the next run finished; {len(tables)} tables open")
        print(f"drafts left: {[str(path) for path in killed.store.root.rglob('.draft-*')]}")
        print(f"weights identical to an unbroken run's: {weights(killed) == weights(unbroken)}")
