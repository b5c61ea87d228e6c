"""Rendering: HTML that needs no network, and markdown in which users' text stays text."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any

import jinja2
import pandas as pd

from detection_assets.datasets.images import image_file
from detection_assets.reports import drawing


def figure(value: float | None, digits: int = 3) -> str:
    return "–" if value is None or pd.isna(value) else f"{value:.{digits}f}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "duration": duration, "thousands": "{:,}".format}
    environment.globals["plotly"] = (resources.files("plotly") / "package_data/plotly.min.js").read_text("utf-8")
    return environment


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)


def card(
    image: Any, caption: str, classes: Sequence[str], layers: Mapping[str, pd.DataFrame], *, longest: int = 520
) -> dict[str, Any]:
    """A gallery's entry: the photo of an `images` row, under `labels`, `detections` and `marked` layers."""
    size = (image.width, image.height)
    picture = drawing.photo(image_file(image), size, longest)
    beside_detections = drawing.WHITE if "detections" in layers else None
    colours = {"labels": beside_detections, "detections": None, "marked": drawing.RED}
    overlays = {
        name: drawing.layer(
            objects, size, picture.size, classes, colour=colours[name], captions_below=colours[name] == drawing.WHITE
        )
        for name, objects in layers.items()
    }
    return {
        "photo": drawing.data_url(drawing.encode(picture)),
        "layers": {name: drawing.data_url(drawing.encode(overlay)) for name, overlay in overlays.items()},
        "name": image.image_id,
        "caption": caption,
    }


def legend(classes: Sequence[str], commonest: Sequence[str]) -> dict[str, str]:
    """The CSS colours of the commonest classes, since crowded pictures have no captions."""
    return {name: f"rgb{drawing.class_colour(classes.index(name))}" for name in commonest[:12]}


def markdown_text(value: Any) -> str:
    text = "" if value is None else " ".join(str(value).split())
    return re.sub(r"([\\`*_\[\]<>|!&~$]|(?<=\w):(?=//)|(?<=www)\.)", r"\\\1", text)


def markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return ""
    lines = [map(markdown_text, rows[0]), ["---"] * len(rows[0]), *(map(markdown_text, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
