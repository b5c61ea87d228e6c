"""The one image decoder, shared by ingest, training and prediction."""

import io
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".mts")
# Photos and videos that are not read from a folder, and must not be skipped without a word
UNREAD_SUFFIXES = (
    *(".gif", ".jp2", ".jxl", ".ppm", ".pgm", ".tga", ".psd", ".exr", ".mpo", ".dcm", ".svs"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    *VIDEO_SUFFIXES,
)
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "AVIF")
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")  # Pillow's names for such layouts, by byte order

_JPEG_SEGMENT = struct.Struct(">HHBHHB")
_JPEG_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_JPEG_TABLES = (0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE)  # and the like, which say nothing of size or orientation
_JPEG_PIXELS = 0xFFDA

_REDUCING_GAP = 2  # a quick, coarse reduction that leaves this many times the wanted size is close to a plain resize


@dataclass(frozen=True)
class Upload:
    """An image file's content, in memory."""

    path: str  # what messages call it
    content: bytes
    max_pixels: int = MAX_PIXELS

    def read_bytes(self) -> bytes:
        return self.content


ImageFile = str | Path | HashedFile | Upload  # a hashed one is checked as it is read


class ImageHeader(NamedTuple):
    """An image's upright size, or the fault that keeps it from being decoded."""

    width: int = 0
    height: int = 0
    fault: str = ""
    orientation: int = 1  # the EXIF tag


class UnreadableImage(UserError):
    """The file's content is at fault, so it will be the same next time."""

    def __init__(self, file: ImageFile, cause: str) -> None:
        super().__init__(f"{_name(file)} cannot be read: {cause}.")
        self.cause = cause


class OversizedImage(UnreadableImage):
    """It has more pixels than its limit."""


def decoding(resize: Resize) -> dict[str, str]:
    """Stored with each model, so that whoever serves it can prepare images in the same way."""
    return {
        "orientation": "upright, by the EXIF tag",
        "channels": "RGB; alpha is dropped",
        "deep_pixels": "more than 8 bits: the image's lowest value becomes 0 and its highest 255",
        "resize": f"{resize}, bilinear with antialiasing",
    }


def image_file(image: Any) -> str | HashedFile:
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
    source = file if isinstance(file, str | Path) else io.BytesIO(file.read_bytes())
    limit = file.max_pixels if isinstance(file, Upload) else MAX_PIXELS
    try:
        with reading(_name(file)), Image.open(source, formats=_formats_for(file)) as image:
            if image.width * image.height > limit:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise OversizedImage(file, f"it has more than the limit of {limit:,} pixels") from None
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
        drafted = stored.draft(None, resize.size(*stored.size, _REDUCING_GAP * longest)) if longest else None
        window = drafted[1] if drafted and stored.getexif().get(ExifTags.Base.Orientation, 1) == 1 else None
        ImageOps.exif_transpose(stored, in_place=True)
        image = _to_rgb(stored, low_bytes)
        if longest:
            image = image.resize(resize.size(*original, longest), Image.Resampling.BILINEAR, box=window)
        return np.array(image), original


def load_whole(file: ImageFile) -> Image.Image:
    """Upright RGB at its own size."""
    with open_image(file) as stored:
        low_bytes = _low_bytes(file, stored)
        ImageOps.exif_transpose(stored, in_place=True)  # which also decodes it
        return _to_rgb(stored, low_bytes)


def upright_rgb(image: Image.Image, name: str) -> Image.Image:
    """A copy of an open image, as its file would be decoded."""
    try:
        upright = _to_rgb(ImageOps.exif_transpose(image), None)
    except (OSError, SyntaxError, ValueError) as error:  # Pillow decodes lazily
        raise UnreadableImage(name, str(error)) from None
    if 0 in upright.size:
        raise UnreadableImage(name, "it has no pixels")
    return upright


def from_array(pixels: np.ndarray, name: str) -> Image.Image:
    """A copy of grey, RGB or RGBA pixels, as a file of them would be decoded."""
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UnreadableImage(name, f"its shape is {pixels.shape}, and not (height, width) or (height, width, 3)")
    if pixels.dtype not in (np.uint8, np.uint16):
        raise UnreadableImage(name, f"its type is {pixels.dtype}, whose range is unknown, and not uint8 or uint16")
    colours = pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3]
    image = Image.fromarray(colours) if pixels.dtype == np.uint8 else _stretched(colours.astype(np.float32))
    return _to_rgb(image, None)


def views_of(image: Image.Image, framing: Framing) -> list[tuple[np.ndarray, Window]]:
    """The pixels of each window that a network sees."""
    gap = None if framing.tile else _REDUCING_GAP
    return [
        (np.array(image.resize(size, Image.Resampling.BILINEAR, window, gap)), window)
        for window, size in framing.views(*image.size)
    ]


def load_views(file: ImageFile, framing: Framing) -> tuple[list[tuple[np.ndarray, Window]], tuple[int, int]]:
    """A file's views for training, and its unscaled (width, height).

    Prediction cannot take `load_image`'s shortcut: a JPEG must give the same detections as an array of its pixels.
    """
    if framing.tile:
        image = load_whole(file)
        return views_of(image, framing), image.size
    pixels, size = load_image(file, framing.image_size, framing.resize)
    return [(pixels, (0, 0, *size))], size


def inspect_image(file: ImageFile, *, whole: bool = True) -> ImageHeader:
    """With `whole`, a file that is cut short is at fault."""
    if isinstance(file, str) and (header := _plain_jpeg_header(file)):
        return header
    try:
        with open_image(file) as image:
            width, height = _upright_size(image)
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            if whole and not (image.format == "JPEG" and _ends_as_jpeg(image)):
                image.load()
        return ImageHeader(width, height, orientation=int(orientation) if orientation in range(1, 9) else 1)
    except UnreadableImage as error:
        return ImageHeader(fault=error.cause)


def _plain_jpeg_header(path: str) -> ImageHeader | None:
    """Of a whole JPEG that has no metadata, more quickly than Pillow reads it. None for any other file."""
    with reading(path), open(path, "rb", buffering=0) as file:
        head = file.read(4096)
        if head[:2] != b"\xff\xd8" or os.pread(file.fileno(), 2, file.seek(-2, io.SEEK_END)) != b"\xff\xd9":
            return None
    header = None
    start = 2
    while start + 10 <= len(head):
        marker, length, depth, height, width, channels = _JPEG_SEGMENT.unpack_from(head, start)
        if marker in _JPEG_FRAMES and depth == 8 and channels in (1, 3) and 0 < width * height <= MAX_PIXELS:
            header = ImageHeader(width, height)
        elif marker not in _JPEG_TABLES:
            return header if marker == _JPEG_PIXELS else None
        start += 2 + length
    return None


def _name(file: ImageFile) -> str:
    return str(file) if isinstance(file, str | Path) else file.path


def _formats_for(file: ImageFile) -> tuple[str, ...]:
    is_heif = isinstance(file, Upload) and file.content[4:11] == b"ftyphei"
    if not (is_heif or _name(file).lower().endswith(_HEIF_SUFFIXES)):
        return _FORMATS
    require_extra("heic", "pillow_heif", needed_by=_name(file))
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
