"""Whatever can be predicted, as a stream of single images: files, folders, videos, and images in memory."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from detection_assets.datasets.images import VIDEO_SUFFIXES, ImageFile, Upload, from_array, load_whole, upright_rgb
from detection_assets.datasets.photos import list_files
from detection_assets.errors import UserError
from detection_assets.inference import video

OneInput = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Inputs = OneInput | Iterable[OneInput]


@dataclass(frozen=True)
class Source:
    image_id: str
    content: ImageFile | Image.Image | UserError  # a file, upright RGB pixels, or why there are none
    path: str | None = None
    frame: int | None = None  # of a video
    seconds: float | None = None

    def load(self) -> Image.Image:
        if isinstance(self.content, UserError):
            raise self.content
        return self.content if isinstance(self.content, Image.Image) else load_whole(self.content)


def sources(inputs: Inputs, every: int = 1) -> Iterator[Source]:
    """Each with an id of its own. Of a video, and of images in memory, every `every`-th is taken.

    A file's id is its stem, a frame's `stem@number`, and that of an image in memory its place among the inputs.
    """
    listed: set[str] = set()
    used_ids: set[str] = set()
    for are_paths, group in itertools.groupby(_numbered(inputs, every), key=lambda pair: _is_path(pair[1])):
        if not are_paths:
            yield from itertools.starmap(_in_memory, group)
            continue
        for image_id, path in list_files(path for _, path in group).items():
            if path not in listed:
                own_id = path if image_id in used_ids or _may_be_a_place(image_id, inputs) else image_id
                listed.add(path)
                used_ids.add(own_id)
                yield from of_file(own_id, path, every)


def sources_as_they_come(inputs: Inputs, every: int = 1) -> Iterator[Source]:
    """The same, without looking ahead for paths that repeat or share a stem."""
    for place, given in _numbered(inputs, every):
        yield from sources(given, every) if _is_path(given) else [_in_memory(place, given)]


def of_file(image_id: str, path: str, every: int = 1) -> Iterator[Source]:
    if not is_video(path):
        yield Source(image_id, path, path)
        return
    try:
        for number, seconds, image in video.frames(path, every):
            yield Source(f"{image_id}@{number}", image, path, number, seconds)
    except UserError as error:
        yield Source(image_id, error, path)


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _may_be_a_place(image_id: str, inputs: Any) -> bool:
    """Whether an image in memory has this id, as the first does beside the file `0.jpg`."""
    place = int(image_id) if image_id.isdecimal() and isinstance(inputs, list | tuple) else None
    return place is not None and place < len(inputs) and not _is_path(inputs[place])


def _numbered(inputs: Any, every: int) -> Iterator[tuple[str, Any]]:
    if every < 1:
        raise UserError(f"`every` must be 1 or more, and is {every}.")
    return (
        (str(place), given) for place, given in enumerate(_several(inputs)) if _is_path(given) or place % every == 0
    )


def _several(inputs: Any) -> Iterable[Any]:
    if isinstance(inputs, pd.DataFrame):
        raise UserError("Give a table's column of paths, such as `images.path`, and not the table.")
    if isinstance(inputs, np.ndarray):
        return inputs if inputs.ndim == 4 or inputs.dtype.kind in "OU" else [inputs]
    is_one = isinstance(inputs, str | bytes | bytearray | memoryview) or hasattr(inputs, "read")
    return [inputs] if is_one or not isinstance(inputs, Iterable) else inputs


def _in_memory(image_id: str, given: Any) -> Source:
    """Pixels are copied at once, since a camera may use its buffer again."""
    name = f"Image {image_id}"
    if isinstance(given, bytes | bytearray | memoryview):
        return Source(image_id, Upload(name, bytes(given)))
    if isinstance(given, io.RawIOBase | io.BufferedIOBase):
        return Source(image_id, Upload(name, given.read()))
    if not isinstance(given, np.ndarray | Image.Image):
        raise UserError(f"{name} is a {type(given).__name__}, and not a path, a PIL image, a NumPy array or bytes.")
    try:
        return Source(image_id, from_array(given, name) if isinstance(given, np.ndarray) else upright_rgb(given, name))
    except UserError as error:
        return Source(image_id, error)
