"""Rendering: HTML that needs no network, and markdown in which users' text stays text."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup, escape

from detection_assets.datasets.mirror import original
from detection_assets.wording import counted, listed

_CODE = re.compile(r"`([^`]+)`")


def figure(value: float | None, digits: int = 3) -> str:
    return "–" if value is None or pd.isna(value) else f"{value:,.{digits}f}"


def signed(value: float) -> str:
    return f"{round(value, 3) + 0.0:+.3f}".replace("-", "\N{MINUS SIGN}")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def _sentence(text: str) -> Markup:
    """A message, with what it has in backticks as code."""
    return Markup(_CODE.sub(r"<code>\1</code>", str(escape(text))))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "signed": signed, "duration": duration, "sentence": _sentence}
    environment.filters |= {"thousands": "{:,}".format, "counted": counted, "listed": listed, "original": original}
    return environment


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)


def markdown_text(value: Any) -> str:
    """Backticks stay, since markdown takes what is between two as plain text."""
    parts = _CODE.split("" if value is None else " ".join(str(value).split()))
    return "".join(
        "`" + part.replace("|", r"\|") + "`"
        if number % 2
        else re.sub(r"([\\`*_\[\]<>|!&~$]|(?<=\w):(?=//)|(?<=www)\.)", r"\\\1", part)
        for number, part in enumerate(parts)
    )


def markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return ""
    lines = [map(markdown_text, rows[0]), ["---"] * len(rows[0]), *(map(markdown_text, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
