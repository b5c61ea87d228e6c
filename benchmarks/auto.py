"""What `kind: auto` chooses, how long it takes from an empty store, and its accuracy by pycocotools."""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

from benchmarks.accuracy import scored, stages
from benchmarks.common import materialise, measured
from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.stages.evaluation import median_latency_ms

# What is scored, and on which splits. Raccoon's test split is too small alone.
DATASETS = {
    "raccoon": ("box", ("val", "test")),
    "balloon": ("mask", ("test",)),
    "aquarium": ("box", ("test",)),
    "bccd": ("box", ("test",)),
    "nuclei": ("mask", ("test",)),
}


def core_seconds():
    """Of the processes that this one has waited for. Unlike the clock, they compare fairly on a busy machine."""
    return os.times().children_user + os.times().children_system


def run(folder, name, settings, *, serve):
    data = stages(folder, name, settings)
    before = core_seconds()
    seconds, megabytes, _ = measured(*materialise("*d/m/model"))
    cost = f"{seconds:.0f} s, {core_seconds() - before:.0f} core-seconds, {megabytes:.0f} MB"
    pipeline = ModelPipeline(data, "m")
    predictions = pipeline.predictions()
    provenance = predictions.model.provenance
    training = provenance.training
    print(f"{name}, seed {settings['seed']}: {scored(data, predictions, folder, *DATASETS[name])}")
    print(f"  {cost}, {training.epochs} epochs, val box AP {training.val_ap:.3f}")
    for decision in provenance.choice.decisions if provenance.choice else ():
        print(f"  {decision.subject}: {decision.choice}. {decision.reason}")
    if serve:
        export = pipeline.export()
        latency = median_latency_ms(Predictor(export.folder), data.dataset().split("val").images, min_score=None)
        print(f"  {latency:.0f} ms an image through {export.facts.served_by}; verified: {export.facts.verified}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", default=list(DATASETS), choices=DATASETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--model", type=json.loads, default={}, help="changes to the model's settings, as JSON")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, seed in itertools.product(options.datasets, options.seeds):
            folder = (options.keep or Path(scratch)).resolve() / f"{name}-{seed}"
            run(folder, name, {"kind": "auto", "seed": seed} | options.model, serve=seed == 0)
