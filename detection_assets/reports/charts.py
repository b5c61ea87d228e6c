"""Plotly figures as plain data. Plotly reads tags in its text, so users' names are escaped here."""

import html
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Chart = dict[str, Any]

SPLIT_COLOURS = {"train": "#2f6fde", "val": "#f29a2e", "test": "#1fa37a", "set aside": "#9aa3b2"}


def _plain(values: Iterable[Any]) -> list[Any]:
    """Values fit for JSON: text escaped, numbers to five digits, and NaN as None."""

    def plain(value: Any) -> Any:
        if isinstance(value, str):
            return html.escape(value, quote=False)
        if isinstance(value, np.ndarray | list):
            return _plain(value)
        return None if value is None or math.isnan(value) else float(f"{value:.5g}")

    return [plain(value) for value in values]


def _axis(title: str, **options: Any) -> Chart:
    return {"title": {"text": title}, "automargin": True, "exponentformat": "none", **options}


def _chart(traces: list[Chart], x_axis: Chart, y_axis: Chart, **layout: Any) -> Chart:
    return {"data": traces, "layout": {"xaxis": x_axis, "yaxis": y_axis, "showlegend": len(traces) > 1, **layout}}


def _trace(name: str, xs: Iterable[Any], ys: Iterable[Any], **style: Any) -> Chart:
    colour = {"marker": {"color": SPLIT_COLOURS[name]}} if name in SPLIT_COLOURS else {}
    return {"name": _plain([name])[0], "x": _plain(xs), "y": _plain(ys), **colour, **style}


def lines(
    series: Mapping[str, tuple[Iterable[Any], Iterable[Any]]],
    x: str,
    y: str,
    *,
    shares: bool = False,
    markers: bool = False,
    steps: bool = False,
    log_x: bool = False,
) -> Chart:
    """A line for each name's (xs, ys), on axes titled `x` and `y`. With `shares`, y runs from 0 to 1."""
    style = {
        "mode": "lines+markers" if markers else "lines",
        "connectgaps": True,
        "line": {"shape": "hv" if steps else "linear"},
    }
    traces = [_trace(name, xs, ys, **style) for name, (xs, ys) in series.items()]
    x_axis = _axis(x, type="log", dtick="D2", tickformat="~g") if log_x else _axis(x)
    y_axis = _axis(y, range=[0, 1.03]) if shares else _axis(y, rangemode="tozero")
    return _chart(traces, x_axis, y_axis)


def bars(series: Mapping[str, Mapping[str, float]], value: str, *, stacked: bool = False) -> Chart:
    """Horizontal bars, which leave room for long names."""
    traces = [
        _trace(name, lengths.values(), lengths.keys(), type="bar", orientation="h") for name, lengths in series.items()
    ]
    rows = max(map(len, series.values()), default=0)
    y_axis = _axis("", type="category", autorange="reversed", dtick=1, ticksuffix=" ")
    height = max(300, 110 + 20 * rows)
    return _chart(traces, _axis(value), y_axis, barmode="stack" if stacked else "group", height=height)


def heatmap(
    values: np.ndarray, columns: Iterable[Any], rows: Iterable[Any], x: str, y: str, *, counts: np.ndarray | None = None
) -> Chart:
    """`values` is (rows, columns). With `counts` of that shape, the axes are names and each cell shows its count."""
    trace = {"type": "heatmap", "z": _plain(values), "x": _plain(columns), "y": _plain(rows), "showscale": False}
    trace |= {
        "colorscale": [[0, "#f5f8fe"], [1, "#2f6fde"]],
        "zmin": 0,
        "zmax": float(values.max()),
        "hovertemplate": "%{y}, %{x}: %{z}<extra></extra>",
    }
    axis_options: Chart = {"showgrid": False}
    height = 300
    if counts is not None:
        trace |= {
            "text": counts.tolist(),
            "texttemplate": "%{text}" if len(counts) <= 15 else "",
            "hovertemplate": "%{y}, %{x}: %{text}<extra></extra>",
        }
        axis_options |= {"type": "category", "dtick": 1}
        height = max(height, 140 + 18 * len(values))
    return _chart([trace], _axis(x, **axis_options), _axis(y, **axis_options, autorange="reversed"), height=height)


def bubbles(xs: Iterable[float], ys: Iterable[float], counts: np.ndarray, x: str, y: str) -> Chart:
    marker = {"size": _plain(7 + 25 * np.sqrt(counts / counts.max(initial=1))), "opacity": 0.6}
    trace = _trace(
        "",
        xs,
        ys,
        mode="markers",
        marker=marker,
        text=counts.tolist(),
        hovertemplate="%{x} × %{y}: %{text}<extra></extra>",
    )
    return _chart([trace], _axis(x, rangemode="tozero"), _axis(y, rangemode="tozero"))
