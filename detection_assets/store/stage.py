"""A stage: a function from one frozen record of inputs to a folder and some facts.

Its key is derived from that record, and it is given nothing else that could change its result.
"""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

import pandas as pd
from pydantic import BaseModel, ConfigDict

from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.seals import Manifest
from detection_assets.store.tables import read_table

FACTS_FILE = "facts.json"

# While open, it gives the module that each rank runs, and the variables by which its messages find their way back.
RankChannel = AbstractContextManager[tuple[str, dict[str, str]]]


class Facts(BaseModel):
    """What a stage says of its folder."""

    model_config = ConfigDict(frozen=True)


FactsT = TypeVar("FactsT", bound=Facts, covariant=True)
Part = TypeVar("Part")


@dataclass(frozen=True)
class Artifact(Generic[FactsT]):
    """What a stage made."""

    name: str  # within its dataset, such as `grid/metrics`
    folder: Path
    facts: FactsT
    manifest: Manifest
    reused: bool = True

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def address(self) -> str:
        return f"{self.name}/{self.key}"

    def identity(self) -> str:
        """Its files count too, because a stage that is run again on a GPU or a clock may not repeat itself.

        Its facts do not: they follow from the key and the files, or else are timings.
        """
        return fingerprint(self.key, {name: held for name, held in self.manifest.files.items() if name != FACTS_FILE})

    def table(self, name: str, columns: list[str] | None = None) -> pd.DataFrame:
        return read_table(self.folder / f"{name}.parquet", columns)


@dataclass(frozen=True)
class Placement:
    """Where a stage runs, and how it is watched. None of it enters a key."""

    device: str = "auto"
    devices: int = 1
    channel: RankChannel | None = None
    epochs_table: Path | None = None  # rewritten after each epoch


@dataclass(frozen=True)
class Workspace:
    """Where a stage may write. What it finds in `memos` and `checkpoints` saves it time, and changes no result."""

    folder: Path  # empty; it becomes the artifact
    memos: Path  # shared by a dataset's stages, for work that is keyed by content
    checkpoints: Path  # private to this key, and kept until the stage has finished
    placement: Placement


class Stage(ABC, Generic[FactsT]):
    """A subclass is a frozen dataclass whose fields are its inputs."""

    # Raise it when a change to the code alters what is written for the same inputs. It is not a hash of the
    # source, because then an upgrade that changed only a comment would retrain every model.
    revision: ClassVar[int] = 1

    @abstractmethod
    def run(self, work: Workspace) -> FactsT: ...

    @property
    def key(self) -> str:
        return fingerprint(type(self).__name__, self.revision, identity(self))

    @classmethod
    def facts_type(cls) -> type[FactsT]:
        return get_type_hints(cls.run)["return"]


def identity(value: Any) -> Any:
    """What an input contributes to a key, as JSON values.

    A record gives the fields that differ from their defaults, so that a new field reruns nothing. A type that
    stands for stored content gives its own `identity()`. A bare path has none, and is refused.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "identity"):
        return value.identity()
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return {name: identity(field) for name, field in keyed_fields(value).items()}
    if isinstance(value, Mapping):
        return [[name, identity(item)] for name, item in value.items()]  # as pairs, since their order can matter
    if isinstance(value, list | tuple):
        return list(map(identity, value))
    if isinstance(value, re.Pattern):
        return value.pattern
    if isinstance(value, pd.DataFrame):
        return fingerprint(value)
    raise TypeError(f"A {type(value).__name__} cannot be a stage's input, because its content is not in the key.")


def keyed_fields(record: Any) -> dict[str, Any]:
    """The fields of a dataclass or a pydantic model that differ from their defaults."""
    if isinstance(record, BaseModel):
        fields = type(record).model_fields
        defaults = {name: field.get_default(call_default_factory=True) for name, field in fields.items()}
    else:
        defaults = {field.name: field.default for field in dataclasses.fields(record)}
    values = {name: getattr(record, name) for name in defaults}
    return {name: value for name, value in values.items() if isinstance(value, pd.DataFrame) or value != defaults[name]}


def parts_of(value: Any, kind: type[Part]) -> Iterator[Part]:
    """Every `kind` within an input, however deep."""
    if isinstance(value, kind):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from parts_of([getattr(value, field.name) for field in dataclasses.fields(value)], kind)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from parts_of(item, kind)
