"""Boxes and masks drawn on photos."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from detection_assets.datasets.images import ImageFile, UnreadableImage, image_file, load_image
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import box_area, fit_size
from detection_assets.reports.colours import class_colour, colour_at
from detection_assets.reports.fonts import legible

PREVIEW_IMAGES = 3

_PREVIEW_SIDE = 384
_MOST_CAPTIONS = 16  # more would hide the picture


def photo(file: ImageFile, size: tuple[int, int], longest: int) -> Image.Image:
    """The photo of the original `size`, scaled. One that cannot be decoded is left grey."""
    try:
        return Image.fromarray(load_image(file, longest)[0])
    except UnreadableImage:
        return Image.new("RGB", fit_size(*size, longest), "grey")


def _layer(objects: pd.DataFrame, size: tuple[int, int], shown: tuple[int, int], classes: Sequence[str]) -> Image.Image:
    """A transparent picture of `shown` size with the objects of an image of `size`."""
    canvas = Image.new("RGBA", shown)
    scale = shown[0] / size[0]
    unit = max(1, round(max(shown) / 700))
    rows = [(row, class_colour(row.class_name, classes)) for row in objects.itertuples()]
    for row, ink in rows:
        if isinstance(getattr(row, "rle", None), str):
            crop, left, top = rle.to_crop(rle.resize(row.rle, *size[::-1], *shown[::-1]), *shown[::-1])
            if crop.size:
                canvas.paste((*ink, 95), (left, top), Image.fromarray(crop))
    draw = ImageDraw.Draw(canvas)
    for row, ink in rows:
        x1, y1, x2, y2 = (corner * scale for corner in (row.x1, row.y1, row.x2, row.y2))
        draw.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=ink, width=2 * unit)
        if len(rows) <= _MOST_CAPTIONS:
            text, font = legible(caption(row), 13 * unit)
            height = 16 * unit
            width = draw.textlength(text, font) + 4
            x = max(0, min(x1, shown[0] - width))
            y = max(0, y1 - height)
            draw.rectangle((x, y, x + width, y + height - 1), fill=(*ink, 225))
            draw.text((x + 2, y), text, fill="black", font=font)
    return canvas


def caption(row: Any) -> str:
    """For a row of labels or of detections."""
    score = getattr(row, "score", math.nan)
    attributes = list(getattr(row, "attributes", ()))
    text = row.class_name[:24] + ("" if math.isnan(score) else f" {score:.2f}")
    return " ".join((text + (f": {', '.join(attributes)[:40]}" if attributes else "")).split())


def drawn(
    file: ImageFile, size: tuple[int, int], objects: pd.DataFrame, classes: Sequence[str], longest: int
) -> Image.Image:
    return overlaid(photo(file, size, longest), size, objects, classes)


def overlaid(picture: Image.Image, size: tuple[int, int], objects: pd.DataFrame, classes: Sequence[str]) -> Image.Image:
    """Draw the objects of an image of `size` onto a picture of it."""
    overlay = _layer(objects, size, picture.size, classes)
    picture.paste(overlay, mask=overlay)
    return picture


def drawn_cells(pixels: np.ndarray, boxes: np.ndarray, cells: np.ndarray, owners: np.ndarray) -> Image.Image:
    """A network's input with each object's xyxy box, and in the same colour the xyxy cells that learn it.

    `owners` gives each cell's row in `boxes`.
    """
    scale = _PREVIEW_SIDE / max(pixels.shape[:2])
    picture = Image.fromarray(pixels).resize(fit_size(pixels.shape[1], pixels.shape[0], _PREVIEW_SIDE))
    draw = ImageDraw.Draw(picture, "RGBA")
    for row in np.argsort(-box_area(cells), kind="stable"):  # coarse cells first, so that fine ones stay visible
        colour = colour_at(int(owners[row]))
        draw.rectangle((cells[row] * scale).tolist(), fill=(*colour, 60), outline=(*colour, 200))
    for owner, box in enumerate(boxes):
        draw.rectangle((box * scale).tolist(), outline=colour_at(owner), width=2)
    return picture


def preview(images: pd.DataFrame, objects: pd.DataFrame, classes: Sequence[str]) -> bytes:
    """A strip of a few images with their objects."""
    chosen = images[images.image_id.isin(objects.image_id.unique())] if len(objects) else images
    pictures = []
    for image in chosen[:PREVIEW_IMAGES].itertuples():
        shown = objects[objects.image_id == image.image_id]
        pictures.append(drawn(image_file(image), (image.width, image.height), shown, classes, _PREVIEW_SIDE))
    return strip(pictures)


def strip(pictures: Sequence[Image.Image]) -> bytes:
    """Pictures side by side, as a JPEG small enough for Dagster's event log."""
    pitch = _PREVIEW_SIDE + 4
    height = max((picture.height for picture in pictures), default=1)
    canvas = Image.new("RGB", (max(1, len(pictures)) * pitch, height), "white")
    for position, picture in enumerate(pictures):
        canvas.paste(picture, (position * pitch, 0))
    return encode(canvas)


def encode(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=72)
    return buffer.getvalue()


def data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
