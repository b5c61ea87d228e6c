"""The net under the readers: labels that are valid one by one, but absurd as a whole."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from detection_assets.errors import UserError
from detection_assets.geometry.boxes import XYXY, box_area
from detection_assets.settings.datasets import Oddity

_ENOUGH = 10  # objects or images; fewer prove nothing
_STACK = 8  # objects in one place
_MANY_CLASSES = 50


def doubts(images: pd.DataFrame, instances: pd.DataFrame, accepted: Collection[Oddity]) -> list[str]:
    """A sentence for each oddity: what was found, its likely cause, and the setting that decides.

    `instances.image` indexes `images`. Each given split is judged alone, since it may come from a file of its own.
    """
    objects = instances[~instances.is_crowd].join(images[["width", "height", "split"]], on="image")
    found = dict(_in_files(images, instances))
    for split, rows in objects.groupby(objects.split.fillna("")):
        found |= {name: f"in {split}, {text}" if split else text for name, text in _in_objects(rows)}
    return [f"{text} If it is right, set `plausible: {name}`." for name, text in found.items() if name not in accepted]


def check_plausible(found: list[str], dataset: object) -> None:
    """For a command, which has no audit to stop it."""
    if found:
        hint = "On the command line, a setting is `--set KEY=VALUE`."
        raise UserError(f"The labels of {dataset} are implausible: {' '.join(found)} {hint}")


def _in_objects(objects: pd.DataFrame) -> Iterator[tuple[Oddity, str]]:
    count = len(objects)
    boxes = objects[XYXY].to_numpy(float)
    areas = box_area(boxes)
    if (tiny := (areas < 1).sum()) > count / 2:
        yield "tiny_objects", f"{tiny:,} of {count:,} objects are smaller than a pixel. Are fractions given as pixels?"
    if count < _ENOUGH:
        return
    image_areas = (objects.width * objects.height).to_numpy(float)
    if (whole := ((image_areas > 0) & (areas >= 0.98 * image_areas)).sum()) >= 0.9 * count:
        cause = "Are they labels for whole images, or is a mask's ground read as its object (`mask_background`)?"
        yield "whole_images", f"{whole:,} of {count:,} objects fill their images. {cause}"
    if (stacked := _stacked(objects.image.to_numpy(), boxes)) > count / 2:
        cause = "Are they the shades of soft masks (`mask_values: binary`), or unfiltered predictions?"
        yield "stacked_objects", f"{stacked:,} of {count:,} objects lie on top of one another. {cause}"
    if (classes := objects.class_name.nunique()) > max(_MANY_CLASSES, 0.9 * count):
        cause = "Are objects' own names or colours read as classes (`class_attribute`, `mask_values`)?"
        yield "class_per_object", f"{count:,} objects have {classes:,} classes. {cause}"


def _stacked(images: np.ndarray, boxes: np.ndarray) -> int:
    """How many boxes share their rough size and place with several others. Sorting finds that without pairs."""
    octaves = np.log2((boxes[:, 2:] - boxes[:, :2]).clip(min=1)).round()
    places = ((boxes[:, :2] + boxes[:, 2:]) / 2 ** (octaves - 1)).round()  # in quarters of the box's size
    sizes = pd.DataFrame(np.column_stack([images, octaves, places])).value_counts()
    return int(sizes[sizes >= _STACK].sum())


def _in_files(images: pd.DataFrame, instances: pd.DataFrame) -> Iterator[tuple[Oddity, str]]:
    files = pd.Series(images.index.isin(instances.image), images.index).groupby(images.file).agg(["size", "any"])
    for file, size in files["size"][(files["size"] >= _ENOUGH) & ~files["any"]].head(1).items():
        yield "empty_file", f"{file} lists {size:,} images, but gives no object. Are they still to be labelled?"
