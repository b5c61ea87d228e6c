"""Progress bars. Long work reports to them, and they are drawn only where an entry point has asked for that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_shown: ContextVar["Progress | None"] = ContextVar("shown", default=None)


@contextmanager
def showing(console: "Console") -> Iterator[None]:
    """Draw the bars of the block's work, if `console` is a terminal or a notebook."""
    from rich import progress

    if not (console.is_terminal or console.is_jupyter):
        yield
        return
    columns = (
        progress.TextColumn("  {task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        token = _shown.set(bars)
        try:
            yield
        finally:
            _shown.reset(token)


@contextmanager
def bar(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes how much of `total` is done. A bar within a bar is not drawn."""
    if not (bars := _shown.get()):
        yield lambda done: None
        return
    task = bars.add_task(label, total=total)
    token = _shown.set(None)
    try:
        yield lambda done: bars.update(task, completed=done)
    finally:
        _shown.reset(token)
        bars.remove_task(task)
