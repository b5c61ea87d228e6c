"""A mask image as a map of values, however it was saved, and the names of those values."""

import os
import re
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from detection_assets.datasets.images import open_image
from detection_assets.datasets.limits import MAX_OBJECTS_AN_IMAGE
from detection_assets.datasets.paths import stem, with_suffix
from detection_assets.datasets.text import csv_rows, read_lines
from detection_assets.errors import UserError
from detection_assets.formats.base import NO_CLASS
from detection_assets.geometry import rle

WHITE = 255
_COLOUR = 1 << 24  # added to a packed colour, so that it is never a grey level or a palette's index
_NAME_FILES = ("labelmap", "class_names", "label_names", "classes", "labels")
_JPEG_NOISE = 32


class MaskImage(NamedTuple):
    values: np.ndarray  # (height, width)
    lossy: bool = False
    indexed: bool = False  # by a palette

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else _COLOUR + (red << 16) + (green << 8) + blue


VOC_VOID = colour_value(224, 224, 192)  # where VOC's index 255 has been saved as its colour


def value_name(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)


def named_value(name: str) -> int:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", name):
        return colour_value(*bytes.fromhex(name[1:]))
    if not name.isdecimal():
        raise UserError(f"`mask_background` has {name!r}, which is neither a number nor a colour such as '#ff0000'.")
    return int(name)


def read_mask_image(file: str) -> MaskImage:
    with open_image(file) as image:
        lossy = image.format in ("JPEG", "MPO")
        ImageOps.exif_transpose(image, in_place=True)
        if len(image.getbands()) > 1:
            return MaskImage(_from_channels(image), lossy)
        return MaskImage(np.asarray(image.convert("L") if image.mode == "1" else image), lossy, image.mode == "P")


def _from_channels(image: Image.Image) -> np.ndarray:
    *colours, alpha = (np.asarray(band) for band in image.convert("RGBA").split())
    red, green, blue = colours
    values = red
    if (coloured := (red != green) | (green != blue)).any():
        values = np.where(coloured, _COLOUR + (red.astype(np.int32) << 16) + (green.astype(np.int32) << 8) + blue, red)
    is_plain = values.min() == values.max()
    if alpha.min() == alpha.max() and not (is_plain and alpha.max() == 0):
        return values
    shown = np.where(alpha > alpha.max() / 2, values, 0)
    return alpha if is_plain or not shown.any() else shown


def channels(values: np.ndarray) -> np.ndarray:
    """(3, height, width) levels, or (1, height, width) where all is grey."""
    if values.max() < _COLOUR:
        return values[None]
    return np.stack([np.where(values >= _COLOUR, values >> shift & 255, values) for shift in (16, 8, 0)])


def is_soft(mask: MaskImage) -> bool:
    """Whether it has shades that only line its edges, as blurring, resizing and JPEG leave them."""
    if mask.lossy or mask.indexed or min(mask.size) < 8:
        return mask.lossy
    values = mask.values
    corner = values[:-1, :-1]
    lone = (corner != values[1:, :-1]) | (corner != values[:-1, 1:])
    edge_values = np.unique(corner[lone])
    if len(edge_values) < 4:
        return False
    levels = channels(edge_values[None]).max(axis=0)[0]
    peak = levels.max()
    if peak < 2 * _JPEG_NOISE or (levels > 0.1 * peak).sum() < 3:
        return False
    # Within an object's value, most pixels are like their neighbours. Shades are all edge.
    solid_values, counts = np.unique(corner[~lone], return_counts=True)
    others = ~np.isin(corner, solid_values[np.argsort(counts)[-2:]])
    brightness = channels(corner).max(axis=0)
    middling = others & (brightness > 0.05 * peak) & (brightness < 0.95 * peak)
    shades = middling if middling.any() else others
    # A shade lies beside another or its object, where a thin object has only the ground beside it.
    ground = solid_values[counts.argmax()] if len(counts) else 0
    graded = np.any([(beside != corner) & (beside != ground) for beside in (values[1:, :-1], values[:-1, 1:])], axis=0)
    return bool(shades.any() and lone[shades].mean() > 0.6 and graded[shades].mean() > 0.2)


def cut_at_half(values: np.ndarray) -> np.ndarray:
    """A soft mask as 0 and white."""
    levels = channels(values)
    spreads = np.ptp(levels.reshape(len(levels), -1), axis=1)
    level = levels[spreads.argmax()]
    middle = (float(level.min()) + float(level.max())) / 2 if spreads.max() >= _JPEG_NOISE else WHITE / 2
    return np.where(level > middle, np.uint8(WHITE), np.uint8(0))


def masks_by_value(values: np.ndarray) -> dict[int, str]:
    """An RLE for each value in a (height, width) map."""
    flat = values.ravel(order="F")
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    ends = np.append(starts[1:], flat.size)
    run_values = flat[starts]
    order = np.argsort(run_values, kind="stable")
    distinct, firsts = np.unique(run_values[order], return_index=True)
    if len(distinct) > MAX_OBJECTS_AN_IMAGE + 1:
        raise ValueError(f"it has over {MAX_OBJECTS_AN_IMAGE:,} values; is it a photo?")
    return {
        int(value): rle.from_runs(starts[runs], ends[runs], *values.shape)
        for value, runs in zip(distinct.tolist(), np.split(order, firsts[1:]), strict=True)
    }


def name_files(files: list[str]) -> list[str]:
    lists = [file for file in with_suffix(files, ".txt") if stem(file).lower() in _NAME_FILES]
    return lists + with_suffix(files, f"{os.sep}_classes.csv")


def class_names_by_value(files: list[str]) -> dict[int, str]:
    """From Roboflow's `_classes.csv`, CVAT's `labelmap.txt`, or a list that starts with the background.

    Another list might count from 0 or from 1.
    """
    for file in name_files(files):
        if file.lower().endswith(".csv"):
            return {int(cells[0]): cells[1] for _, cells in csv_rows(file) if cells[0].isdecimal() and cells[1:]}
        lines = [line.split(":") for line in read_lines(file) if not line.startswith("#")]
        colours = [re.fullmatch(r"(\d+), ?(\d+), ?(\d+)", fields[1]) if fields[1:] else None for fields in lines]
        if lines and (all(colours) or NO_CLASS.fullmatch(lines[0][0])):
            names = {index: fields[0] for index, fields in enumerate(lines)}
            by_colour = {
                colour_value(*map(int, colour.groups())) if colour else _voc_colour(index): names[index]
                for index, colour in enumerate(colours)
            }
            return names | by_colour
    return {}


def _voc_colour(index: int) -> int:
    """VOC's palette deals an index's bits to red, green and blue in turn, from their highest bits down."""
    return colour_value(*(sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3)))
