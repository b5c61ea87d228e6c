"""Time to accuracy beside Ultralytics' YOLO26n: the same machine, splits and input size, scored by pycocotools."""

import argparse
import contextlib
import io
import itertools
import json
import re
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.common import materialise, measured, prepare, project, real_data
from detection_assets.formats.base import numeric_ids
from detection_assets.formats.registry import write_dataset
from detection_assets.formats.results import coco_results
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


def stages(folder, name, model):
    """Aquarium's published figures are on `valid`, so there val and test change places."""
    data = prepare(project(folder / "given", path=real_data() / name))
    images = data.dataset().images
    swap = {"val": "test", "test": "val"} if name == "aquarium" else {}
    images.assign(split=images.split.replace(swap))[["image_id", "split"]].to_csv(folder / "splits.csv", index=False)
    return project(folder, path=real_data() / name, splits="splits.csv", models={"m": model})


def export(data, folder):
    dataset = data.dataset()
    write_dataset(dataset, folder / "coco", "coco")
    return dataset, folder / "coco/annotations/instances_test.json"


def ours(folder, name, model):
    size, shape, _ = DATASETS[name]
    data = stages(folder, name, {"image_size": size} | model)
    seconds, _, _ = measured(*materialise("*d/m/model"))
    predictions = ModelPipeline(data, "m").predictions()
    found = predictions.table().query("split == 'test'")
    dataset, labels = export(data, folder)
    ids = {Path(image["file_name"]).stem: image["id"] for image in json.loads(labels.read_text())["images"]}
    images = dataset.split("test").images
    sizes = {row.image_id: (row.width, row.height) for row in images.itertuples()}
    results = [
        result | {"image_id": ids[image_id]}
        for result, image_id in zip(
            coco_results(found, sizes, numeric_ids(dataset.class_ids, 1), {}), found.image_id, strict=True
        )
    ]
    return f"{seconds:.0f} s, {coco_ap(labels, results, shape)}, {predictions.model.provenance.training.epochs} epochs"


def peer(folder, name, python, seconds, seed):
    size, shape, backbone = DATASETS[name]
    weights = backbone if backbone == "own" else hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    _, labels = export(prepare(stages(folder, name, {})), folder)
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
