"""Reading users' text files, with errors that name the file."""

import csv
import itertools
import os
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from detection_assets.datasets.limits import MAX_CSV_CELL_BYTES, MAX_IMAGE_LABEL_BYTES, MAX_JSON_BYTES
from detection_assets.errors import UserError
from detection_assets.store.files import reading

_NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8"


class UnreadableFile(UserError):
    """The file's content is at fault, so it will be the same next time."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path} cannot be read: {cause}.")
        self.cause = cause


def read_bytes(path: str, limit: int = MAX_IMAGE_LABEL_BYTES) -> bytes:
    with reading(path), open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise UnreadableFile(path, f"it is larger than the limit of {limit >> 20:,} MiB")
        return file.read()


def read_text(path: str, limit: int = MAX_IMAGE_LABEL_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableFile(path, _NOT_UTF8) from None


def read_lines(path: str) -> list[str]:
    """The lines that are not blank, stripped."""
    return list(filter(None, map(str.strip, read_text(path).splitlines())))


def read_json(path: str) -> Any:
    try:
        return from_json(read_text(path, MAX_JSON_BYTES))
    except ValueError as error:
        raise UnreadableFile(path, f"it is not valid JSON: {error}") from None


def csv_rows(path: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number. The separator is the one that most of the first lines hold."""
    csv.field_size_limit(MAX_CSV_CELL_BYTES)
    try:
        with reading(path), open(path, encoding="utf-8-sig", newline="") as file:
            head = list(itertools.islice(file, 10))
            separator = max(
                ",;\t|", key=lambda mark: [sum(mark in line for line in head), head and head[0].count(mark)]
            )
            reader = csv.reader(itertools.chain(head, file), delimiter=separator, skipinitialspace=True)
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield reader.line_num, cells
    except UnicodeDecodeError:
        raise UnreadableFile(path, _NOT_UTF8) from None
    except csv.Error as error:
        raise UnreadableFile(path, str(error)) from None


def column_key(heading: str) -> str:
    """A column's heading without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, heading)).lower()
