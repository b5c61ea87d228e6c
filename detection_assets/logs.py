"""Where the package's log goes. The library only emits it, and each entry point chooses a destination."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGE = logging.getLogger("detection_assets")


class _Forwarder(logging.Handler):
    def __init__(self, target: logging.Logger) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        self._target.log(record.levelno, record.getMessage())


@contextmanager
def forwarding(target: logging.Logger) -> Iterator[None]:
    """Send progress and warnings to `target` alone, such as a Dagster step's log."""
    handler = _Forwarder(target)
    level = _PACKAGE.level
    propagate = _PACKAGE.propagate
    _PACKAGE.addHandler(handler)
    _PACKAGE.setLevel(logging.INFO)
    _PACKAGE.propagate = False
    try:
        yield
    finally:
        _PACKAGE.removeHandler(handler)
        _PACKAGE.setLevel(level)
        _PACKAGE.propagate = propagate


def console_logger() -> logging.Logger:
    """Plain lines on standard error."""
    logger = logging.Logger("console")
    logger.addHandler(logging.StreamHandler())
    return logger
