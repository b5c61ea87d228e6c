"""The memory of each stage up to training, on synthetic images from two sources. Linux only."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import materialise, measured, project
from benchmarks.ingest import write_boxes
from detection_assets.training.image_cache import SHARDS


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


def run(folder, count, image_size):
    half = count // 2
    write_boxes(folder / "first", range(half), ["yolo"])
    write_boxes(folder / "second", range(half - count // 100, count), ["yolo"])  # which corrects 1%
    model = {"image_size": image_size, "batch_size": 8, "minutes": 0.3}
    data = project(folder, sources=[{"path": "first"}, {"path": "second"}], models={"m": model})
    for selection in ("*d/masks", "d/splits,d/audit", "d/profile", "d/m/targets"):
        seconds, resident, _ = measured(*materialise(selection))
        print(f"{count:,} images, {selection}: {seconds:.1f} s, {resident:.0f} MB resident", flush=True)
    sizes = (
        f"{megabytes(data.cache.home()):.0f} MB of tables and {megabytes(data.cache.memos / SHARDS):.0f} MB of shards"
    )
    print(f"  on disk: {sizes}, for {data.splits().splits.facts.train:,} training images")
    print(f"  training: {private_peak(materialise('d/m/model')):.0f} MB private", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", nargs="+", type=int, default=[20_000, 200_000])
    parser.add_argument("--image-size", type=int, default=64)
    options = parser.parse_args()
    for count in options.images:
        with tempfile.TemporaryDirectory() as scratch:
            run(Path(scratch), count, options.image_size)
