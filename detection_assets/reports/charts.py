"""Charts as records that `charts.html` draws in HTML and SVG. Places are in percent, so they fit any width.

No library is used, because a page must hold all that it needs: Plotly alone is 4.8 MB.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

INK = "var(--ink)"
SOFT = "var(--soft)"


class Series(NamedTuple):
    name: str
    xs: Iterable[float]
    ys: Iterable[float | None]
    colour: str = INK
    dashes: str = ""  # SVG's pattern
    tips: Sequence[str] = ()  # for each point, in place of its values
    dot_sizes: Sequence[float] = ()  # for each point; with these, no line joins them


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: list[float]
    log: bool = False

    @classmethod
    def around(cls, title: str, low: float, high: float, *, whole: bool = False) -> "Axis":
        """With about five round ticks."""
        rough = (high - low) / 5 or 1
        power = 10 ** math.floor(math.log10(rough))
        step = max(next(power * size for size in (1, 2, 5, 10) if power * size >= rough * 0.999), 1 if whole else 0)
        first = math.floor(low / step + 1e-6)
        ticks = [round(step * count, 10) for count in range(first, max(math.ceil(high / step - 1e-6), first + 1) + 1)]
        return cls(title, ticks[0], ticks[-1], ticks)

    @classmethod
    def of_shares(cls, title: str) -> "Axis":
        return cls.around(title, 0, 1)

    @classmethod
    def of_ratios(cls, title: str, ticks: list[float]) -> "Axis":
        return cls(title, ticks[0], ticks[-1], ticks, log=True)

    def place(self, value: float) -> float:
        low, high, value = map(math.log, (self.low, self.high, value)) if self.log else (self.low, self.high, value)
        return round(100 * (value - low) / (high - low), 2)

    def label(self, tick: float) -> str:
        return f"1/{1 / tick:g}" if self.log and tick < 1 else f"{tick:,g}"


class Dot(NamedTuple):
    x: float
    y: float  # from the top
    size: float
    tip: str


class Line(NamedTuple):
    series: Series
    dots: list[Dot]
    points: str  # SVG's


@dataclass(frozen=True)
class Plot:
    kind: ClassVar[str] = "plot"

    x: Axis
    y: Axis
    lines: list[Line]
    shows_dots: bool  # otherwise each appears under the pointer


def plot(series: Iterable[Series], x: Axis | str, y: Axis | str, *, dots: bool = False, steps: bool = False) -> Plot:
    """An axis that is given by its title alone runs from 0, or from the least x, over the values."""
    series = list(series)
    points = [np.array([list(each.xs), list(each.ys)], float).T for each in series]
    known = np.concatenate([own[~np.isnan(own).any(axis=1)] for own in points] or [np.zeros((0, 2))])
    highest = known.max(axis=0, initial=0)
    if isinstance(x, str):
        x = Axis.around(x, known[:, 0].min(initial=highest[0]), highest[0], whole=not (known[:, 0] % 1).any())
    y = Axis.around(y, 0, highest[1]) if isinstance(y, str) else y
    lines = []
    for each, own in zip(series, points, strict=True):
        placed = [
            Dot(
                x.place(across),
                round(100 - y.place(up), 2),
                each.dot_sizes[row] if len(each.dot_sizes) else 7,
                each.tips[row] if len(each.tips) else f"{each.name}: {up:.3g} at {across:.3g}",
            )
            for row, (across, up) in enumerate(own.tolist())
            if not (math.isnan(across) or math.isnan(up))
        ]
        lines.append(Line(each, placed, "" if len(each.dot_sizes) else _points(placed, steps)))
    return Plot(x, y, lines, dots)


def _points(dots: list[Dot], steps: bool) -> str:
    ends = [dot.x for dot in dots[1:]] + [100]
    return " ".join(
        f"{dot.x:g},{dot.y:g}" + (f" {end:g},{dot.y:g}" if steps else "") for dot, end in zip(dots, ends, strict=False)
    )


class Bar(NamedTuple):
    name: str
    colour: str
    parts: dict[str, float]  # lengths, by the name of each part


@dataclass(frozen=True)
class Bars:
    """Horizontal, which leaves room for long names. A bar's parts are ever paler."""

    kind: ClassVar[str] = "bars"

    bars: list[Bar]
    digits: int = 0

    @property
    def longest(self) -> float:
        return max((sum(bar.parts.values()) for bar in self.bars), default=0) or 1

    @property
    def opacities(self) -> dict[str, float]:
        names = list(self.bars[0].parts) if self.bars else []
        return dict(zip(names, np.geomspace(1, 0.25, len(names)).round(2).tolist(), strict=True))


def plain_bars(values: Mapping[str, float], digits: int) -> Bars:
    return Bars([Bar(name, SOFT, {"": value}) for name, value in values.items()], digits)


@dataclass(frozen=True)
class Matrix:
    """Without names, it is a bare heat map."""

    kind: ClassVar[str] = "matrix"

    shares: np.ndarray  # (rows, columns), from 0 to 1
    counts: np.ndarray
    names: Sequence[str] = ()  # of both the rows and the columns
    corner: str = ""


Chart = Plot | Bars | Matrix
