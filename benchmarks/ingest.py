"""Reading synthetic datasets: beside supervision, at iMaterialist's scale, and as the data grows."""

import argparse
import io
import json
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import materialise, measured, project, step_seconds
from detection_assets.formats.loading import load_dataset
from detection_assets.formats.registry import write_dataset
from detection_assets.settings.datasets import ReadingSettings

# Each prints the seconds that loading takes, after its imports.
OURS = """
import sys, time
from detection_assets.formats.loading import ReadingSettings, load_dataset
started = time.perf_counter()
dataset, _ = load_dataset(ReadingSettings(path=sys.argv[1], format=sys.argv[2]))
print(time.perf_counter() - started, len(dataset.instances))
"""
SUPERVISION = """
import sys, time, supervision
root, loader = sys.argv[1], supervision.DetectionDataset
load, arguments = {
    "voc": (loader.from_pascal_voc, ["images", "Annotations"]),
    "yolo": (loader.from_yolo, ["images", "labels", "data.yaml"]),
    "coco": (loader.from_coco, ["images", "coco.json"]),
    "labelme": (loader.from_labelme, ["images", "json"]),
}[sys.argv[2]]
started = time.perf_counter()
dataset = load(*(f"{root}/{argument}" for argument in arguments))
print(time.perf_counter() - started, sum(map(len, dataset.annotations.values())))
"""


def jpeg(random, size, **options):
    buffer = io.BytesIO()
    photo = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize(size, Image.BILINEAR)
    photo.save(buffer, "JPEG", **options)
    return buffer.getvalue()


@cache
def bands(scale):
    """A JPEG's header, and for each fifth of a photo many that can stand there. Restart markers part them."""
    random = np.random.default_rng(0)
    photos = [jpeg(random, (320 * scale, 240 * scale), quality=40, restart_marker_rows=3 * scale) for _ in range(2000)]
    start = photos[0].index(b"\xff\xda") + 14  # of the pixels
    return photos[0][:start], [re.findall(rb".*?\xff[\xd0-\xd9]", photo[start:], re.DOTALL) for photo in photos]


def quick_jpeg(random, scale):
    """Put together without an encoder, which would take half an hour for a million."""
    header, photos = bands(scale)
    return header + b"".join(photos[photo][band] for band, photo in enumerate(random.integers(len(photos), size=5)))


def write_boxes(root, numbers, formats, scale=1):
    """Distinct 320×240 photos with seven boxes each. Only YOLO's labels fit photos of another `scale`."""
    for name in ("images", "labels", "Annotations", "json"):
        (root / name).mkdir(parents=True, exist_ok=True)
    coco = {"images": [], "annotations": [], "categories": [{"id": key, "name": f"class{key}"} for key in range(20)]}
    for number in numbers:
        random = np.random.default_rng(number)
        (root / f"images/{number}.jpg").write_bytes(quick_jpeg(random, scale))
        rows = random.integers([0, 1, 1, 10, 10], [20, 200, 120, 100, 100], (7, 5)).tolist()
        if "yolo" in formats:
            lines = [
                f"{key} {(x + w / 2) / 320:.6f} {(y + h / 2) / 240:.6f} {w / 320:.6f} {h / 240:.6f}\n"
                for key, x, y, w, h in rows
            ]
            (root / f"labels/{number}.txt").write_text("".join(lines))
        if "voc" in formats:
            objects = "".join(
                f"<object><name>class{key}</name><difficult>0</difficult><bndbox><xmin>{x + 1}</xmin>"
                f"<ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
                for key, x, y, w, h in rows
            )
            head = f"<filename>{number}.jpg</filename><size><width>320</width><height>240</height></size>"
            (root / f"Annotations/{number}.xml").write_text(f"<annotation>{head}{objects}</annotation>")
        if "labelme" in formats:
            shapes = [
                {"label": f"class{key}", "points": [[x, y], [x + w, y + h]], "shape_type": "rectangle"}
                for key, x, y, w, h in rows
            ]
            head = {"imagePath": f"../images/{number}.jpg", "imageHeight": 240, "imageWidth": 320}
            (root / f"json/{number}.json").write_text(json.dumps({"shapes": shapes} | head))
        if "coco" in formats:
            coco["images"].append({"id": number, "file_name": f"{number}.jpg", "width": 320, "height": 240})
            coco["annotations"] += [
                {
                    "id": 7 * number + row,
                    "image_id": number,
                    "category_id": key,
                    "bbox": box,
                    "area": box[2] * box[3],
                    "iscrowd": 0,
                }
                for row, (key, *box) in enumerate(rows)
            ]
    (root / "data.yaml").write_text(json.dumps({"names": [entry["name"] for entry in coco["categories"]]}))
    if "coco" in formats:
        (root / "coco.json").write_text(json.dumps(coco))


