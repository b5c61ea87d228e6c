"""What differs between two states of a dataset. Images are told by their pictures, so a renaming is no change."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.geometry.boxes import XYXY, box_iou
from detection_assets.store.tables import SNAPSHOT_IMAGES

_SAME_OBJECT_IOU = 0.5
_ROUNDING = 0.01  # pixels, by which a format may move a box; 1 where the photo was resized


class Snapshot(NamedTuple):
    """The images that are in a split, and their labels. Masks, attributes and flags are kept as hashes."""

    images: pd.DataFrame
    labels: pd.DataFrame

    @classmethod
    def of(cls, dataset: Dataset) -> "Snapshot":
        dataset = dataset.of_images(dataset.images.dropna(subset="split"))
        instances = dataset.instances
        traits = instances[["is_crowd", "is_difficult"]].assign(
            attributes=instances.attributes.map(lambda names: "\n".join(sorted(names))) if dataset.attribute_ids else ""
        )
        return cls(
            dataset.images[SNAPSHOT_IMAGES.names],
            instances[["image_id", "class_name", *XYXY]].assign(
                mask=pd.util.hash_pandas_object(instances.rle.fillna(""), index=False),
                traits=pd.util.hash_pandas_object(traits, index=False),
            ),
        )


class Changes(NamedTuple):
    """A row for each change, with the `image_id`, `source` and `split` of its image."""

    images: pd.DataFrame  # `change` is added, removed, relabelled or moved (to another split)
    labels: pd.DataFrame  # `change` is added, removed, renamed or redrawn; also `class_name`, and what it `was`


def changes(old: Snapshot, new: Snapshot, picture_of: Mapping[str, str]) -> Changes:
    """`picture_of` gives one name to the content hashes that hold one picture."""
    old_images = _by_picture(old.images, picture_of)
    new_images = _by_picture(new.images, picture_of)
    before = _in_fractions(old.labels, old_images)
    after = _in_fractions(new.labels, new_images)
    exact = ["picture", "class_name", *XYXY, "mask", "traits"]
    kept = before.reset_index().merge(after.reset_index(), on=exact)
    before = before.drop(kept.index_x)
    after = after.drop(kept.index_y)
    pairs = _same_objects(before, after)
    changed = after.loc[pairs.index_new].assign(change=pairs.change.array, was=pairs.class_name_old.array)
    labels = pd.concat(
        [
            after.drop(pairs.index_new).assign(change="added"),
            before.drop(pairs.index_old).assign(change="removed"),
            changed[changed.change != ""],
        ],
        ignore_index=True,
    )
    in_both = new_images[new_images.picture.isin(old_images.picture)]
    former_splits = in_both.picture.map(old_images.set_index("picture").split)
    images = pd.concat(
        [
            new_images.drop(in_both.index).assign(change="added"),
            old_images[~old_images.picture.isin(new_images.picture)].assign(change="removed"),
            in_both[in_both.picture.isin(labels.picture)].assign(change="relabelled"),
            in_both[in_both.split != former_splits].assign(change="moved"),
        ],
        ignore_index=True,
    )
    shown = ["image_id", "source", "split", "change"]
    return Changes(images[shown], labels[[*shown, "class_name", "was"]])


def _by_picture(images: pd.DataFrame, picture_of: Mapping[str, str]) -> pd.DataFrame:
    """Copies of one picture are told apart by their order."""
    images = images.sort_values(["content_hash", "image_id"], ignore_index=True)
    pictures = pd.Series([picture_of.get(name, name) for name in images.content_hash.tolist()], dtype=str)
    return images.assign(picture=pictures + "-" + pictures.groupby(pictures).cumcount().astype(str))


def _in_fractions(labels: pd.DataFrame, images: pd.DataFrame) -> pd.DataFrame:
    labels = labels.merge(images, on="image_id")
    labels[XYXY] = labels[XYXY].to_numpy(float) / labels[["width", "height"] * 2].to_numpy(float)
    return labels


def _same_objects(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """Labels that overlap, one to one, with their `change`. It is empty where only rounding or resizing differs."""
    pairs = before.reset_index().merge(after.reset_index(), on="picture", suffixes=("_old", "_new"))

    def both(*columns: str) -> list[np.ndarray]:
        return [pairs[[f"{column}_{state}" for column in columns]].to_numpy() for state in ("old", "new")]

    def differ(*columns: str) -> np.ndarray:
        return np.not_equal(*both(*columns)).any(axis=1)

    old_boxes, new_boxes = both(*XYXY)
    resized = differ("width", "height")
    shift = (np.abs(old_boxes - new_boxes) * np.tile(np.minimum(*both("width", "height")), 2)).max(axis=1, initial=0)
    redrawn = (shift > np.where(resized, 1, _ROUNDING)) | (differ("mask") & ~resized) | differ("traits")
    pairs["change"] = np.select([differ("class_name"), redrawn], ["renamed", "redrawn"], "")
    pairs["iou"] = box_iou(old_boxes, new_boxes)
    pairs = pairs[pairs.iou >= _SAME_OBJECT_IOU].sort_values(["iou", "change"], ascending=[False, True])
    return pairs.drop_duplicates("index_old").drop_duplicates("index_new")
