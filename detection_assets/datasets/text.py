"""Reading users' text files, with errors that name the file."""

import csv
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from xml.etree import ElementTree

from pydantic_core import from_json

from detection_assets.datasets.limits import MAX_CSV_CELL_BYTES, MAX_DOCUMENT_BYTES, MAX_IMAGE_LABEL_BYTES
from detection_assets.errors import UserError
from detection_assets.store.files import reading

_NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8"
_SEPARATORS = ",;\t|"
_HEAD_LINES = 10  # a title or Excel's `sep=` line may precede the header

Columns = dict[str, int]  # positions, by role
ColumnFinder = Callable[[list[str]], Columns]  # it finds none in a row that is not its header


class UnreadableFile(UserError):
    """The file's content is at fault, so it will be the same next time."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path} cannot be read: {cause}.")
        self.cause = cause


class CsvTable(NamedTuple):
    header: list[str]
    columns: Columns
    rows: Iterator[tuple[int, list[str]]]  # with their line numbers


def read_bytes(path: str, limit: int = MAX_IMAGE_LABEL_BYTES) -> bytes:
    with reading(path):
        descriptor = os.open(path, os.O_RDONLY)  # a file object would double the cost of a small file
        try:
            if (size := os.fstat(descriptor).st_size) > limit:
                raise UnreadableFile(path, f"it is larger than the limit of {limit >> 20:,} MiB")
            return b"".join(iter(partial(os.read, descriptor, size + 1), b""))
        finally:
            os.close(descriptor)


def read_head(path: str, size: int = 20_000) -> bytes:
    """A file's start, to recognise it by. A file in another encoding is recognised too, and then explained."""
    with reading(path), open(path, "rb", buffering=0) as file:
        return file.read(size).replace(b"\0", b"").replace(b"\r", b"\n").lstrip(b"\xef\xbb\xbf\xff\xfe")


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
        return from_json(read_text(path, MAX_DOCUMENT_BYTES))
    except ValueError as error:
        raise UnreadableFile(path, f"it is not valid JSON: {error}") from None


def read_xml(path: str, root_tag: str, limit: int = MAX_IMAGE_LABEL_BYTES) -> ElementTree.Element:
    data = read_bytes(path, limit)
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise UnreadableFile(path, "it defines XML entities, which are refused")
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UnreadableFile(path, f"it is not valid XML: {error}") from None
    if root.tag != root_tag:  # in capitals or a namespace, its objects would go unseen
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
            element.attrib = {name.lower(): value for name, value in element.attrib.items()}
    if root.tag != root_tag:
        raise UnreadableFile(path, f"its root is <{root.tag}>, not <{root_tag}>")
    return root


def csv_rows(path: str, separator: str | None = None) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number. The default separator is the one on most of the first lines."""
    csv.field_size_limit(MAX_CSV_CELL_BYTES)
    try:
        with reading(path), open(path, encoding="utf-8-sig", newline="") as file:
            head = list(itertools.islice(file, _HEAD_LINES))
            separator = separator or max(_SEPARATORS, key=lambda mark: sum(mark in line for line in head))
            reader = csv.reader(itertools.chain(head, file), delimiter=separator, skipinitialspace=True)
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield reader.line_num, cells
    except UnicodeDecodeError:
        raise UnreadableFile(path, _NOT_UTF8) from None
    except csv.Error as error:
        raise UnreadableFile(path, str(error)) from None


def csv_separator(path: str, find_columns: ColumnFinder) -> str | None:
    """The separator by which one of the first lines is a header, if any is."""
    lines = list(filter(None, read_head(path).decode("latin-1").split("\n")))[:_HEAD_LINES]
    return next((mark for line in lines for mark in _SEPARATORS if find_columns(line.split(mark))), None)


def csv_table(path: str, find_columns: ColumnFinder, wanted: str) -> CsvTable:
    """The rows under a header, less its repeats where files were joined end to end. `wanted` describes the header."""
    rows = csv_rows(path, csv_separator(path, find_columns))
    header = next((cells for _, cells in itertools.islice(rows, _HEAD_LINES) if find_columns(cells)), None)
    if not header:
        raise UnreadableFile(path, f"it needs a header with {wanted}")
    return CsvTable(header, find_columns(header), (row for row in rows if row[1] != header))


def columns_by_role(header: Iterable[str], headings: Mapping[str, Sequence[str]]) -> Columns:
    """`headings` gives each role's column keys, best first."""
    keys = list(map(column_key, header))
    return {role: keys.index(name) for role, names in headings.items() for name in reversed(names) if name in keys}


def cells_by_role(columns: Columns, cells: list[str]) -> dict[str, str]:
    return {role: cells[position] if position < len(cells) else "" for role, position in columns.items()}


def column_key(heading: str) -> str:
    """A column's heading without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, heading)).lower()


def unguarded(cell: str) -> str:
    """A cell without the `'` that keeps a spreadsheet from running it as a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@", "''", "'\t", "'\r")) else cell
