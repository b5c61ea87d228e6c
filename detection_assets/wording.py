"""Numbers and lists in sentences."""

from collections.abc import Iterable

_PLURALS = {"class": "classes", "box": "boxes"}


def counted(count: int, noun: str) -> str:
    """As in `1 rare class` and `1,200 images`."""
    *qualifiers, last = noun.split()
    return " ".join([f"{count:,}", *qualifiers, last if count == 1 else _PLURALS.get(last, f"{last}s")])


def listed(names: Iterable[str], most: int = 6) -> str:
    """As in `a, b and c`, or `a, b and 7 more`."""
    names = list(names)
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def p_value(value: float) -> str:
    return "p < 0.0001" if value < 0.0001 else f"p = {value:.2g}"
