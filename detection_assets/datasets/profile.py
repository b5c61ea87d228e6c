"""Figures that describe a dataset."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.geometry.boxes import XYXY, box_area, round_up
from detection_assets.geometry.framing import Framing
from detection_assets.settings.models import ModelSettings
from detection_assets.store.tables import SPLITS

SMALLEST_SIDE = 4  # input pixels; half a cell of the finest grid


@dataclass(frozen=True)
class Profile:
    """Counts and distributions, whose size does not grow with the number of images."""

    splits: pd.DataFrame  # images and objects, by split
    classes: pd.DataFrame  # objects by name, with a column a split
    attributes: pd.DataFrame
    sources: pd.DataFrame  # images by source, with a column a split
    classes_by_source: pd.DataFrame  # objects by class, with a column a source
    objects_an_image: pd.DataFrame  # histograms by lower edge, with a column a split
    sides: pd.DataFrame
    aspects: pd.DataFrame
    positions: np.ndarray  # box centres on a 20×20 grid
    image_sizes: pd.DataFrame
    together: pd.DataFrame  # images that hold both of two classes
    shift: dict[str, dict[str, float]]  # from train, by split and measure
    suggested_image_size: int


def object_sides(objects: pd.DataFrame, tile: int | None = None) -> np.ndarray:
    """Each box's geometric mean side, as a share of its image's longer side, or of a tile's."""
    frame = tile or objects[["width", "height"]].to_numpy(float).max(axis=1, initial=0)
    return np.sqrt(box_area(objects[XYXY].to_numpy(float))) / frame


def framing_for(settings: ModelSettings, train: Dataset) -> Framing:
    return Framing(settings.fixed_image_size or suggested_image_size(train), settings.tile, settings.tile_overlap)


def small_object_side(dataset: Dataset) -> float:
    """The side that four objects in five reach, and half of each class, as a share of the image's longer side."""
    return _small_side(_sides(dataset), dataset.instances.class_name)


def suggested_image_size(dataset: Dataset) -> int:
    return image_size_by(_sides(dataset), dataset.instances.class_name, dataset.images[["width", "height"]].max(axis=1))


def image_size_by(sides: pd.Series, class_names: pd.Series, photo_sizes: pd.Series) -> int:
    """From each object's side, as `object_sides` gives it, and class; and each photo's longer side."""
    return image_size_for(_small_side(sides, class_names), photo_sizes.median()) if len(sides) else 320


def _sides(dataset: Dataset) -> pd.Series:
    objects = dataset.instances[["image_id", *XYXY]].merge(dataset.images[["image_id", "width", "height"]], how="left")
    return pd.Series(object_sides(objects), dataset.instances.index)


def _small_side(sides: pd.Series, class_names: pd.Series) -> float:
    by_class = sides.groupby(class_names).agg(["median", "size"])
    return min([sides.quantile(0.2), *by_class["median"][by_class["size"] >= 20]])


def image_size_for(small_object: float, photo_size: float) -> int:
    """The size at which a small object is 20 pixels across.

    It is at least 256 and at most 640, and never much above the photos' own size.
    """
    return round_up(min(max(20 / small_object, 256), 640, max(photo_size, 128)), 32)


def profile(dataset: Dataset) -> Profile:
    images = dataset.images.assign(split=dataset.images.split.fillna("set aside"))
    objects = dataset.instances.drop(columns="rle").merge(images, on="image_id")
    splits = [split for split in (*SPLITS, "set aside") if (images.split == split).any()]
    width = objects.x2 - objects.x1
    height = objects.y2 - objects.y1
    objects = objects.assign(side=object_sides(objects), aspect=width / height)
    images = images.assign(objects=images.image_id.map(objects.image_id.value_counts()).fillna(0))
    attributes = objects[["attributes", "split"]].explode("attributes", ignore_index=True).dropna()

    def balance(names: pd.Series, of: pd.Series) -> pd.DataFrame:
        table = pd.crosstab(names, of).reindex(columns=splits, fill_value=0)
        return table.loc[table.sum(axis=1).sort_values(ascending=False, kind="stable").index]

    def histograms(rows: pd.DataFrame, column: str, edges: np.ndarray) -> pd.DataFrame:
        values = rows[column].clip(edges[0], edges[-1])
        counts = {split: np.histogram(values[rows.split == split], edges)[0] for split in splits}
        return pd.DataFrame(counts, index=edges[:-1])

    totals = pd.DataFrame({"images": images.split.value_counts(), "objects": objects.split.value_counts()})
    classes = balance(objects.class_name, objects.split)
    common = objects[objects.class_name.isin(classes.index[:30])]
    present = (pd.crosstab(common.image_id, common.class_name) > 0).astype(float)
    most = int(images.objects.max()) if len(images) else 0
    centres_y = (objects.y1 + height / 2) / objects.height
    centres_x = (objects.x1 + width / 2) / objects.width
    return Profile(
        splits=totals.reindex(splits).fillna(0).astype(int),
        classes=classes,
        attributes=balance(attributes.attributes, attributes.split),
        sources=balance(images.source, images.split),
        classes_by_source=pd.crosstab(objects.class_name, objects.source).reindex(classes.index),
        objects_an_image=histograms(images, "objects", np.arange(0, most + 2 + most // 40, 1 + most // 40)),
        sides=histograms(objects, "side", np.geomspace(1 / 256, 1, 33)),
        aspects=histograms(objects, "aspect", np.geomspace(1 / 8, 8, 32)),
        positions=np.histogram2d(centres_y, centres_x, bins=20, range=[[0, 1], [0, 1]])[0],
        image_sizes=images.groupby(["width", "height"]).size().nlargest(300).reset_index(name="images"),
        together=pd.DataFrame(present.T.to_numpy() @ present.to_numpy(), present.columns, present.columns, int),
        shift={split: _shift(split, objects, images, classes) for split in SPLITS[1:] if _comparable(classes, split)},
        suggested_image_size=suggested_image_size(dataset),
    )


def _comparable(classes: pd.DataFrame, split: str) -> bool:
    return all(name in classes and classes[name].sum() for name in ("train", split))


def _shift(split: str, objects: pd.DataFrame, images: pd.DataFrame, classes: pd.DataFrame) -> dict[str, float]:
    """How far a split is from train: total variation for classes, Kolmogorov-Smirnov distance for the rest."""

    def distance(rows: pd.DataFrame, column: str) -> float:
        samples = [np.sort(rows.loc[rows.split == name, column].to_numpy(float)) for name in ("train", split)]
        train, other = (np.searchsorted(sample, np.concatenate(samples), "right") / len(sample) for sample in samples)
        return float(np.abs(train - other).max())

    shares = classes / classes.sum()
    return {
        "classes": float((shares[split] - shares["train"]).abs().sum() / 2),
        "object size": distance(objects, "side"),
        "box aspect": distance(objects, "aspect"),
        "objects an image": distance(images, "objects"),
    }
