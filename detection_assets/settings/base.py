"""What all settings share: strict keys, paths that start at the project's folder, and readable errors."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from ruamel.yaml import YAML, YAMLError

from detection_assets.errors import UserError

Parsed = TypeVar("Parsed")
Group = TypeVar("Group", bound="Settings")


def _anchor(path: Path, info: ValidationInfo) -> Path:
    return (Path(info.context or ".") / path.expanduser()).resolve()


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*", name):
        raise ValueError("a name is ASCII letters and digits, joined by single `_` or `-`")
    return name


Location = Annotated[Path, AfterValidator(_anchor)]
Name = Annotated[str, AfterValidator(_check_name)]


def from_environment(value: str) -> str:
    """`value`, or the environment's variable if it is `$NAME`, which keeps secrets out of the project file."""
    return os.environ.get(value.strip("${}"), "") if value.startswith("$") else value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_the_choices(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), list(cls.model_fields), n=1)
                hint = f" (did you mean `{close[0]}`?)" if close else ""
                raise ValueError(f"unknown key `{key}`{hint}; the keys are {', '.join(cls.model_fields)}")
        return values

    def part(self, group: type[Group]) -> Group:
        """Just the fields of one of its base classes, for the stage that reads those."""
        return group(**{name: getattr(self, name) for name in group.model_fields})


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """The command line's `KEY=VALUE` texts, whose values are written as in the project file."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"`--set` takes KEY=VALUE, and not {assignment!r}.")
        try:
            values[key.strip()] = (
                text if text.startswith("#") else YAML(typ="safe").load(text)
            )  # a colour is no comment
        except YAMLError as error:
            raise UserError(f"The value in `--set {assignment}` is not valid YAML: {error}") from None
    return values


def parse(kind: type[Parsed], values: Any, origin: str, folder: Path | None = None) -> Parsed:
    """Validate `values`, whose relative paths start at `folder`. Errors name `origin` and each bad key."""
    try:
        return TypeAdapter(kind).validate_python(values, context=folder)
    except ValidationError as error:
        lines = [f"{origin} is not valid:"]
        for fault in error.errors():
            where = ".".join(map(str, fault["loc"])) or "top level"
            given = "" if isinstance(fault["input"], dict) else f" (it is {fault['input']!r})"
            lines.append(f"  {where}: {fault['msg'].removeprefix('Value error, ')}{given}")
        raise UserError("\n".join(lines)) from None
