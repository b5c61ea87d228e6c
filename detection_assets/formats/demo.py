"""The demo: synthetic, overlapping shapes on textured ground, written as iMaterialist's CSV."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from detection_assets.formats.rle_csv import DESCRIPTIONS
from detection_assets.geometry import rle

CLASSES = ("disc", "square", "triangle", "star")
ATTRIBUTES = ("striped", "dotted", "outlined")
_SIZES = ((256, 192), (256, 176), (240, 192))  # width, height
_PATTERNS = ("striped", "dotted", None)
_FILL = 1
_OUTLINE = 2


class _Shape(NamedTuple):
    mask: np.ndarray  # (height, width) booleans: the part that no later shape covers
    class_id: int
    attribute_ids: list[int]


def generate(folder: Path, count: int = 320, seed: int = 0) -> None:
    """Write `count` images with their labels. An image depends only on the seed and its number."""
    (folder / "train").mkdir(parents=True, exist_ok=True)
    with (folder / "train.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ImageId", "EncodedPixels", "Height", "Width", "ClassId", "AttributesIds"])
        for number in range(count):
            pixels, shapes = _scene(np.random.default_rng([seed, number]))
            name = f"synthetic_{number:04}"
            height, width = pixels.shape[:2]
            Image.fromarray(pixels).save(folder / "train" / f"{name}.jpg", quality=92)
            for mask, class_id, attribute_ids in shapes:
                runs = rle.format_runs(rle.from_crop(mask, 0, 0, height, width))
                writer.writerow([name, runs, height, width, class_id, ",".join(map(str, attribute_ids))])
    descriptions = {
        "categories": [{"id": key, "name": name} for key, name in enumerate(CLASSES)],
        "attributes": [{"id": key, "name": name} for key, name in enumerate(ATTRIBUTES)],
    }
    (folder / DESCRIPTIONS).write_text(json.dumps(descriptions, indent=1))


def _scene(random: np.random.Generator) -> tuple[np.ndarray, list[_Shape]]:
    """A (height, width, 3) uint8 image, and the shapes on it."""
    width, height = _SIZES[random.integers(len(_SIZES))]
    pixels = np.zeros((height, width, 3)) + random.uniform(70, 150, 3)
    for cells, strength in ((4, 0.22), (16, 0.12), (64, 0.08)):
        noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
        pixels += strength * (np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC)) - 128.0)
    rows, columns = np.mgrid[:height, :width]
    shapes: list[_Shape] = []
    for _ in range(random.integers(2, 7)):
        class_id = int(random.integers(len(CLASSES)))
        radius = random.uniform(20, 44)
        centre = random.uniform(radius * 0.8, np.array([width, height]) - radius * 0.8)
        canvas = Image.new("L", (width, height))
        corners = (centre + radius * _corners(CLASSES[class_id], random.uniform(0, 2 * np.pi))).ravel().tolist()
        ImageDraw.Draw(canvas).polygon(corners, fill=_FILL, outline=_OUTLINE, width=4)
        mask = np.asarray(canvas) > 0
        if any((earlier.mask & mask).sum() > 0.25 * earlier.mask.sum() for earlier in shapes):
            continue
        colour = random.permutation([random.uniform(200, 255), random.uniform(0, 255), random.uniform(20, 90)])
        pixels[mask] = colour
        pattern = None
        outlined = False
        if CLASSES[class_id] != "star":  # stars never carry attributes, as some of a real dataset's classes do not
            pattern = _PATTERNS[random.integers(len(_PATTERNS))]
            outlined = random.random() < 0.4
        attribute_ids = []
        if pattern == "striped":
            pixels[mask & ((rows + columns) % 14 < 5)] = colour * 0.35
            attribute_ids.append(ATTRIBUTES.index("striped"))
        if pattern == "dotted":
            pixels[mask & ((rows % 11 - 5) ** 2 + (columns % 11 - 5) ** 2 < 8)] = 255
            attribute_ids.append(ATTRIBUTES.index("dotted"))
        if outlined:
            pixels[np.asarray(canvas) == _OUTLINE] = 10
            attribute_ids.append(ATTRIBUTES.index("outlined"))
        shapes = [earlier._replace(mask=earlier.mask & ~mask) for earlier in shapes]
        shapes.append(_Shape(mask, class_id, attribute_ids))
    return pixels.clip(0, 255).astype(np.uint8), shapes


def _corners(shape: str, turn: float) -> np.ndarray:
    """The (n, 2) corners of a shape of about unit radius around the origin, turned by `turn` radians."""
    radii = {"disc": [0.85] * 40, "square": [1.0] * 4, "triangle": [1.1] * 3, "star": [1.1, 0.5] * 5}[shape]
    angles = turn + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.array(radii)[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
