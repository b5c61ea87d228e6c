"""A clean dataset in memory."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

LabelIds = dict[str, int | str | None]  # every name in order, with the id that the labels give it, if any


class Dialect(BaseModel):
    """The form that the labels had, in which predictions are written and read."""

    model_config = ConfigDict(frozen=True)

    header: list[str] | None = None  # of a CSV
    id_has_suffix: bool = False
    rle_order: Literal["column", "row"] | None = None
    competition: str | None = None
    counts_from_0: bool = False  # the classes' ids are only their places, as in YOLO


@dataclass(frozen=True)
class Dataset:
    """`images` and `instances` have the columns of the SQL views of those names.

    Once it is split, each image has a `group` that no split boundary may cut. `aliases` then has the `content_hash`
    and `group` of the other files that have belonged to a group: those set aside, and those that have gone.
    """

    images: pd.DataFrame
    instances: pd.DataFrame
    class_ids: LabelIds
    attribute_ids: LabelIds = field(default_factory=dict)
    dialect: Dialect = field(default_factory=Dialect)
    aliases: pd.DataFrame | None = None

    @property
    def classes(self) -> list[str]:
        return list(self.class_ids)

    @property
    def has_masks(self) -> bool:
        return bool(self.instances.rle.notna().any())

    @property
    def has_scored_objects(self) -> bool:
        """Whether any object can be missed, which crowds and difficult ones cannot."""
        return not (self.instances.is_crowd | self.instances.is_difficult).all()

    def parts(self) -> Iterator[Self]:
        """As a `StreamedDataset` has them."""
        yield self

    def of_images(self, images: pd.DataFrame) -> Self:
        # `isin` is many times slower with a long list of texts.
        instances = self.instances[pd.Index(images.image_id.unique()).get_indexer(self.instances.image_id) >= 0]
        return replace(self, images=images.reset_index(drop=True), instances=instances.reset_index(drop=True))

    def by_source(self, fewest: int = 2) -> dict[str, Self]:
        """Empty if the images come from fewer sources than that."""
        if "source" not in self.images or self.images.source.nunique() < fewest:
            return {}
        return {name: self.of_images(images) for name, images in self.images.groupby("source", sort=False)}

    def unknown(self, classes: Sequence[str]) -> np.ndarray:
        """Booleans by (image, class): whether nobody has looked for that class in that image."""
        if "unknown_classes" not in self.images:
            return np.zeros((len(self.images), len(classes)), bool)
        return multi_hot(self.images.unknown_classes, classes)

    def split(self, *names: str) -> Self:
        return self.of_images(self.images[self.images.split.isin(names)])

    def unseen(self, trained_on: Collection[str]) -> Self:
        """The images whose group has never held a file with one of these content hashes."""
        files = pd.concat([self.images[["content_hash", "group"]], self.aliases])
        seen_groups = files.group[files.content_hash.isin(trained_on)]
        return self.of_images(self.images[~self.images.group.isin(seen_groups)])

    def objects_with_images(self) -> pd.DataFrame:
        """The instances, each with its image's columns."""
        return self.instances.merge(self.images, on="image_id", how="left")


def multi_hot(lists: pd.Series, names: Sequence[str]) -> np.ndarray:
    """Booleans by (row, name): whether the row's list holds the name. Other names are left out."""
    listed = lists.reset_index(drop=True).explode().dropna()
    columns = pd.Index(names).get_indexer(listed)
    known = columns >= 0
    hot = np.zeros((len(lists), len(names)), bool)
    hot[listed.index[known], columns[known]] = True
    return hot
