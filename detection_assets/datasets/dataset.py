"""A clean dataset in memory."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal, Self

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

    def of_images(self, images: pd.DataFrame) -> Self:
        instances = self.instances[self.instances.image_id.isin(images.image_id)]
        return replace(self, images=images.reset_index(drop=True), instances=instances.reset_index(drop=True))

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
