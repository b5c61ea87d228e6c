"""Each class's place in a model's outputs, and the id that results give it. New classes are appended."""

import itertools
from typing import ClassVar, Self

from pydantic import BaseModel

from detection_assets.datasets.dataset import LabelIds
from detection_assets.state.folder import State


class ClassIds(BaseModel):
    """Every name that the dataset has had, in the order in which it first appeared. No two share an id."""

    FILE: ClassVar[str] = "class_ids.json"

    classes: dict[str, int] = {}
    attributes: dict[str, int] = {}

    @classmethod
    def updated(cls, state: State, classes: LabelIds, attributes: LabelIds) -> Self:
        """The remembered ids, brought up to date with today's labels."""
        with state.locked("memory"):
            earlier = state.read(cls.FILE, cls) or cls()
            ids = cls(
                classes=_merged(earlier.classes, classes, first=1),
                attributes=_merged(earlier.attributes, attributes, first=0),
            )
            state.write(cls.FILE, ids)
        return ids


def _merged(remembered: dict[str, int], written: LabelIds, first: int) -> dict[str, int]:
    """The labels' own ids count if they are all distinct whole numbers. Any other name keeps its id, if free."""
    ids = {name: value for name, value in written.items() if isinstance(value, int)}
    if len(set(ids.values())) < len(written):
        ids = {}
    taken = set(ids.values())
    ids |= {name: value for name, value in remembered.items() if name not in ids and value not in taken}
    unused = itertools.count(max([first - 1, *ids.values(), *remembered.values()]) + 1)
    return {name: ids[name] if name in ids else next(unused) for name in {**remembered, **written}}
