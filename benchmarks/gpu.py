"""Time each kind on this machine's best device. On a GPU, also compare it with the CPU, and run `gpu_checks`.

It needs no Dagster.

Without `--data`, it uses the synthetic demo.
"""

import argparse
import json
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from benchmarks.common import measured, prepare, project, timed
from benchmarks.gpu_checks import CHECKS, USUAL_CHECKS, agreement
from detection_assets.evaluation.scoring import look_up
from detection_assets.formats.registry import write_dataset
from detection_assets.inference.devices import choose_hardware, keep_freed_memory
from detection_assets.inference.predictor import Predictor
from detection_assets.inference.torch_engine import load_detector, place
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.training.augment import augment
from detection_assets.training.feed import Feed
from detection_assets.training.image_cache import SHARDS
from detection_assets.training.schedule import schedule_at
from detection_assets.training.train_set import TrainSet

MODELS = {
    "small": {"size": "small", "epochs": 10},
    "medium": {"size": "medium", "epochs": 10},
    "yolo_v1": {"kind": "yolo_v1", "size": "small", "epochs": 10},
    "mask_rcnn": {"kind": "mask_rcnn", "size": "small", "epochs": 4},
}


def bare_rate(stages, model):
    """Images a second of the model's forward and backward pass, with its loss, on one fixed batch of the loop's."""
    card = model.card
    data = stages.dataset
    settings = stages.settings
    hardware = choose_hardware(settings.device, settings.precision)
    size = model.provenance.training.batch_size
    targets = stages.targets()
    train_set = TrainSet(card, targets.artifact.folder, targets.train.images(), data.cache.memos / SHARDS)
    batch = Feed(train_set, size, hardware.device, seed=0, fixed_shapes=False)[0]
    canvas = schedule_at(train_set, 1, 0, 0, zooms="zoom" in settings.augment, resizing=False).canvas
    pixels, targets = augment(batch, settings.augment, torch.zeros((), device=hardware.device), canvas)
    detector = place(load_detector(card, model.folder / "weights.safetensors"), hardware.device).train()
    keep_freed_memory()
    steps = 100 if hardware.device.type == "cuda" else 15
    for step in range(3 + steps):
        if step == 3:
            started = time.perf_counter()
        detector.zero_grad()
        with hardware.autocast():
            loss = sum(detector.losses(pixels, targets).values())
        loss.backward()
        if step in (2, 2 + steps):
            loss.item()
    return steps * size / (time.perf_counter() - started)


def peer_rate(data, python, size, seconds=20):
    """Images a second of Ultralytics' YOLO26n, at our batch and input size."""
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(data.dataset(), Path(folder, "coco"), "coco")
        script = Path(__file__).with_name("peer_yolo.py")
        _, _, output = measured(python, script, Path(folder, "coco"), size, seconds, 0, "box", "own")
    return float(re.search(r"RATE (\S+)", output)[1])


def run(stages):
    model = stages.model()
    metrics = stages.metrics().table()
    training = model.provenance.training
    print(f"{stages.name} on {training.hardware}: {training.epochs} epochs in {training.seconds:.0f} s")
    for split, own in metrics.groupby("split"):
        figures = {
            f"{name}{50 if iou else ''}": look_up(own, name, iou=iou)
            for name in ("coco_box_ap", "coco_mask_ap", "attribute_f1")
            for iou in (None, 0.5)
        }
        print(f"  {split}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items() if value is not None))
    print(f"  recall ceiling {model.provenance.recall_ceiling:.3f}")
    loop = model.artifact.table("epochs").images_per_second.iloc[-1]  # at full size
    bare = bare_rate(stages, model)
    print(f"  training: {loop:.1f} images/s, {loop / bare:.0%} of the bare model's {bare:.1f}")
    if torch.cuda.is_available():
        images = stages.dataset.dataset().images
        predictor = Predictor(model.folder, device="cuda")
        predictor.predict_listed(images, min_score=0.25)  # warms cuDNN up
        _, seconds = timed(lambda: predictor.predict_listed(images, min_score=0.25))
        print(f"  prediction from files: {len(images) / seconds:.0f} images/s")
        parity = agreement(stages, images=16)
        assert parity.passed, parity
        print(f"  against the CPU, {parity}")


def passes(name, work, *arguments):
    """A failure does not stop the rest, since time on a GPU is dear."""
    try:
        if seen := work(*arguments):
            print(f"{name}: {seen}")
    except Exception:
        print(f"{name} FAILED\n{traceback.format_exc()}")
        return False
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=json.loads, default={"format": "demo"}, help="a dataset's entry, as JSON")
    parser.add_argument("--models", type=json.loads, default=MODELS, help="its models, as JSON")
    parser.add_argument(
        "--checks", nargs="*", choices=CHECKS, default=USUAL_CHECKS if torch.cuda.is_available() else ()
    )
    parser.add_argument("--peer-python", help="an interpreter with Ultralytics, to time beside the first model")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        results = [passes(name, CHECKS[name], Path(folder, name)) for name in options.checks]
        if options.models:
            data = prepare(project(Path(folder), **options.data, models=options.models))
            results += [passes(name, run, ModelPipeline(data, name)) for name in options.models]
        if options.peer_python:
            size = ModelPipeline(data, next(iter(options.models))).current_model().card.image_size
            print(f"YOLO26n at {size} px: {peer_rate(data, options.peer_python, size):.1f} images/s")
    sys.exit(0 if all(results) else 1)
