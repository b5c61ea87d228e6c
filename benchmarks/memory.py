"""Peak memory from files to metrics, on synthetic 12-megapixel photos with 100 masks each."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import materialise, measured, project
from detection_assets.geometry import rle
from detection_assets.pipeline.model import ModelPipeline


def write_photos(folder, count=24):
    folder.mkdir()
    rows, random = ["ImageId,EncodedPixels"], np.random.default_rng(0)
    for number in range(count):
        pixels = np.full((3000, 4000, 3), 60, np.uint8)
        for _ in range(100):
            side, left, top = random.integers([100, 0, 0], [400, 3600, 2600]).tolist()
            disc = np.hypot(*np.mgrid[:side, :side] - side / 2) < side / 2
            pixels[top : top + side, left : left + side][disc] = random.integers(100, 256, 3)
            rows.append(f"{number},{rle.format_runs(rle.from_crop(disc, left, top, 3000, 4000))}")
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    (folder / "labels.csv").write_text("\n".join(rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder, "data"))
        for kind in ("grid", "mask_rcnn"):
            data = project(folder, path="data", models={kind: {"kind": kind, "epochs": 2}})
            seconds, megabytes, _ = measured(*materialise(f"*d/{kind}/report"))
            predictions = ModelPipeline(data, kind).predictions()
            print(
                f"{kind} at {predictions.model.card.image_size} px, "
                f"{predictions.artifact.facts.detections} masks predicted: "
                f"{megabytes:.0f} MB, {seconds:.0f} s",
                flush=True,
            )
