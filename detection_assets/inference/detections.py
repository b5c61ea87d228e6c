"""From resized images to rows of detections in original pixels, whichever engine runs the network."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.images import load_image
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.store.cache import in_threads

# Takes (batch, height, width, 3) uint8 images; gives what `Detector.forward` gives.
Engine = Callable[[np.ndarray], dict[str, np.ndarray]]

_BATCH_PIXELS = 1 << 20


class Picture(NamedTuple):
    image_id: str
    pixels: np.ndarray  # resized to the model's `image_size`
    size: tuple[int, int]  # the original width and height


def load_pictures(ids: Sequence[str], paths: Sequence[str], image_size: int) -> Iterator[list[Picture]]:
    """The images, a few dozen at a time, decoded on every core."""
    for start in range(0, len(paths), 64):
        loaded = in_threads(lambda path: load_image(path, image_size), paths[start : start + 64])
        yield [Picture(image_id, *each) for image_id, each in zip(ids[start : start + 64], loaded, strict=True)]


def detect(
    card: ModelCard, engine: Engine, pictures: Sequence[Picture], thresholds: dict[str, float] | None = None
) -> pd.DataFrame:
    """Detections with the columns of the `predictions` view, and `attribute_scores` where the model has attributes.

    Only images of one shape share a batch, so that padding never makes a result depend on its neighbours.
    """
    by_shape = defaultdict(list)
    for position, picture in enumerate(pictures):
        by_shape[card.input_shape(*picture.pixels.shape[:2])].append(position)
    floors = np.array([(thresholds or {}).get(name, 0.0) for name in card.classes])
    tables = []
    for shape, positions in by_shape.items():
        step = max(1, _BATCH_PIXELS // (shape[0] * shape[1]))
        for start in range(0, len(positions), step):
            own = np.array(positions[start : start + step])
            batch = np.full((len(own), *shape, 3), PAD_VALUE, np.uint8)
            for canvas, position in zip(batch, own, strict=True):
                pixels = pictures[position].pixels
                canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
            found = engine(batch)
            kept = found["score"] >= floors[found["label"]]
            table = _rows(
                card, {name: values[kept] for name, values in found.items()}, [pictures[position] for position in own]
            )
            tables.append(table.set_axis(own[table.index]))
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def _rows(card: ModelCard, found: dict[str, np.ndarray], pictures: list[Picture]) -> pd.DataFrame:
    """The detections that lie in their image, indexed by its place in the batch."""
    image = found["image"]
    sizes = np.array([picture.size * 2 for picture in pictures])[image]
    scales = sizes / np.array([picture.pixels.shape[1::-1] * 2 for picture in pictures])[image]
    boxes = (found["box"] * scales).clip(0, sizes)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    table = pd.DataFrame(
        {
            "image_id": pd.array([picture.image_id for picture in pictures], dtype=str).take(image),
            "class_name": pd.array(card.classes, dtype=str).take(found["label"]),
            "score": found["score"].astype(float),
            **dict(zip(XYXY, boxes.T, strict=True)),
            "attributes": pd.array([[]] * len(image) + [None], dtype=object)[:-1],
            "rle": pd.array([None] * len(image), dtype=str),
        },
        index=image,
    )
    if "mask" in found:
        places = zip(found["mask"], (found["mask_window"] * scales).tolist(), sizes.tolist(), strict=True)
        table["rle"] = pd.array([rle.paste(mask, window, size[1], size[0]) for mask, window, size in places], dtype=str)
    if "attributes" in found:
        scores = found["attributes"] * table.class_name.isin(card.classes_with_attributes).to_numpy()[:, None]
        present, names = scores >= (card.attribute_thresholds or 0.5), np.array(card.attributes, dtype=object)
        table["attributes"] = pd.Series([names[row].tolist() for row in present], index=image, dtype=object)
        table["attribute_scores"] = pd.Series(list(scores), index=image, dtype=object)
    return table[kept]
