"""How large a dataset's objects are, and the input size that they call for."""

import numpy as np
import pandas as pd

from detection_assets.datasets.streaming import AnyDataset
from detection_assets.geometry.boxes import XYXY, box_area, round_up
from detection_assets.geometry.framing import Framing
from detection_assets.settings.models import ModelSettings
from detection_assets.store.tables import positions

SMALLEST_SIDE = 4  # input pixels; half a cell of the finest grid


def measure_objects(dataset: AnyDataset) -> pd.DataFrame:
    """A row for each object, of about 25 bytes.

    `image` is a position in the images, `class_name` is a category, and `aspect` is height / width.
    `side` is the box's geometric mean side, as a share of its image's longer side.
    """
    pieces = []
    start = 0
    for part in dataset.parts():
        objects = part.instances
        image = positions(objects.image_id, part.images.image_id)
        boxes = objects[XYXY].to_numpy(float)
        widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
        columns = {
            "image": start + image,
            "class_name": pd.Categorical(objects.class_name, sorted(dataset.classes)),
            "side": np.sqrt(box_area(boxes)) / longer_sides(part.images)[image],
            "aspect": heights / widths,
            "is_crowd": objects.is_crowd.to_numpy(bool),
            "has_mask": objects.rle.notna().to_numpy(),
        }
        pieces.append(pd.DataFrame(columns))
        start += len(part.images)
    return pd.concat(pieces, ignore_index=True)


def longer_sides(images: pd.DataFrame) -> np.ndarray:
    return images[["width", "height"]].to_numpy(float).max(axis=1, initial=0)


def small_object_side(sides: pd.Series, class_names: pd.Series) -> float:
    """The side that four objects in five reach, and half of each class."""
    by_class = sides.groupby(class_names).agg(["median", "size"])
    return min([sides.quantile(0.2), *by_class["median"][by_class["size"] >= 20]])


def image_size_for(small_object: float, photo_size: float) -> int:
    """The size at which a small object is 20 pixels across.

    It is at least 256 and at most 640, and never much above the photos' own size.
    """
    return round_up(min(max(20 / small_object, 256), 640, max(photo_size, 128)), 32)


def suggested_image_size(objects: pd.DataFrame, images: pd.DataFrame) -> int:
    """`objects` have the `side` and `class_name` of `measure_objects`."""
    if objects.empty:
        return 320
    return image_size_for(small_object_side(objects.side, objects.class_name), np.median(longer_sides(images)))


def framing_for(settings: ModelSettings, objects: pd.DataFrame, images: pd.DataFrame) -> Framing:
    size = settings.fixed_image_size or suggested_image_size(objects, images)
    return Framing(size, settings.tile, settings.tile_overlap)
