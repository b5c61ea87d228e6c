"""The one image decoder, shared by ingest, training and prediction."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from detection_assets.datasets.limits import MAX_PIXELS
from detection_assets.errors import UserError, require_extra
from detection_assets.geometry.framing import KEEP_SHAPE, Framing, Resize, Window
from detection_assets.store.files import HashedFile, reading

_HEIF_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".avif", *_HEIF_SUFFIXES)
# Photos and videos that are not read, and must not be skipped without a word
UNREAD_SUFFIXES = (
    *(".gif", ".jp2", ".jxl", ".ppm", ".pgm", ".tga", ".psd", ".exr", ".mpo", ".dcm", ".svs"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".mts"),
)
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "AVIF")
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")  # Pillow's names for such layouts, by byte order

ImageFile = str | Path | HashedFile  # a hashed one is checked as it is read


class ImageHeader(NamedTuple):
    """An image's upright size, or the fault that keeps it from being decoded."""

    width: int = 0
    height: int = 0
    fault: str = ""
    orientation: int = 1  # the EXIF tag


class UnreadableImage(UserError):
    """The file's content is at fault, so it will be the same next time."""

    def __init__(self, file: ImageFile, cause: str) -> None:
        super().__init__(f"{file.path if isinstance(file, HashedFile) else file} cannot be read: {cause}.")
        self.cause = cause


def decoding(resize: Resize) -> dict[str, str]:
    """Stored with each model, so that whoever serves it can prepare images in the same way."""
    return {
        "orientation": "upright, by the EXIF tag",
        "channels": "RGB; alpha is dropped",
        "deep_pixels": "more than 8 bits: the image's lowest value becomes 0 and its highest 255",
        "resize": f"{resize}, bilinear with antialiasing",
    }


def image_file(image: Any) -> ImageFile:
    """The file of a row of an images table, with its hash if it was listed with one."""
    content_hash = getattr(image, "content_hash", None)
    return HashedFile(image.path, content_hash) if isinstance(content_hash, str) else image.path


def image_files(images: pd.DataFrame) -> list[ImageFile]:
    paths = images.path.tolist()
    if "content_hash" not in images or images.content_hash.isna().any():
        return paths
    return list(map(HashedFile, paths, images.content_hash.tolist()))


@contextmanager
def open_image(file: ImageFile) -> Iterator[Image.Image]:
    """The undecoded image. A fault in its content, met inside the block, becomes `UnreadableImage`."""
    source = io.BytesIO(file.read_bytes()) if isinstance(file, HashedFile) else file
    formats = _formats_for(file.path if isinstance(file, HashedFile) else str(file))
    try:
        with reading(str(file)), Image.open(source, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(file, f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(file, "it is empty, or is not a JPEG, PNG, TIFF, WebP, BMP or AVIF image") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise UnreadableImage(file, str(error)) from None


def load_image(
    file: ImageFile, longest: int | None = None, resize: Resize = KEEP_SHAPE
) -> tuple[np.ndarray, tuple[int, int]]:
    """Upright (height, width, 3) uint8 pixels, scaled to a `longest` side, and the unscaled (width, height)."""
    with open_image(file) as stored:
        low_bytes = _low_bytes(file, stored)  # first, since reading a PNG's EXIF decodes it
        original = _upright_size(stored)
        # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 of its size, rounded up to whole pixels.
        # With twice the wanted size left, the result is close to that of a plain resize.
        drafted = stored.draft(None, resize.size(*stored.size, 2 * longest)) if longest else None
        window = drafted[1] if drafted and stored.getexif().get(ExifTags.Base.Orientation, 1) == 1 else None
        ImageOps.exif_transpose(stored, in_place=True)
        image = _to_rgb(stored, low_bytes)
        if longest:
            image = image.resize(resize.size(*original, longest), Image.Resampling.BILINEAR, box=window)
        return np.array(image), original


def load_views(file: ImageFile, framing: Framing) -> tuple[list[tuple[np.ndarray, Window]], tuple[int, int]]:
    """The pixels of each window that a network sees, and the image's unscaled (width, height)."""
    pixels, size = load_image(file, None if framing.tile else framing.image_size, framing.resize)
    if not framing.tile:
        return [(pixels, (0, 0, *size))], size
    image = Image.fromarray(pixels)
    return [
        (np.array(image.resize(resized, Image.Resampling.BILINEAR, box=window)), window)
        for window, resized in framing.views(*size)
    ], size


def inspect_image(file: ImageFile, *, whole: bool = True) -> ImageHeader:
    """With `whole`, a file that is cut short is at fault."""
    try:
        with open_image(file) as image:
            width, height = _upright_size(image)
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            if whole and not (image.format == "JPEG" and _ends_as_jpeg(image)):
                image.load()
        return ImageHeader(width, height, orientation=int(orientation) if orientation in range(1, 9) else 1)
    except UnreadableImage as error:
        return ImageHeader(fault=error.cause)


def _formats_for(path: str) -> tuple[str, ...]:
    if not path.lower().endswith(_HEIF_SUFFIXES):
        return _FORMATS
    require_extra("heic", "pillow_heif", needed_by=path)
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return (*_FORMATS, "HEIF")


def _ends_as_jpeg(image: Any) -> bool:
    """Whether the end marker is in place, which rules out truncation without decoding."""
    image.fp.seek(-2, io.SEEK_END)
    return image.fp.read() == b"\xff\xd9"


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow's TIFF reader already gives the upright size.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def _low_bytes(file: ImageFile, image: Any) -> np.ndarray | None:
    """Of 16-bit colour, Pillow keeps the high bytes. Told the opposite byte order, it gives the low ones, upright."""

    def reversed_order(tile: Any) -> Any:
        layout, *rest = [tile.args] if isinstance(tile.args, str) else tile.args
        if not (deep := _DEEP_COLOUR.fullmatch(layout)):
            return tile
        big_endian = deep[2] == "B" or (deep[2] == "N" and sys.byteorder == "big")
        return tile._replace(args=(f"{deep[1]};16{'L' if big_endian else 'B'}", *rest))

    if image.format not in ("PNG", "TIFF") or (tiles := list(map(reversed_order, image.tile))) == image.tile:
        return None
    with open_image(file) as again:
        again.tile = tiles  # type: ignore[attr-defined]
        return np.asarray(ImageOps.exif_transpose(again))


def _to_rgb(image: Image.Image, low_bytes: np.ndarray | None) -> Image.Image:
    if low_bytes is not None:
        image = _stretched(np.asarray(image, dtype=np.float32)[..., :3] * 256 + low_bytes[..., :3])
    elif image.mode.startswith(("I", "F")):
        image = _stretched(np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _stretched(values: np.ndarray) -> Image.Image:
    """Sensors fill 10, 12 or 16 of the bits, so no fixed scale suits them all."""
    values -= values.min()
    return Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))
