"""Run in the peers' environment: train Ultralytics' nano model on a COCO export, and write its test predictions.

Arguments: the export's folder, the image size, seconds, a seed, and `box` or `mask`.
"""

import json
import os
import sys
import time
from pathlib import Path

STARTED = time.perf_counter()
folder, size, seconds, seed, shape = Path(sys.argv[1]), *sys.argv[2:]
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))  # Ultralytics would set it to 1

import cv2  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import ultralytics  # noqa: E402
from pycocotools import mask as coco_mask  # noqa: E402
from pycocotools.coco import COCO  # noqa: E402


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


converting = time.perf_counter()
splits = {split: write_labels(split) for split in ("train", "val", "test")}
STARTED += time.perf_counter() - converting  # its users' labels are already in its format
labels = splits["test"]
config = {"path": str(folder), "train": "images/train", "val": "images/val"}
(folder / "data.yaml").write_text(json.dumps(config | {"names": [entry["name"] for entry in labels.cats.values()]}))

ultralytics.settings.update(sync=False)
model = ultralytics.YOLO("yolo26n-seg.yaml" if shape == "mask" else "yolo26n.yaml")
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
print(f"TRAINED {time.perf_counter() - STARTED:.1f}")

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
