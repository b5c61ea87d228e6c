"""Time to accuracy beside Ultralytics' YOLO26n: the same machine, splits and input size, scored by pycocotools."""

import argparse
import contextlib
import io
import itertools
import json
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.common import materialise, measured, prepare, project, real_data
from detection_assets.formats.base import numeric_ids
from detection_assets.formats.registry import write_dataset
from detection_assets.inference.results import coco_results
from detection_assets.pipeline.model import ModelPipeline

# Input size, what is scored, and the peer's backbone: from scratch it learns next to nothing on aquarium.
DATASETS = {"bccd": (320, "box", "own"), "aquarium": (416, "box", "resnet18"), "nuclei": (256, "mask", "own")}


def coco_ap(labels, results, shape):
    if not results:
        return "AP 0"
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        evaluation = COCOeval(truth, truth.loadRes(results), "segm" if shape == "mask" else "bbox")
        evaluation.params.maxDets = [1, 10, 300]
        evaluation.evaluate(), evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, -1]
    return f"{shape} AP {precision[precision >= 0].mean():.3f}, AP50 {precision[0][precision[0] >= 0].mean():.3f}"


def balloon_as_coco(folder):
    """Its labels are VIA's. Its published figures are on `val`, so that becomes test, and val is cut from train."""
    for given, split in {"train": "train", "val": "test"}.items():
        shutil.copytree(real_data() / "balloon" / given, folder / split, ignore=shutil.ignore_patterns("*.json"))
        document = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "balloon"}]}
        entries = json.loads((real_data() / "balloon" / given / "via_region_data.json").read_text())
        for number, entry in enumerate(entries.values(), 1):
            with Image.open(folder / split / entry["filename"]) as photo:
                size = {"width": photo.width, "height": photo.height}
            document["images"].append({"id": number, "file_name": entry["filename"]} | size)
            for region in entry["regions"].values():
                xs, ys = (region["shape_attributes"][f"all_points_{axis}"] for axis in "xy")
                box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
                polygon = list(itertools.chain(*zip(xs, ys, strict=True)))
                document["annotations"].append(
                    {"image_id": number, "category_id": 1, "bbox": box, "segmentation": [polygon]}
                )
        (folder / split / "_annotations.coco.json").write_text(json.dumps(document))
    return folder


def stages(folder, name, model):
    """Aquarium's published figures are on `valid`, so there val and test change places."""
    path = balloon_as_coco(folder / "balloon") if name == "balloon" else real_data() / name
    data = prepare(project(folder / "given", path=path))
    images = data.dataset().images
    swap = {"val": "test", "test": "val"} if name == "aquarium" else {}
    images.assign(split=images.split.replace(swap))[["image_id", "split"]].to_csv(folder / "splits.csv", index=False)
    return project(folder, path=path, splits="splits.csv", models={"m": model})


def scored(data, predictions, folder, shape, splits=("test",)):
    """The AP of a model's predictions on some splits together."""
    dataset = data.dataset().split(*splits)
    write_dataset(replace(dataset, images=dataset.images.assign(split="test")), folder / "scored", "coco")
    labels = folder / "scored/annotations/instances_test.json"
    found = predictions.table().query("split in @splits")
    by_name = {image["file_name"]: image["id"] for image in json.loads(labels.read_text())["images"]}
    ids = {row.image_id: by_name[Path(row.path).name] for row in dataset.images.itertuples()}
    sizes = {row.image_id: (row.width, row.height) for row in dataset.images.itertuples()}
    results = coco_results(found, sizes, numeric_ids(dataset.class_ids, 1), {})
    renumbered = [result | {"image_id": ids[key]} for result, key in zip(results, found.image_id, strict=True)]
    return coco_ap(labels, renumbered, shape)


def ours(folder, name, model):
    size, shape, _ = DATASETS[name]
    data = stages(folder, name, {"image_size": size} | model)
    seconds, _, _ = measured(*materialise("*d/m/model"))
    predictions = ModelPipeline(data, "m").predictions()
    epochs = predictions.model.provenance.training.epochs
    return f"{seconds:.0f} s, {scored(data, predictions, folder, shape)}, {epochs} epochs"


def peer(folder, name, python, seconds, seed):
    size, shape, backbone = DATASETS[name]
    weights = backbone if backbone == "own" else hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    write_dataset(prepare(stages(folder, name, {})).dataset(), folder / "coco", "coco")
    labels = folder / "coco/annotations/instances_test.json"
    _, _, output = measured(
        python, Path(__file__).with_name("peer_yolo.py"), folder / "coco", size, seconds, seed, shape, weights
    )
    spent, epochs = float(re.search(r"TRAINED (\S+)", output)[1]), re.search(r"(\d+) epochs completed", output)[1]
    return (
        f"{spent:.0f} s, {coco_ap(labels, json.loads((folder / 'coco/peer.json').read_text()), shape)}, {epochs} epochs"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", default=list(DATASETS), choices=DATASETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", nargs="*", type=float, default=[50, 88, 288], help="our budgets, unless `epochs`")
    parser.add_argument("--model", type=json.loads, default={}, help="our model's settings, as JSON")
    parser.add_argument("--peer-python", help="the peers' interpreter; without it, only our side runs")
    parser.add_argument("--peer-seconds", type=float, default=300)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs, which `benchmarks.prediction` reads")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, seed in itertools.product(options.datasets, options.seeds):
            folder = (options.keep or Path(scratch)).resolve() / f"{name}-{seed}"
            for budget in options.seconds:
                model = ({} if "epochs" in options.model else {"minutes": budget / 60}) | options.model | {"seed": seed}
                print(f"{name}, seed {seed}, ours: {ours(folder / f'ours-{budget:g}', name, model)}", flush=True)
            if options.peer_python:
                result = peer(folder / "peer", name, options.peer_python, options.peer_seconds, seed)
                print(f"{name}, seed {seed}, peer: {result}", flush=True)
