"""Time each kind on this machine's best device. On a GPU, also compare it with the CPU, and run `gpu_checks`.

It needs no Dagster.

Without `--data`, it uses the synthetic demo.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from benchmarks.common import measured, prepare, project, timed
from benchmarks.gpu_checks import CHECKS, USUAL_CHECKS, agreement
from benchmarks.steps import Steps
from detection_assets.evaluation.scoring import look_up
from detection_assets.formats.registry import write_dataset
from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.model import ModelPipeline

MODELS = {
    "small": {"size": "small", "epochs": 10},
    "medium": {"size": "medium", "epochs": 10},
    "yolo_v1": {"kind": "yolo_v1", "size": "small", "epochs": 10},
    "mask_rcnn": {"kind": "mask_rcnn", "size": "small", "epochs": 4},
}


def training_rates(stages, rounds=16):
    """Images a second of the whole step and of the bare model. They take turns, because a machine's speed drifts."""
    steps = Steps(stages)
    count = 8 if torch.cuda.is_available() else 1  # a turn

    def rate(step):
        _, seconds = timed(lambda: [step() for _ in range(count)][-1].item())
        return count * steps.batch_size / seconds

    turns = [(rate(steps.whole), rate(steps.bare)) for _ in range(rounds)]
    return map(statistics.median, zip(*turns, strict=True))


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
    loop, bare = training_rates(stages)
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
