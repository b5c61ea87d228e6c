"""Figures that describe a dataset."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.object_sizes import suggested_image_size
from detection_assets.datasets.streaming import AnyDataset
from detection_assets.geometry.boxes import XYXY
from detection_assets.store.tables import SPLITS

_SET_ASIDE = "set aside"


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


def profile(dataset: AnyDataset, objects: pd.DataFrame) -> Profile:
    """`objects` are from `measure_objects`."""
    names = [*SPLITS, _SET_ASIDE]
    images = dataset.images[["width", "height", "source"]].assign(
        split=pd.Categorical(dataset.images.split.fillna(_SET_ASIDE), names).remove_unused_categories(),
        source=dataset.images.source.astype("category"),
        objects=np.bincount(objects.image, minlength=len(dataset.images)),
    )
    objects = objects.assign(
        split=images.split.array.take(objects.image),
        source=images.source.array.take(objects.image),
        aspect=1 / objects.aspect,
    )
    splits = images.split.cat.categories.tolist()

    def balance(counts: pd.DataFrame) -> pd.DataFrame:
        table = counts.reindex(columns=splits, fill_value=0)
        return table.loc[table.sum(axis=1).sort_values(ascending=False, kind="stable").index]

    def histograms(rows: pd.DataFrame, column: str, edges: np.ndarray) -> pd.DataFrame:
        values = rows[column].clip(edges[0], edges[-1])
        counts = {split: np.histogram(values[rows.split == split], edges)[0] for split in splits}
        return pd.DataFrame(counts, index=edges[:-1])

    totals = pd.DataFrame({"images": images.split.value_counts(), "objects": objects.split.value_counts()})
    classes = balance(_crosstab(objects, "class_name", "split"))
    most = int(images.objects.max()) if len(images) else 0
    attribute_counts, centres = zip(
        *((_attribute_counts(part), _centres(part)) for part in dataset.parts()), strict=True
    )
    return Profile(
        splits=totals.reindex(splits),
        classes=classes,
        attributes=balance(pd.concat(attribute_counts).groupby(level=0).sum().astype(int)),
        sources=balance(_crosstab(images, "source", "split")),
        classes_by_source=_crosstab(objects, "class_name", "source").reindex(classes.index),
        objects_an_image=histograms(images, "objects", np.arange(0, most + 2 + most // 40, 1 + most // 40)),
        sides=histograms(objects, "side", np.geomspace(1 / 256, 1, 33)),
        aspects=histograms(objects, "aspect", np.geomspace(1 / 8, 8, 32)),
        positions=np.sum(centres, axis=0),
        image_sizes=images.groupby(["width", "height"]).size().nlargest(300).reset_index(name="images"),
        together=_together(objects, sorted(classes.index[:30]), len(images)),
        shift={split: _shift(split, objects, images, classes) for split in SPLITS[1:] if _comparable(classes, split)},
        suggested_image_size=suggested_image_size(objects, images),
    )


def _crosstab(rows: pd.DataFrame, index: str, columns: str) -> pd.DataFrame:
    """pandas' own would make text of each row's category."""
    return rows.groupby([index, columns]).size().unstack(fill_value=0)


def _attribute_counts(part: Dataset) -> pd.DataFrame:
    """With a column a split."""
    objects = part.instances[["image_id", "attributes"]].explode("attributes").dropna()
    splits = part.images[["image_id", "split"]].fillna(_SET_ASIDE)
    return _crosstab(objects.merge(splits), "attributes", "split")


def _centres(part: Dataset) -> np.ndarray:
    objects = part.instances[["image_id", *XYXY]].merge(part.images[["image_id", "width", "height"]])
    ys = (objects.y1 + objects.y2) / 2 / objects.height
    xs = (objects.x1 + objects.x2) / 2 / objects.width
    return np.histogram2d(ys, xs, bins=20, range=[[0, 1], [0, 1]])[0]


def _together(objects: pd.DataFrame, classes: list[str], images: int) -> pd.DataFrame:
    present = np.zeros((len(classes), images), bool)
    for row, name in zip(present, classes, strict=True):
        row[objects.image[objects.class_name == name]] = True
    return pd.DataFrame([present[:, row].sum(axis=1) for row in present], classes, classes)


def _comparable(classes: pd.DataFrame, split: str) -> bool:
    return all(name in classes and classes[name].sum() for name in ("train", split))


def _shift(split: str, objects: pd.DataFrame, images: pd.DataFrame, classes: pd.DataFrame) -> dict[str, float]:
    """How far a split is from train: total variation for classes, Kolmogorov-Smirnov distance for the rest."""

    def distance(rows: pd.DataFrame, column: str) -> float:
        train, other = (np.sort(rows[column][rows.split == name]) for name in ("train", split))
        # The gap is widest at one of the other's values, or just below one.
        gaps = (
            np.searchsorted(train, other, side) / len(train) - np.searchsorted(other, other, side) / len(other)
            for side in ("left", "right")
        )
        return float(max(np.abs(gap).max() for gap in gaps))

    shares = classes / classes.sum()
    return {
        "classes": float((shares[split] - shares["train"]).abs().sum() / 2),
        "object size": distance(objects, "side"),
        "box aspect": distance(objects, "aspect"),
        "objects an image": distance(images, "objects"),
    }
