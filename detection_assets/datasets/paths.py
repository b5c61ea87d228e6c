"""What a path's text says."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache

SPLIT_WORD = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?![a-z])")
PHOTO_FOLDER = re.compile(r"(jpeg|png)?images?|imgs?|photos?", re.IGNORECASE)


def with_suffix(files: Iterable[str], *suffixes: str) -> list[str]:
    return [file for file in files if file.lower().endswith(suffixes)]


def stem(path: str) -> str:
    name = path.rpartition(os.sep)[2]
    return name.rpartition(".")[0] or name


def folder_of(path: str) -> str:
    return path.rpartition(os.sep)[0]


def folder_name(path: str) -> str:
    """Of the folder that holds `path`, in lower case."""
    return folder_of(path).rpartition(os.sep)[2].lower()


def folded(text: str) -> str:
    """Text as it compares across file systems, which differ in case and in how they store accents."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).lower()


@cache
def split_named(text: str) -> str | None:
    """The split that the deepest part of a relative path names, as in `valid/images` or `train2017`."""
    for part in reversed(re.split(r"[\\/]", text.lower())):
        if word := SPLIT_WORD.search(part):
            return next(split for split in ("train", "val", "test") if word[0].startswith(split))
    return None


def shared_ending(first: Sequence[str], second: Sequence[str]) -> int:
    """How many of their last parts two paths share."""
    count = 0
    for one, other in zip(reversed(first), reversed(second), strict=False):
        if folded(one) != folded(other):
            break
        count += 1
    return count


def as_id(text: str) -> int | str:
    return int(text) if re.fullmatch(r"0|[1-9]\d{0,17}", text) else text
