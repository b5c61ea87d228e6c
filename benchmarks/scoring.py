"""`detection-assets score` beside pycocotools and faster-coco-eval, as whole processes, on synthetic data."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import SCRIPTS, measured

PEER = """
import sys
{imports}
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
print(evaluation.stats[0])
"""


def write_case(folder, images=5000):
    """Seven objects and 100 detections an image, in 80 classes. A third of the detections lie near an object."""
    random = np.random.default_rng(0)
    labels, results = [], []
    for image in range(1, images + 1):
        boxes, classes = random.uniform([0, 0, 8, 8], [400, 280, 240, 200], (100, 4)), random.integers(1, 81, 100)
        for box, key in zip(boxes[:7].round(2).tolist(), classes[:7].tolist(), strict=True):
            labels.append(
                {
                    "id": len(labels) + 1,
                    "image_id": image,
                    "category_id": key,
                    "bbox": box,
                    "area": box[2] * box[3],
                    "iscrowd": 0,
                }
            )
        near, noise, scores = np.arange(35) % 7, random.normal(0, 0.08, (35, 4)), random.random(100) ** 3
        boxes[:35], classes[:35], scores[:7] = (
            boxes[near] + noise * boxes[near][:, [2, 3, 2, 3]],
            classes[near],
            scores[:7] ** 0.05,
        )
        rows = zip(boxes.round(2).tolist(), classes.tolist(), scores.round(5).tolist(), strict=True)
        results += [{"image_id": image, "category_id": key, "bbox": box, "score": score} for box, key, score in rows]
    document = {
        "info": {},
        "images": [
            {"id": image, "file_name": f"{image}.jpg", "width": 640, "height": 480} for image in range(1, images + 1)
        ],
        "categories": [{"id": key, "name": f"class{key}"} for key in range(1, 81)],
    }
    (folder / "labels.json").write_text(json.dumps(document | {"annotations": labels}))
    (folder / "results.json").write_text(json.dumps(results))
    return folder / "labels.json", folder / "results.json"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="the peers' interpreter, for faster-coco-eval")
    python = parser.parse_args().peer_python
    with tempfile.TemporaryDirectory() as folder:
        files = write_case(Path(folder))
        ours = [SCRIPTS / "detection-assets", "score", *files]
        runs = [measured(*ours, "--metric", "coco_box_ap", "--json") for _ in range(3)]
        print(
            f"ours, COCO AP: {sorted(run[0] for run in runs)[1]:.2f} s (median of 3), "
            f"AP {json.loads(runs[0][2])[0]['value']}"
        )
        seconds = measured(*ours, "--report", Path(folder, "report.html"))[0]
        print(
            f"ours, every protocol, intervals and the report: {seconds:.1f} s, "
            f"{Path(folder, 'report.html').stat().st_size / 1e6:.1f} MB"
        )
        peers = {
            "pycocotools": (
                sys.executable,
                "from pycocotools.coco import COCO\nfrom pycocotools.cocoeval import COCOeval",
            )
        }
        peers |= (
            {"faster-coco-eval": (python, "from faster_coco_eval import COCO, COCOeval_faster as COCOeval")}
            if python
            else {}
        )
        for name, (interpreter, imports) in peers.items():
            seconds, _, output = measured(interpreter, "-c", PEER.format(imports=imports), *files)
            print(f"{name}: {seconds:.1f} s, AP {output.split()[-1]}", flush=True)
