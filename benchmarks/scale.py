"""Training's private memory on 5,000 and 50,000 synthetic images, and what each image costs before it. Linux only."""

import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import materialise, measured, project
from benchmarks.ingest import write_boxes


def private_peak(command):
    """The most megabytes of resident memory that no file backs. The system can drop the rest when it needs to."""
    peak = 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            memory = run.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
    if run.returncode:
        raise SystemExit("The training failed.")
    return peak / 1e6


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for before, count in ((0, 5_000), (5_000, 50_000)):
            write_boxes(Path(scratch, "data"), range(before, count), ["yolo"])
            model = {"image_size": 256, "batch_size": 8, "minutes": 0.3}
            data = project(Path(scratch, str(count)), path="../data", models={"m": model})
            for stage, selection in (("to the audit", "*d/audit"), ("targets", "d/m/targets")):
                seconds, resident, _ = measured(*materialise(selection))
                print(f"{count:,} images, {stage}: {seconds:.1f} s, {resident:.0f} MB resident")
            sizes = {name: megabytes(data.store.root / name) for name in ("artifacts", "cache/d/shards")}
            print(f"  on disk: {sizes} MB, for {data.splits().splits.facts.train:,} training images")
            print(f"  training: {private_peak(materialise('d/m/model')):.0f} MB private", flush=True)
