"""One spelling for each class."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from detection_assets.errors import UserError


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def spellings(counts: Mapping[str, int], declared: Mapping[str, object], renames: Mapping[str, str]) -> dict[str, str]:
    """Each written name's class: the commonest of the spellings that differ only in case and spacing.

    Names that the labels declare as separate classes stay apart, and so do single letters, as `a` and `A` in text.
    """
    written = {**dict.fromkeys(declared, 0), **counts}
    commonest: dict[str, str] = {}
    for name in sorted(written, key=lambda name: (-written[name], name != name.lower(), name)):
        commonest.setdefault(tidy(name).casefold(), tidy(name))
    classes = {}
    for name in written:
        spelling = tidy(name)
        if name not in declared and len(spelling) != 1:
            spelling = commonest[spelling.casefold()]
        classes[name] = renames.get(name, renames.get(spelling, spelling))
    return classes


def check_renames(renames: Mapping[str, str], names: Mapping[str, str]) -> list[str]:
    """The keys of `renames` that match no written name."""
    if blank := [old for old, new in renames.items() if not new.strip()]:
        raise UserError(f"`rename_classes` gives `{blank[0]}` an empty name.")
    return [old for old in renames if old not in names and old not in map(tidy, names)]


def check_kept(kept: Iterable[str], written: Sequence[str]) -> None:
    """A mistyped name under `classes` would drop the class that was meant."""
    known = set(map(str.casefold, written))
    for name in kept:
        if name.casefold() not in known:
            close = difflib.get_close_matches(name, written, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The classes are {', '.join(written[:30]) or 'none'}."
            raise UserError(f"`classes` names {name!r}, which no label has after `rename_classes`. {hint}")


def kept_among(kept: Iterable[str], names: Iterable[str]) -> list[str]:
    """The `names` that are listed in `kept`, in another case only where the listed spelling is not among them."""
    names = list(names)
    listed = set(kept)
    respelt = {name.casefold() for name in listed.difference(names) if len(name) > 1}
    return [name for name in names if name in listed or name.casefold() in respelt]


def absent_from(wanted: Iterable[str], names: Collection[str]) -> list[str]:
    return [name for name in wanted if not kept_among([name], names)]


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `2` before `10`."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]


def look_alikes(counts: Mapping[str, int]) -> list[tuple[str, str]]:
    """(rare name, common name) pairs where the first may be a typo of the second."""
    pairs = []
    for name, count in counts.items():
        # Numbered classes, such as `defect_1` and `defect_2`, are alike on purpose.
        common = [
            other
            for other, other_count in counts.items()
            if other_count >= 5 * count and re.sub(r"\d", "", other) != re.sub(r"\d", "", name)
        ]
        pairs += [(name, other) for other in difflib.get_close_matches(name, common, n=1, cutoff=0.78)]
    return pairs
