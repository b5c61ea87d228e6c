"""Make a project with the first release, then use it with this checkout as that release's manual says to.

It needs git's history. Every kind of model is trained briefly, on synthetic images.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image
from pycocotools import mask as coco_mask

from benchmarks.common import SCRIPTS, materialise, measured, project
from detection_assets.formats import demo

RELEASE = "cc72810"
CHECKOUT = Path(__file__).parents[1]
# Each size is over a quarter of the photos'. Below that, the release decoded JPEGs coarsely, as the changelog says.
MODELS = {
    "grid": {"image_size": 128, "epochs": 12},
    "rcnn": {"kind": "mask_rcnn", "image_size": 96, "epochs": 2, "channels": 32},
    "yolo": {"kind": "yolo_v1", "image_size": 96, "epochs": 6, "grid_size": 3, "tta": True},
    "detr": {
        "kind": "huggingface",
        "checkpoint": "facebook/detr-resnet-50",
        "image_size": 128,
        "epochs": 1,
        "masks": False,
        "learning_rate": 1e-6,  # so that it keeps what it knows
    },
    "tuned": {"image_size": 96, "epochs": 1, "channels": 16, "search": {"space": {"seed": [1, 2]}, "trials": 2}},
    "both": {"kind": "ensemble", "members": ["grid", "rcnn"]},
}
# That release did not record a search's space, and did not follow a checkpoint's processor.
RETRAINED = ("tuned", "detr")
VIEWS = [
    "images",
    "instances",
    "problems",
    "predictions",
    "metrics",
    "metric_history",
    "releases",
    "suggestions",
]


def cli(*arguments):
    return subprocess.run(
        [SCRIPTS / "detection-assets", *arguments], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def answers():
    tables = {view: cli("sql", f"FROM {view}", "--json") for view in VIEWS}
    tables["the champion's detections"] = cli("predict", "d", "new/train", "--json")
    tables["epochs"] = cli("sql", f"FROM epochs WHERE model NOT IN {RETRAINED}", "--json")
    for name in MODELS:
        tables[f"{name}'s detections"] = cli("predict", "d", "new/train", "--model", name, "--min-score", "0", "--json")
    return {name: pd.DataFrame(json.loads(text)) for name, text in tables.items()}


def moved_pixels(old, new):
    """Of each mask that differs. `mask_rcnn` now runs through ONNX, which may round a borderline pixel otherwise."""
    assert old.rle.isna().equals(new.rle.isna())
    for before, row in zip(old.rle, new.itertuples(), strict=True):
        if pd.notna(before) and before != row.rle:
            size = [row.image_height, row.image_width]
            first, second = (coco_mask.decode({"size": size, "counts": counts}) for counts in (before, row.rle))
            yield int((first != second).sum())


def expect(old, new, names):
    for name in names:
        assert len(old[name]), f"{name} is empty, so it shows nothing"
        columns = old[name].columns.drop("rle") if name.endswith("detections") else old[name].columns
        pd.testing.assert_frame_equal(new[name][columns], old[name][columns], atol=1e-4, obj=name)
        moved = max(moved_pixels(old[name], new[name]), default=0) if name.endswith("detections") else 0
        assert moved <= 2, f"a mask of {name} differs in {moved} pixels"
        print(f"  {name}: the same {len(old[name])} rows" + (f", with masks within {moved} pixels" if moved else ""))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch, "release")
        release.mkdir()
        archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "x"], input=archive, cwd=release, check=True)
        pinned = ["--constraint", release / "constraints.txt"]
        measured(sys.executable, "-m", "pip", "install", *pinned, "--target", release, "plotly")  # only it needs that
        home = Path(scratch, "project")
        demo.generate(home / "data", count=80)
        demo.generate(home / "new", count=5, seed=1)
        Image.new("RGB", (64, 64)).save(home / "data/train/unlabelled.jpg")  # for the `problems` view
        known_to_detr = {"disc": "sports ball", "square": "book", "triangle": "kite"}
        entry = {"path": "data", "unlabelled": "new/train", "rename_classes": known_to_detr, "models": MODELS}
        project(home, **entry)
        os.chdir(home)

        os.environ["PYTHONPATH"] = str(release)
        measured(*materialise("*"))
        cli("splits", "d", "splits.csv")
        project(home, **entry, gate={"baseline": "baseline.json", "models": ["grid"]})
        cli("baseline", "d")
        old = answers()

        del os.environ["PYTHONPATH"]
        print("Before any run:")
        expect(old, answers(), old)
        measured(*materialise("*"))
        print("After a run, which passed the old baseline:")
        new = answers()
        detections = [name for name in old if name.endswith("detections") and not name.startswith(RETRAINED)]
        expect(old, new, ["images", "instances", "epochs", *detections])
        for name in ("releases", "metric_history"):
            assert len(old[name].merge(new[name][old[name].columns])) == len(old[name]), name
            print(f"  {name}: all {len(old[name])} rows, and {len(new[name]) - len(old[name])} more")

        Path("data/store/champions").mkdir(parents=True)
        exports = home / "store/artifacts/d/grid/export"  # the champion may be of a kind that has no ONNX file
        Path("data/store/champions/cells").symlink_to(exports / (exports / "CURRENT").read_text())
        Path("photos").symlink_to("new/train")
        Path("photo.jpg").symlink_to("new/train/synthetic_0000.jpg")
        examples = re.findall(r"```python\n(.*?)```", (release / "docs/retraining.md").read_text(), re.DOTALL)
        for example in examples:
            measured(sys.executable, "-c", example)
        print(f"Its manual's {len(examples)} Python examples ran")
        override = {"ops": {"d__grid__model": {"config": {"epochs": 2, "force": True}}}}
        accept = {"ops": {"d__audit": {"config": {"accept_shrink": True}}}}
        measured(*materialise("*d/audit"), "--config-json", json.dumps(accept))
        cli("predict", "d", "photos", "--csv", "found.csv", "--coco", "found.json", "--draw", "drawn")
        cli("splits", "d", "again.csv")
        assert Path("again.csv").read_bytes() == Path("splits.csv").read_bytes()
        cli("baseline", "d")
        measured(*materialise("*d/grid/metrics"), "--config-json", json.dumps(override))
        for written in ("coco", "voc", "yolo", "rle_csv"):
            cli("convert", "d", f"as_{written}", "--to", written)
        upgrade_step = ["--set", f"rename_classes={json.dumps(known_to_detr)}"]
        cli("score", "new", "found.json", "--report", "report.html", "--against", "found.json", *upgrade_step)
        cli("add", "as_voc", "--name", "again")
        print("Its manual's commands ran")
