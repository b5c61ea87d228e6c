"""The demo: synthetic, overlapping shapes on textured ground, written as iMaterialist's CSV."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from detection_assets.formats.rle_csv import DESCRIPTIONS
from detection_assets.geometry import rle

CLASSES = ("disc", "square", "triangle", "star")
ATTRIBUTES = ("striped", "dotted", "outlined")
_SIZES = ((256, 192), (256, 176), (240, 192))


def generate(folder: Path, count: int = 320, seed: int = 0) -> None:
    """Write `count` images with their labels. An image depends only on the seed and its number."""
    (folder / "train").mkdir(parents=True, exist_ok=True)
    with (folder / "train.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ImageId", "EncodedPixels", "Height", "Width", "ClassId", "AttributesIds"])
        for number in range(count):
            pixels, objects = _scene(np.random.default_rng([seed, number]))
            name, (height, width) = f"synthetic_{number:04}", pixels.shape[:2]
            Image.fromarray(pixels).save(folder / "train" / f"{name}.jpg", quality=92)
            for mask, class_id, attribute_ids in objects:
                runs = rle.format_runs(rle.from_crop(mask, 0, 0, height, width))
                writer.writerow([name, runs, height, width, class_id, ",".join(map(str, attribute_ids))])
    names = {"categories": CLASSES, "attributes": ATTRIBUTES}
    descriptions = {kind: [{"id": key, "name": name} for key, name in enumerate(own)] for kind, own in names.items()}
    (folder / DESCRIPTIONS).write_text(json.dumps(descriptions, indent=1))


def _scene(random: np.random.Generator) -> tuple[np.ndarray, list[tuple[np.ndarray, int, list[int]]]]:
    width, height = _SIZES[random.integers(len(_SIZES))]
    pixels = np.zeros((height, width, 3)) + random.uniform(70, 150, 3)
    for cells, strength in ((4, 0.22), (16, 0.12), (64, 0.08)):
        noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
        pixels += strength * (np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC)) - 128.0)
    rows, columns = np.mgrid[:height, :width]
    objects: list[tuple[np.ndarray, int, list[int]]] = []
    for _ in range(random.integers(2, 7)):
        class_id, radius = int(random.integers(len(CLASSES))), random.uniform(20, 44)
        centre = random.uniform(radius * 0.8, np.array([width, height]) - radius * 0.8)
        canvas = Image.new("L", (width, height))
        corners = (centre + radius * _corners(CLASSES[class_id], random.uniform(0, 2 * np.pi))).ravel().tolist()
        ImageDraw.Draw(canvas).polygon(corners, fill=1, outline=2, width=4)
        mask = np.asarray(canvas) > 0
        if any((earlier & mask).sum() > 0.25 * earlier.sum() for earlier, _, _ in objects):
            continue
        colour = random.permutation([random.uniform(200, 255), random.uniform(0, 255), random.uniform(20, 90)])
        pixels[mask] = colour
        # Stars never carry attributes, as some of a real dataset's classes do not.
        pattern, outlined = (random.integers(3), random.random() < 0.4) if class_id != 3 else (2, False)
        if pattern == 0:
            pixels[mask & ((rows + columns) % 14 < 5)] = colour * 0.35
        if pattern == 1:
            pixels[mask & ((rows % 11 - 5) ** 2 + (columns % 11 - 5) ** 2 < 8)] = 255
        if outlined:
            pixels[np.asarray(canvas) == 2] = 10
        objects = [(earlier & ~mask, *labels) for earlier, *labels in objects]  # type: ignore[misc]
        objects.append((mask, class_id, [key for key, has in enumerate([pattern == 0, pattern == 1, outlined]) if has]))
    return pixels.clip(0, 255).astype(np.uint8), objects


def _corners(shape: str, turn: float) -> np.ndarray:
    radii = {"disc": [0.85] * 40, "square": [1.0] * 4, "triangle": [1.1] * 3, "star": [1.1, 0.5] * 5}[shape]
    angles = turn + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.array(radii)[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
