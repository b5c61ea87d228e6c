"""The error that users can act on."""


class UserError(Exception):
    """A fault in the data, the settings or the machine. Its message names the cause and is shown as it is."""
