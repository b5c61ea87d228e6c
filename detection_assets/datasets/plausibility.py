"""The net under the readers: labels that are valid one by one, but absurd as a whole."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from detection_assets.errors import UserError
from detection_assets.geometry.boxes import XYXY, box_area
from detection_assets.settings.datasets import Oddity

_ENOUGH = 10  # objects or images; fewer prove nothing
_STACK = 8  # objects in one place
_MANY_CLASSES = 50


@dataclass
class _Counts:
    """Of one split's objects."""

    objects: int = 0
    tiny: int = 0
    whole: int = 0
    stacked: int = 0
    classes: set[str] = field(default_factory=set)

    def add(self, objects: pd.DataFrame, image_areas: np.ndarray) -> None:
        boxes = objects[XYXY].to_numpy(float)
        areas = box_area(boxes)
        self.objects += len(objects)
        self.tiny += (areas < 1).sum()
        self.whole += ((image_areas > 0) & (areas >= 0.98 * image_areas)).sum()
        self.stacked += _stacked(objects.image.to_numpy(), boxes)
        self.classes.update(objects.class_name.unique())


class Plausibility:
    """It takes the objects in batches of whole images, whose `image` is a row of `images`.

    Each given split is judged alone, since it may come from a file of its own.
    """

    def __init__(self, images: pd.DataFrame) -> None:
        self._areas = (images.width * images.height).to_numpy(float)
        self._splits, self._split_names = pd.factorize(images.split.fillna(""))
        self._counts: dict[str, _Counts] = defaultdict(_Counts)
        self._has_objects = np.zeros(len(images), bool)

    def add(self, instances: pd.DataFrame) -> None:
        self._has_objects[instances.image] = True
        objects = instances.loc[~instances.is_crowd, ["image", "class_name", *XYXY]]
        for split, rows in objects.groupby(self._splits[objects.image]):
            self._counts[self._split_names[split]].add(rows, self._areas[rows.image])

    def doubts(self, kept_images: pd.DataFrame, accepted: Collection[Oddity]) -> list[str]:
        """A sentence for each oddity: what was found, its likely cause, and the setting that decides."""
        found = dict(_in_files(kept_images.file, self._has_objects[kept_images.index]))
        for split, counts in sorted(self._counts.items()):
            found |= {name: f"in {split}, {text}" if split else text for name, text in _in_objects(counts)}
        doubts = {name: text for name, text in found.items() if name not in accepted}
        return [f"{text} If it is right, set `plausible: {name}`." for name, text in doubts.items()]


def check_plausible(found: list[str], dataset: object) -> None:
    """For a command, which has no audit to stop it."""
    if found:
        hint = "On the command line, a setting is `--set KEY=VALUE`."
        raise UserError(f"The labels of {dataset} are implausible: {' '.join(found)} {hint}")


def _in_objects(counts: _Counts) -> Iterator[tuple[Oddity, str]]:
    count = counts.objects
    if (tiny := counts.tiny) > count / 2:
        yield "tiny_objects", f"{tiny:,} of {count:,} objects are smaller than a pixel. Are fractions given as pixels?"
    if count < _ENOUGH:
        return
    if (whole := counts.whole) >= 0.9 * count:
        cause = "Are they labels for whole images, or is a mask's ground read as its object (`mask_background`)?"
        yield "whole_images", f"{whole:,} of {count:,} objects fill their images. {cause}"
    if (stacked := counts.stacked) > count / 2:
        cause = "Are they the shades of soft masks (`mask_values: binary`), or unfiltered predictions?"
        yield "stacked_objects", f"{stacked:,} of {count:,} objects lie on top of one another. {cause}"
    if (classes := len(counts.classes)) > max(_MANY_CLASSES, 0.9 * count):
        cause = "Are objects' own names or colours read as classes (`class_attribute`, `mask_values`)?"
        yield "class_per_object", f"{count:,} objects have {classes:,} classes. {cause}"


def _stacked(images: np.ndarray, boxes: np.ndarray) -> int:
    """How many boxes share their rough size and place with several others. Sorting finds that without pairs."""
    full = np.bincount(images - images.min())[images - images.min()] >= _STACK
    images = images[full]
    boxes = boxes[full]
    octaves = np.log2((boxes[:, 2:] - boxes[:, :2]).clip(min=1)).round()
    places = ((boxes[:, :2] + boxes[:, 2:]) / 2 ** (octaves - 1)).round()  # in quarters of the box's size
    sizes = pd.DataFrame(np.column_stack([images, octaves, places])).value_counts()
    return int(sizes[sizes >= _STACK].sum())


def _in_files(files: pd.Series, has_objects: np.ndarray) -> Iterator[tuple[Oddity, str]]:
    """Both are by image."""
    sizes = files[~has_objects].value_counts().sort_index()
    for file, size in sizes[sizes >= _ENOUGH].items():
        if not (files[has_objects] == file).any():
            yield "empty_file", f"{file} lists {size:,} images, but gives no object. Are they still to be labelled?"
            return
