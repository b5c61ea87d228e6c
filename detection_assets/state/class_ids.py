"""Each class's place in a model's outputs, and the id that results give it. New classes are appended."""

import itertools
from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import BaseModel

from detection_assets.datasets.dataset import LabelIds
from detection_assets.state.folder import State


class ClassIds(BaseModel):
    """Every name that the dataset has had, in the order in which it first appeared.

    Two names share an id only where one has replaced the other.
    """

    FILE: ClassVar[str] = "class_ids.json"

    classes: dict[str, int] = {}
    attributes: dict[str, int] = {}

    @classmethod
    def updated(
        cls, state: State, classes: LabelIds, attributes: LabelIds, renames: Mapping[str, str] | None = None
    ) -> Self:
        """The remembered ids, brought up to date with today's labels and `rename_classes`."""
        with state.locked("memory"):
            earlier = state.read(cls.FILE, cls) or cls()
            ids = cls(
                classes=_merged(earlier.classes, classes, renames or {}, first=1),
                attributes=_merged(earlier.attributes, attributes, {}, first=0),
            )
            state.write(cls.FILE, ids)
        return ids

    def in_order(self) -> tuple[LabelIds, LabelIds]:
        """The classes and the attributes, each sorted by id."""
        return _by_id(self.classes), _by_id(self.attributes)


def _by_id(ids: dict[str, int]) -> LabelIds:
    return {name: ids[name] for name in sorted(ids, key=ids.__getitem__)}


def _merged(remembered: dict[str, int], written: LabelIds, renames: Mapping[str, str], first: int) -> dict[str, int]:
    """The labels' own ids count if they are all distinct whole numbers. Otherwise a name keeps the id that it had."""
    gone = {name: value for name, value in remembered.items() if name not in written}
    ids = {name: value for name, value in written.items() if isinstance(value, int)}
    if len(set(ids.values())) < len(written):
        respelt = {renames.get(name, name).casefold(): value for name, value in gone.items()}
        holders: dict[int, str] = {}
        for name in {**remembered, **written}:  # of two that claim an id, the older keeps it
            if name in written and (value := remembered.get(name, respelt.get(name.casefold()))) is not None:
                holders.setdefault(value, name)
        ids = {name: value for value, name in holders.items()}
    # A new name under a gone one's id is its new name. A known name that moves there is another class.
    moved_to = {value for name, value in ids.items() if remembered.get(name, value) != value}
    ids |= {name: value for name, value in gone.items() if value not in moved_to}
    unused = itertools.count(max([first - 1, *ids.values(), *remembered.values()]) + 1)
    return {name: ids[name] if name in ids else next(unused) for name in {**remembered, **written}}
