"""One colour for each class, on every chart and picture. Red is kept for mistakes."""

import colorsys
from collections.abc import Sequence

Colour = tuple[int, int, int]

_FIRST: list[Colour] = [
    (56, 140, 255),
    (255, 170, 20),
    (20, 190, 130),
    (170, 120, 255),
    (20, 195, 225),
    (200, 200, 30),
    (235, 130, 235),
    (130, 205, 70),
    (175, 135, 85),
    (135, 160, 190),
]
_HUES = (0.11, 0.82)  # from orange to violet


def colour_at(position: int) -> Colour:
    """After the first few, each hue is a golden section on from the last, so that any number stay apart."""
    if position < len(_FIRST):
        return _FIRST[position]
    hue = _HUES[0] + position * 0.381966 % 1 * (_HUES[1] - _HUES[0])
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.5, 0.85)[position % 2], 0.88)
    return round(255 * red), round(255 * green), round(255 * blue)


def class_colour(name: str, classes: Sequence[str]) -> Colour:
    return colour_at(classes.index(name) if name in classes else len(classes))


def css(colour: Colour) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)


def css_by_class(classes: Sequence[str]) -> dict[str, str]:
    return {name: css(colour_at(position)) for position, name in enumerate(classes)}
