"""From JPEG files to final boxes on the CPU, beside the peer, with the models that `benchmarks.accuracy --keep` left.

The sides take turns, round after round, so that a change in the machine's speed meets them all.
With `--peer`, this runs in the peers' environment instead, and times a round for each line of its input.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

MIN_SCORE = 0.25  # the peer's default
ROUNDS = 9


def one_round(predict, folder_predictors, photos):
    """Milliseconds for one image, and for each image of a folder, by the quickest of `folder_predictors`."""

    def milliseconds(work, given):
        started = time.perf_counter()
        work(given)
        return 1000 * (time.perf_counter() - started)

    files = sorted(photos.iterdir())
    single = statistics.median(milliseconds(predict, file) for file in files)
    return single, min(milliseconds(each, photos) for each in folder_predictors) / len(files)


def ours(run, photos, scratch):
    """Each form's round, and the input size."""
    from benchmarks.accuracy import coco_ap
    from detection_assets.inference.predictor import Predictor
    from detection_assets.inference.results import coco_results
    from detection_assets.pipeline.dataset import DatasetPipeline
    from detection_assets.pipeline.exporting import export
    from detection_assets.pipeline.serving import served
    from detection_assets.project import load_project

    data = DatasetPipeline.open("d", load_project(run / "detection.yaml"))
    export(data, served(data, "m"), scratch / "plain")
    export(data, served(data, "m"), scratch / "int8", int8=True)
    labels = photos.parents[1] / "annotations/instances_test.json"
    document = json.loads(labels.read_text())
    image_ids = {Path(image["file_name"]).stem: str(image["id"]) for image in document["images"]}
    class_ids = {category["name"]: category["id"] for category in document["categories"]}
    rounds = {}
    for name, form, engine in [("torch", "plain", "torch"), ("onnx", "plain", "onnx"), ("int8", "int8", "onnx")]:
        predictor = Predictor(scratch / form, engine=engine, device="cpu")
        found = predictor.predict(photos, min_score=0)
        results = coco_results(found.assign(image_id=found.image_id.map(image_ids)), {}, class_ids, {})
        print(f"ours, {name}, at {predictor.card.image_size} px: {coco_ap(labels, results, 'box')}", flush=True)
        predict = partial(predictor.predict, min_score=MIN_SCORE)
        rounds[f"ours, {name}"] = partial(one_round, predict, [predict], photos)
    return rounds


def peer(folder, photos, size):
    """Its ONNX has dynamic sizes, as ours has, so that it too pads little. A folder goes in batches of 1 and 8."""
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    answers = sys.stdout
    with redirect_stdout(sys.stderr):
        import torch
        from ultralytics import YOLO

        exported = YOLO(folder / "peer.pt").export(format="onnx", imgsz=size, dynamic=True)
        rounds = {}
        for engine, path in (("torch", folder / "peer.pt"), ("onnx", exported)):
            predict = partial(YOLO(path).predict, imgsz=size, conf=MIN_SCORE, device="cpu", verbose=False)
            predict(min(photos.iterdir()))
            rounds[engine] = partial(one_round, predict, [partial(predict, batch=batch) for batch in (1, 8)], photos)
        torch.set_num_threads(os.cpu_count())  # its first prediction leaves one core free
        for line in sys.stdin:
            print(json.dumps(rounds[line.strip()]()), file=answers, flush=True)


def ask(process, engine):
    print(engine, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(options):
    from benchmarks.accuracy import coco_ap

    export = options.peer_run / "coco"
    photos = export / "images/test"
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as held:
        rounds = ours(options.run, photos, Path(scratch))
        if options.peer_python:
            results = json.loads((export / "peer.json").read_text())
            print(f"peer, at {options.size} px: {coco_ap(export / 'annotations/instances_test.json', results, 'box')}")
            command = [options.peer_python, __file__, options.run, options.peer_run, f"--size={options.size}", "--peer"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            process = held.enter_context(subprocess.Popen(command, text=True, **pipes))
            rounds |= {f"peer, {engine}": partial(ask, process, engine) for engine in ("torch", "onnx")}
        times = defaultdict(list)
        for _ in range(ROUNDS):
            for name, timed in reversed(rounds.items()):  # the peer first, so that its start-up is over
                time.sleep(0.2)  # for the other side's threads to stop spinning
                times[name].append(timed())
    for name, measured in times.items():
        single, folder = map(statistics.median, zip(*measured, strict=True))
        print(f"{name}: {single:.1f} ms at batch 1; {folder:.1f} ms an image in a folder")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="one of our runs, such as KEPT/bccd-0/ours-88")
    parser.add_argument("peer_run", type=Path, help="such as KEPT/bccd-0/peer")
    parser.add_argument("--size", type=int, default=320, help="that the peer was trained at")
    parser.add_argument("--peer-python")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        peer(options.peer_run / "coco", options.peer_run / "coco/images/test", options.size)
    else:
        compare(options)
