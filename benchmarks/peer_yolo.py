"""Run in the peers' environment: train Ultralytics' nano model on a COCO export, and write its test predictions.

Arguments: the export's folder, the image size, seconds, a seed, `box` or `mask`, and the backbone: `own`, from
scratch, or a .safetensors file of an ImageNet ResNet-18.
"""

import json
import os
import sys
import time
from pathlib import Path

STARTED = time.perf_counter()
folder, size, seconds, seed, shape, backbone = Path(sys.argv[1]), *sys.argv[2:]
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))  # Ultralytics would set it to 1

import cv2  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import torchvision  # noqa: E402
import ultralytics  # noqa: E402
from pycocotools import mask as coco_mask  # noqa: E402
from pycocotools.coco import COCO  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from ultralytics.nn.tasks import yaml_model_load  # noqa: E402


def write_labels(split):
    """Polygons are traced by OpenCV, because it is OpenCV that fills them again."""
    labels = COCO(folder / f"annotations/instances_{split}.json")
    (folder / "labels" / split).mkdir(parents=True, exist_ok=True)
    for image in labels.imgs.values():
        rows = []
        for annotation in labels.imgToAnns[image["id"]]:
            x, y, width, height = annotation["bbox"]
            points = np.array([[x + width / 2, y + height / 2], [width, height]])
            if shape == "mask":
                contours, _ = cv2.findContours(labels.annToMask(annotation), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
                points = max(contours, key=len)[:, 0] + 0.5
            if shape == "box" or len(points) >= 3:
                values = (points / [image["width"], image["height"]]).ravel()
                rows.append(" ".join(map(str, [list(labels.cats).index(annotation["category_id"]), *values])))
        (folder / "labels" / split / Path(image["file_name"]).with_suffix(".txt")).write_text("\n".join(rows))
    return labels


def on_resnet(weights):
    """YOLO26n's neck and head on torchvision's ResNet-18, through the layer that Ultralytics has for that."""
    config = yaml_model_load("yolo26n.yaml")
    taps = {4: 1, 6: 2, 10: 3}  # its backbone's three outputs, and where they now stand

    def moved(source):
        return [moved(each) for each in source] if isinstance(source, list) else taps.get(source, max(source - 7, -1))

    config["backbone"] = [[-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]]]
    config["backbone"] += [[0, 1, "Index", [width, place]] for width, place in ((128, 6), (256, 7), (512, 8))]
    config["head"] = [[moved(source), *rest] for source, *rest in config["head"]]
    (folder / "resnet26n.yaml").write_text(json.dumps(config))
    built, resnet = ultralytics.YOLO(folder / "resnet26n.yaml"), torchvision.models.resnet18()
    resnet.load_state_dict(load_file(weights))
    built.model.model[0].m.load_state_dict(torch.nn.Sequential(*list(resnet.children())[:-2]).state_dict())
    built.save(folder / "start.pt")
    return ultralytics.YOLO(folder / "start.pt")


converting = time.perf_counter()
splits = {split: write_labels(split) for split in ("train", "val", "test")}
STARTED += time.perf_counter() - converting  # its users' labels are already in its format
labels = splits["test"]
config = {"path": str(folder), "train": "images/train", "val": "images/val"}
(folder / "data.yaml").write_text(json.dumps(config | {"names": [entry["name"] for entry in labels.cats.values()]}))

ultralytics.settings.update(sync=False)
own = "yolo26n-seg.yaml" if shape == "mask" else "yolo26n.yaml"
model, batch_ends = ultralytics.YOLO(own) if backbone == "own" else on_resnet(backbone), []
model.add_callback("on_train_batch_end", lambda trainer: batch_ends.append(time.perf_counter()))
model.add_callback("on_train_start", lambda trainer: torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"])))
# A step for every batch and no validation until the end: a short budget is best spent on updates.
options = {
    "batch": 8,
    "nbs": 8,
    "val": False,
    "cache": "ram",
    "plots": False,
    "amp": torch.cuda.is_available(),
    "mask_ratio": 2,
}
model.train(
    data=folder / "data.yaml",
    imgsz=int(size),
    time=float(seconds) / 3600,
    seed=int(seed),
    project=folder / "runs",
    **options,
)
print(f"TRAINED {time.perf_counter() - STARTED:.1f} RATE {options['batch'] / np.median(np.diff(batch_ends)):.1f}")
model.save(folder / "peer.pt")

results = []
for image in labels.imgs.values():
    [found] = model.predict(
        folder / "images/test" / image["file_name"], imgsz=int(size), conf=0.001, retina_masks=True, verbose=False
    )
    for row, (x1, y1, x2, y2, score, label) in enumerate(found.boxes.data.tolist()):
        result = {
            "image_id": image["id"],
            "category_id": list(labels.cats)[int(label)],
            "score": score,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
        }
        if shape == "mask":
            mask = coco_mask.encode(np.asfortranarray(found.masks.data[row].cpu().numpy().astype(np.uint8)))
            result["segmentation"] = mask | {"counts": mask["counts"].decode()}
        results.append(result)
(folder / "peer.json").write_text(json.dumps(results))