def formats(folder, options):
    shared = ["voc", "yolo", "coco", "labelme"]  # with supervision
    write_boxes(folder / "all", range(20_000), shared)
    dataset, _ = load_dataset(ReadingSettings(path=folder / "all", format="coco"))
    for name in (*shared, "cvat", "label_studio"):
        root = folder / ("all" if name in shared else name)
        if name not in shared:
            write_dataset(dataset, root, name)
        sides = {"ours": (sys.executable, OURS)}
        sides |= {"supervision": (options.peer_python, SUPERVISION)} if options.peer_python and name in shared else {}
        for side, (python, script) in sides.items():
            seconds, objects = measured(python, "-c", script, root, name)[2].split()[-2:]
            print(f"{name}, 20,000 images, {side}: {float(seconds):.2f} s for {objects} objects", flush=True)


def imaterialist(folder, _):
    """330,000 elliptical masks on 45,000 distinct 4-megapixel JPEGs, which are smooth and so small."""
    random, (width, height) = np.random.default_rng(0), (1664, 2496)
    (folder / "data/train").mkdir(parents=True)
    photo, shapes = jpeg(random, (width, height)), []
    for _ in range(1000):
        columns = np.arange(across := int(random.integers(40, 520)))
        half = (random.integers(40, 900) * np.sqrt(1 - (2 * (columns + 0.5) / across - 1) ** 2)).astype(int) + 1
        starts = (columns + random.integers(width - across)) * height + 1248 - half
        shapes.append(" ".join(map(str, np.stack([starts, 2 * half], axis=1).ravel())))
    with (folder / "data/train.csv").open("w") as file:
        file.write("ImageId,EncodedPixels,Height,Width,ClassId,AttributesIds\n")
        for row in range(330_000):
            file.write(f'{row * 45 // 330:06},{shapes[row % 1000]},{height},{width},{row % 46},"{row % 294},7"\n')
    for number in range(45_000):  # a comment segment makes each file's content its own
        (folder / f"data/train/{number:06}.jpg").write_bytes(photo[:2] + b"\xff\xfe\0\x08%06d" % number + photo[2:])
    data = project(folder, path="data")
    seconds, megabytes, _ = measured(*materialise("*d/masks"))
    sizes = (
        f"{(folder / 'data/train.csv').stat().st_size / 1e9:.2f} GB of CSV, {45e3 * len(photo) / 1e9:.1f} GB of JPEG"
    )
    print(f"{data.masks().facts.with_masks:,} masks ({sizes}): {seconds:.1f} s, {megabytes:.0f} MB")


def growth(folder, options):
    """By default it needs 12 GB in the temporary folder."""
    written = 0
    for first in options.images:
        data = project(folder / str(first), path=folder / "data")
        for count in (first, first + first // 100):
            write_boxes(folder / "data", range(written, count), ["yolo"], options.scale)
            written = count
            seconds, megabytes, _ = measured(*materialise("*d/audit"))
            steps = ", ".join(f"{step} {spent:.0f} s" for step, spent in step_seconds().items())
            decoded = data.copies(data.photos()).facts.images_decoded
            print(
                f"{count:,} images to the audit: {seconds:.1f} s, {megabytes:.0f} MB, {decoded:,} decoded; {steps}",
                flush=True,
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (formats, imaterialist, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--peer-python")
    parser.add_argument("--images", nargs="+", type=int, default=[100_000, 1_000_000], help="of `growth`, ascending")
    parser.add_argument("--scale", type=int, default=1, help="of its photos, where 1 is 320×240")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), options)
