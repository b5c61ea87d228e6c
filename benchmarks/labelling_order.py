"""From 15% of aquarium's train, as many photos again are labelled: those that `prelabel` chooses, or random ones."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.accuracy import scored, stages
from benchmarks.common import prepare, project
from detection_assets.formats.registry import write_dataset
from detection_assets.pipeline import labelling
from detection_assets.pipeline.model import ModelPipeline

FIRST_SHARE = 0.15


def trained(folder, sources, model):
    """Each from a cold start, in one store, so that an encoder's features are computed once."""
    data = project(folder, sources=sources, models={"m": model | {"warm_start": False}})
    data.files()
    data.audit(accept_shrink=True)
    pipeline = ModelPipeline(data, "m")
    pipeline.model(), pipeline.metrics()
    labels = len(data.dataset().split("train").instances)
    with tempfile.TemporaryDirectory() as scratch:
        return data, f"{scored(data, pipeline.predictions(), Path(scratch), 'box')}, from {labels} labels"


def run(folder, aquarium, seed, model):
    train = aquarium.split("train")

    def source(name, images):
        write_dataset(train.of_images(images), folder / f"{name}{seed}", "coco")
        return {"path": f"{name}{seed}", "split": "train"}

    shuffled = train.images.sample(frac=1, random_state=seed)
    count = round(FIRST_SHARE * len(shuffled))
    start = [{"path": "judged"}, source("first", shuffled[:count])]
    data, result = trained(folder, start, model)
    print(f"seed {seed}, the first {count} photos: {result}", flush=True)
    pool = folder / source("pool", shuffled[count:])["path"] / "images"
    chosen = labelling.prelabelled(data, pool, count, "m").dataset.images.content_hash
    for name, images in {
        "ours": shuffled[shuffled.content_hash.isin(chosen)],
        "random": shuffled[count : 2 * count],
    }.items():
        print(f"seed {seed}, {name}: {trained(folder, [*start, source(name, images)], model)[1]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    default = {"size": "medium", "freeze_backbone": True, "image_size": 416, "epochs": 20, "batch_size": 4}
    parser.add_argument("--model", type=json.loads, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        aquarium = prepare(stages(Path(scratch), "aquarium", {})).dataset()
        write_dataset(aquarium.split("val", "test"), Path(scratch, "project/judged"), "coco")
        for seed in options.seeds:
            run(Path(scratch, "project"), aquarium, seed, options.model | {"seed": seed})
