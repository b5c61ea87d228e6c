"""Rows for people, programs and spreadsheets."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from detection_assets.store.atomic import publishing


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def plain(text: str) -> str:
    """Without line ends or terminal codes, which a name may hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def print_json(rows: Sequence[Mapping[str, Any]]) -> None:
    print(to_json(rows, inf_nan_mode="null", bytes_mode="base64", fallback=lambda value: value.tolist()).decode())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Text:
        text = (
            "" if value is None else f"{value:.4f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
        )
        return Text(plain(text))  # and not markup

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(cell(column), overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    Console(width=None if sys.stdout.isatty() else 240).print(table)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading `'`."""
    guarded = {
        name: table[name].str.replace(r"^([=+\-@\t\r'])", r"'\1", regex=True) for name in table.select_dtypes("str")
    }
    with publishing(path) as draft:
        table.assign(**guarded).to_csv(draft, index=False)
