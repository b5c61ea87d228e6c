"""A dataset whose objects stay in their file, and are read a part at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from detection_assets.datasets.dataset import Dataset, LabelIds
from detection_assets.store import tables
from detection_assets.store.spilling import Regrouping

PART_OBJECTS = 1 << 16


def part_numbers(object_counts: np.ndarray) -> np.ndarray:
    """For each image: its part, which is a run of images that hold about `PART_OBJECTS` together."""
    return (object_counts.cumsum() - object_counts) // PART_OBJECTS


@dataclass(frozen=True)
class StreamedDataset:
    without_objects: Dataset
    path: Path  # of an `INSTANCES` table
    owners: np.ndarray  # for each row there: its image's position in `images`, or -1 if it is another's
    scratch: Path  # a folder, with room for a copy of the table

    @property
    def images(self) -> pd.DataFrame:
        return self.without_objects.images

    @property
    def classes(self) -> list[str]:
        return self.without_objects.classes

    @property
    def attribute_ids(self) -> LabelIds:
        return self.without_objects.attribute_ids

    def parts(self) -> Iterator[Dataset]:
        """Runs of the images, with all their objects in the same order. There is at least one."""
        for number in np.unique(self._part_numbers).tolist() or [0]:
            start, end = np.searchsorted(self._part_numbers, [number, number + 1])
            table = self._regrouped.part(number).sort_by("image")
            image_ids = self.images.image_id.array.take(table["image"].to_numpy())
            instances = table.drop_columns("image").to_pandas().assign(image_id=image_ids)
            yield replace(self.without_objects, images=self.images[start:end], instances=instances)

    def of_images(self, images: pd.DataFrame) -> Dataset:
        """In memory."""
        instances = pd.concat([part.of_images(images).instances for part in self.parts()], ignore_index=True)
        return replace(self.without_objects, images=images.reset_index(drop=True), instances=instances)

    @cached_property
    def _part_numbers(self) -> np.ndarray:
        return part_numbers(np.bincount(self.owners[self.owners >= 0], minlength=len(self.images)))

    @cached_property
    def _regrouped(self) -> Regrouping:
        regrouped = Regrouping(tables.OWNED_INSTANCES, self.scratch)
        for rows, batch in tables.read_batches(self.path):
            owners = self.owners[rows]
            owned = batch.append_column("image", pa.array(owners, pa.int64())).filter(owners >= 0)
            regrouped.add(owned, self._part_numbers[owners[owners >= 0]])
        return regrouped


AnyDataset = Dataset | StreamedDataset
