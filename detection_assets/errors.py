"""The error that users can act on."""

from importlib.util import find_spec


class UserError(Exception):
    """A fault in the data, the settings or the machine. Its message names the cause and is shown as it is."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise UserError(f"This needs {missing[0]}: install detection-assets with its `[{extra}]` extra.")
