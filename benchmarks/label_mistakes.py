"""How many of the first 50 suspects are labels that were spoilt on purpose, and whether `diff` names the change."""

import argparse
import itertools
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import prepare, project, real_data
from detection_assets.formats.registry import write_dataset
from detection_assets.geometry.boxes import XYXY, box_iou
from detection_assets.pipeline import diff, labelling
from detection_assets.pipeline.model import ModelPipeline

MODELS = {"bccd": {"image_size": 256, "epochs": 10}, "aquarium": {"image_size": 416, "epochs": 12}}


def spoilt(dataset, seed):
    """The dataset with 5% of train's labels spoilt, and those labels. Half get another class, and half are removed."""
    random = np.random.default_rng(seed)
    instances = dataset.instances.copy()
    chosen = instances[instances.image_id.isin(dataset.split("train").images.image_id)].sample(
        frac=0.05, random_state=seed
    )
    instances.loc[chosen.index[::2], "class_name"] = [
        random.choice([name for name in dataset.classes if name != own]) for own in chosen.class_name[::2]
    ]
    return replace(dataset, instances=instances.drop(chosen.index[1::2])), chosen


def run(folder, name, seed, model):
    clean = prepare(project(folder / "given", path=real_data() / name)).dataset().split("train", "val", "test")
    dataset, chosen = spoilt(clean, seed)
    write_dataset(dataset, folder / "data", "coco")
    data = prepare(project(folder, path="data", models={"m": model}))
    pipeline = ModelPipeline(data, "m")
    pipeline.model(), pipeline.metrics()
    listed = labelling.suspects(data)[0].table("suspects")
    chosen = chosen.merge(clean.images[["image_id", "content_hash"]])
    listed["right"] = [
        (
            box_iou(chosen.loc[chosen.content_hash == row.content_hash, XYXY].to_numpy(), row[XYXY].to_numpy(float))
            >= 0.5
        ).any()
        for _, row in listed.iterrows()
    ]
    print(f"{name}, seed {seed}: {listed.right[:50].mean():.0%} of the first 50 are among the {len(chosen)} spoilt")
    for kind, rows in listed.groupby("kind"):
        print(f"  {kind}: {rows.right[:50].mean():.0%} of its first 50; {rows.right.sum()} of all {len(rows)}")
    shutil.rmtree(folder / "data")
    write_dataset(clean, folder / "data", "coco")
    print(f"  mending them: {diff.diff(data, [])[-1].diff.data.summary}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--model", type=json.loads, default={}, help="changes to the model's settings, as JSON")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, seed in itertools.product(options.datasets, options.seeds):
            run((options.keep or Path(scratch)).resolve() / f"{name}-{seed}", name, seed, MODELS[name] | options.model)
