"""The errors that users can act on."""

from importlib.metadata import EntryPoint
from importlib.util import find_spec
from typing import Any


class UserError(Exception):
    """A fault in the data, the settings or the machine. Its message names the cause and is shown as it is."""


class TransientError(UserError):
    """A fault of the moment, such as a failed read. It fails the run, and is never recorded as a result."""


class NoWeights(TransientError):
    """A published network could not be downloaded, and the work can be done less well without it."""


class DamagedError(UserError):
    """Something in the store is not as it was written."""


class Outdated(Exception):
    """A step has work to do, and its store is read-only."""


def require_extra(extra: str, *modules: str, needed_by: str = "This") -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise UserError(f"{needed_by} needs {missing[0]}: install detection-assets with its `[{extra}]` extra.")


def load_plugin(entry: EntryPoint) -> Any:
    """What another package's entry point names."""
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise UserError(f"The plug-in `{entry.name} = {entry.value}` cannot be loaded: {error}.") from error
