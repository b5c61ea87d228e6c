"""Boxes and masks drawn on photos."""

import base64
import colorsys
import io
from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from detection_assets.datasets.images import ImageFile, UnreadableImage, image_file, load_image
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import box_area, fit_size

Colour = tuple[int, int, int]

WHITE = (255, 255, 255)
RED = (255, 40, 40)
PREVIEW_IMAGES = 3

_PREVIEW_SIDE = 384
_MOST_CAPTIONS = 16  # more would hide the picture


def class_colour(position: int) -> Colour:
    """Bright hues, each a golden angle on from the last, so that any number of classes stay apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.42 + position * 0.381966) % 1, 0.72, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def photo(file: ImageFile, size: tuple[int, int], longest: int) -> Image.Image:
    """The photo of the original `size`, scaled. One that cannot be decoded is left grey."""
    try:
        return Image.fromarray(load_image(file, longest)[0])
    except UnreadableImage:
        return Image.new("RGB", fit_size(*size, longest), "grey")


def layer(
    objects: pd.DataFrame,
    size: tuple[int, int],
    shown: tuple[int, int],
    classes: Sequence[str],
    *,
    colour: Colour | None = None,
    captions_below: bool = False,
) -> Image.Image:
    """A transparent picture of `shown` size with the objects of an image of `size`.

    With one `colour` they are outlines; otherwise each takes its class's colour, and masks are filled.
    """
    canvas = Image.new("RGBA", shown)
    scale = shown[0] / size[0]
    unit = max(1, round(max(shown) / 700))
    rows = list(objects.itertuples())
    colours = [
        colour or class_colour(classes.index(row.class_name) if row.class_name in classes else len(classes))
        for row in rows
    ]
    for row, ink in zip(rows, colours, strict=True):
        if not colour and isinstance(getattr(row, "rle", None), str):
            crop, left, top = rle.to_crop(rle.resize(row.rle, *size[::-1], *shown[::-1]), *shown[::-1])
            if crop.size:
                canvas.paste((*ink, 95), (left, top), Image.fromarray(crop))
    draw = ImageDraw.Draw(canvas)
    font = _font(13 * unit)
    for row, ink in zip(rows, colours, strict=True):
        x1, y1, x2, y2 = (corner * scale for corner in (row.x1, row.y1, row.x2, row.y2))
        draw.rectangle(
            (x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=ink, width=unit * (1 if colour == WHITE else 2)
        )
        if row.class_name and len(rows) <= _MOST_CAPTIONS:
            text = _caption(row)
            height = 16 * unit
            width = draw.textlength(text, font) + 4
            x = max(0, min(x1, shown[0] - width))
            y = min(y2, shown[1] - height) if captions_below else max(0, y1 - height)
            draw.rectangle((x, y, x + width, y + height - 1), fill=(*ink, 225))
            draw.text((x + 2, y), text, fill="black", font=font)
    return canvas


def _caption(row: tuple) -> str:
    score = getattr(row, "score", None)
    attributes = list(getattr(row, "attributes", ()))
    text = getattr(row, "class_name", "")[:24] + ("" if score is None else f" {score:.2f}")
    return " ".join((text + (f": {', '.join(attributes)[:40]}" if attributes else "")).split())


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def drawn(
    file: ImageFile, size: tuple[int, int], objects: pd.DataFrame, classes: Sequence[str], longest: int
) -> Image.Image:
    return overlaid(photo(file, size, longest), size, objects, classes)


def overlaid(picture: Image.Image, size: tuple[int, int], objects: pd.DataFrame, classes: Sequence[str]) -> Image.Image:
    """Draw the objects of an image of `size` onto a picture of it."""
    overlay = layer(objects, size, picture.size, classes)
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
        colour = class_colour(int(owners[row]))
        draw.rectangle((cells[row] * scale).tolist(), fill=(*colour, 60), outline=(*colour, 200))
    for owner, box in enumerate(boxes):
        draw.rectangle((box * scale).tolist(), outline=class_colour(owner), width=2)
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
    """JPEG, or PNG for a layer."""
    buffer = io.BytesIO()
    if picture.mode == "RGBA":
        picture.save(buffer, "PNG", compress_level=3)
    else:
        picture.save(buffer, "JPEG", quality=72)
    return buffer.getvalue()


def data_url(encoded: bytes) -> str:
    return f"data:image/{'png' if encoded[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(encoded).decode()}"
