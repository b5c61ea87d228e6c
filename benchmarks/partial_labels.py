"""Aquarium's train as three sources, each labelled for a third of the classes: beside all labels, and a naive merge."""

import argparse
import itertools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy import scored, stages
from benchmarks.common import prepare, project
from detection_assets.formats.registry import write_dataset
from detection_assets.pipeline.model import ModelPipeline

# `third` has every label of a third of the photos, and so as many labels as `partial` has.
WAYS = ("full", "partial", "naive", "third")


def dealt(train, thirds, by_subject):
    """Each image's source: any, or one that is labelled for one of its objects."""
    random = np.random.default_rng(0)
    sources = pd.Series(random.permutation(len(train.images)) % 3, train.images.image_id)
    if by_subject:
        third_of = {name: number for number, names in enumerate(thirds) for name in names}
        subjects = train.instances.drop_duplicates(["image_id", "class_name"]).sample(frac=1, random_state=0)
        sources.update(subjects.groupby("image_id").class_name.first().map(third_of))
    return sources.to_numpy()


def written_sources(folder, aquarium, way, by_subject):
    train = aquarium.split("train")
    thirds = [aquarium.classes[start::3] for start in range(3)]
    sources = dealt(train, thirds, by_subject)
    write_dataset(aquarium.split("val", "test"), folder / "judged", "coco")
    entries = [{"path": "judged"}]
    for number, classes in enumerate(thirds):
        part = train.of_images(train.images[sources == number])
        if way not in ("full", "third"):
            declared = aquarium.class_ids if way == "naive" else {name: aquarium.class_ids[name] for name in classes}
            part = replace(part, instances=part.instances[part.instances.class_name.isin(classes)], class_ids=declared)
        write_dataset(part, folder / f"third{number}", "coco")
        entries.append({"path": f"third{number}", "split": "train"})
    return entries[:2] if way == "third" else entries


def run(folder, aquarium, way, by_subject, model):
    data = prepare(project(folder, sources=written_sources(folder, aquarium, way, by_subject), models={"m": model}))
    pipeline = ModelPipeline(data, "m")
    training = pipeline.model().provenance.training
    objects = len(data.dataset().split("train").instances)
    return f"{scored(data, pipeline.predictions(), folder, 'box')}; selection {training.val_ap:.3f}; {objects} labels"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--by-subject", action="store_true", help="a photo goes to a source of one of its classes")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--model", type=json.loads, default={"image_size": 416, "epochs": 20})
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        aquarium = prepare(stages(Path(scratch), "aquarium", {})).dataset()
        for seed, way in itertools.product(options.seeds, options.ways):
            model = options.model | {"seed": seed, "epochs": options.model["epochs"] * (3 if way == "third" else 1)}
            result = run(Path(scratch, f"{way}{seed}"), aquarium, way, options.by_subject, model)
            print(f"{way}, seed {seed}: {result}", flush=True)
