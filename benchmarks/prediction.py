"""From JPEG files to final boxes on the CPU, beside the peer, with the models that `benchmarks.accuracy --keep` left.

With `--peer`, this runs in the peers' environment instead.
"""

import argparse
import os
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

MIN_SCORE = 0.25  # the peer's default


def report(name, predict, predict_folder, photos):
    files = sorted(photos.iterdir())

    def seconds(work, *arguments):
        started = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - started

    single = statistics.median(seconds(predict, file) for file in 3 * files)
    folder = statistics.median(seconds(predict_folder, photos) for _ in range(3)) / len(files)
    print(f"{name}: {1000 * single:.1f} ms at batch 1; {1000 * folder:.1f} ms an image in a folder", flush=True)


def ours(folder, photos):
    from detection_assets.inference.predictor import Predictor
    from detection_assets.pipeline.dataset import DatasetPipeline
    from detection_assets.pipeline.model import ModelPipeline
    from detection_assets.project import load_project

    stages = ModelPipeline(DatasetPipeline.open("d", load_project(folder / "detection.yaml")), "m")
    for engine in ("torch", "onnx"):
        predict = partial(Predictor(stages.export().folder, engine=engine, device="cpu").predict, min_score=MIN_SCORE)
        report(f"ours, {engine}", predict, predict, photos)
    return stages.current_model().card.image_size


def peer(folder, photos, size):
    """Its ONNX has dynamic sizes, as ours has, so that it too pads little. A folder goes in batches of 1 and 8."""
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    import torch
    from ultralytics import YOLO

    exported = YOLO(folder / "peer.pt").export(format="onnx", imgsz=size, dynamic=True)
    for engine, path in (("torch", folder / "peer.pt"), ("onnx", exported)):
        predict = partial(YOLO(path).predict, imgsz=size, conf=MIN_SCORE, device="cpu", verbose=False)
        predict(min(photos.iterdir()))
        torch.set_num_threads(os.cpu_count())  # its first prediction leaves one core free
        for batch in (1, 8):
            report(f"peer, {engine}, folder in {batch}s", predict, partial(predict, batch=batch), photos)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="one of our runs, such as KEPT/bccd-0/ours-88")
    parser.add_argument("--peer-python")
    parser.add_argument("--peer", type=int, metavar="SIZE", help=argparse.SUPPRESS)
    options = parser.parse_args()
    photos = options.run / "coco/images/test"
    if options.peer:
        peer(options.run.parent / "peer/coco", photos, options.peer)
    elif (size := ours(options.run, photos)) and options.peer_python:
        subprocess.run([options.peer_python, __file__, options.run, "--peer", str(size)], check=True)
