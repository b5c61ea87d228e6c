"""What `auto` knows when it chooses."""

from typing import Self

import pandas as pd
from pydantic import BaseModel

from detection_assets.datasets.object_sizes import measure_objects, small_object_side
from detection_assets.datasets.streaming import AnyDataset
from detection_assets.store.stage import Facts

LARGE_CHANGE = 2  # a ratio, either way


class TrainStatistics(Facts):
    images: int
    objects: int
    classes: list[str]
    masks: bool
    crowded_image: int  # the objects in an image that is fuller than 95% of them
    small_object: float  # its side, as a share of its image's longer side
    photo_size: int  # the median longer side, in pixels
    aspect: float  # the mean of the shorter side over the longer

    @classmethod
    def of(cls, train: AnyDataset) -> Self:
        measured = measure_objects(train)
        objects = measured[~measured.is_crowd]
        sides = train.images[["width", "height"]].astype(float)
        return cls(
            images=len(train.images),
            objects=len(objects),
            classes=sorted(objects.class_name.unique()),
            masks=objects.has_mask.any(),
            crowded_image=objects.image.value_counts().quantile(0.95, interpolation="higher"),
            small_object=small_object_side(measured.side, measured.class_name),
            photo_size=round(sides.max(axis=1).median()),
            aspect=(sides.min(axis=1) / sides.max(axis=1)).mean(),
        )

    def resembles(self, other: Self) -> bool:
        """Whether a choice that was made for one still suits the other."""
        measures = {"images", "objects", "crowded_image", "small_object", "photo_size"}
        ratios = pd.Series(self.model_dump(include=measures)) / pd.Series(other.model_dump(include=measures))
        same_task = self.classes == other.classes and self.masks == other.masks
        return same_task and bool(ratios.between(1 / LARGE_CHANGE, LARGE_CHANGE).all())


class ProbeResult(Facts):
    """What published models make of a few training images, untrained. None where one could not serve anyway."""

    similarity: float  # between the images, from 0 to 1
    detector_ap: float | None = None
    segmenter_iou: float | None = None  # of its masks for the labels' boxes


class Survey(BaseModel):
    data_version: str  # of train, when it was taken
    statistics: TrainStatistics
    probe: ProbeResult
    cpu_power: float  # in the cores whose costs the plans count
