"""A clean dataset in memory."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from detection_assets.store.tables import read_rows, read_table


@dataclass(frozen=True)
class Dataset:
    """`images` and `instances` have the columns of the SQL views of those names."""

    images: pd.DataFrame
    instances: pd.DataFrame
    class_ids: dict[str, Any]  # every class in order, with the id that the labels give it, or None
    attribute_ids: dict[str, Any] = field(default_factory=dict)
    dialect: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, facts: dict[str, Any], objects_of: pd.Series | None = None) -> Self:
        """The dataset that `decode_labels` wrote into `folder`, with every object or those of some image ids."""
        images, path = read_table(folder / "images.parquet"), folder / "instances.parquet"
        instances = read_table(path) if objects_of is None else read_rows(path, "image_id", objects_of)
        return cls(images, instances, facts["class_ids"], facts["attribute_ids"], facts["dialect"])

    @property
    def classes(self) -> list[str]:
        return list(self.class_ids)

    @property
    def has_masks(self) -> bool:
        return bool(self.instances.rle.notna().any())

    def of_images(self, images: pd.DataFrame) -> Self:
        instances = self.instances[self.instances.image_id.isin(images.image_id)]
        return replace(self, images=images.reset_index(drop=True), instances=instances.reset_index(drop=True))

    def split(self, *names: str) -> Self:
        return self.of_images(self.images[self.images.split.isin(names)])

    def unseen(self, *trained_on: Collection[str]) -> Self:
        """The images whose group, set-aside members included, holds no content hash that was trained on."""
        seen = self.images.group[self.images.content_hash.isin(set().union(*trained_on))]
        return self.of_images(self.images[~self.images.group.isin(seen)])

    def objects_with_images(self) -> pd.DataFrame:
        """The instances, each with its image's columns."""
        return self.instances.merge(self.images, on="image_id", how="left")
