"""Telling the user how a training goes, in one line an epoch."""

import logging
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from detection_assets.store import tables
from detection_assets.training.checkpoints import Epoch

logger = logging.getLogger(__name__)


class Progress:
    """`epochs_table`, if given, is rewritten after each epoch, for the `epochs` view.

    `watch` hears the share of the budget spent and the val AP, and may end the training by raising.
    """

    def __init__(self, epochs_table: Path | None = None, watch: Callable[[float, float], None] | None = None) -> None:
        self.epochs_table = epochs_table
        self._watch = watch
        self._left = timedelta()
        self._share = 0.0

    def advance(self, share: float, seconds: float) -> None:
        self._left = timedelta(seconds=round(seconds * (1 - share) / max(share, 1e-6)))
        self._share = share

    def epoch_ended(self, epochs: list[Epoch], total: int | None) -> None:
        """`total` is None under a time budget."""
        if self.epochs_table:
            write_epochs(self.epochs_table, epochs)
        last = epochs[-1]
        place = f" of {total}" if total else f", at {self._share:.0%} of the budget"
        logger.info(f"Epoch {last.epoch}{place}: {_described(last)}, ETA {self._left}")
        if self._watch and last.val_ap is not None:
            self._watch(self._share, last.val_ap)


def _described(epoch: Epoch) -> str:
    parts = []
    if epoch.loss is not None:
        terms = ", ".join(f"{name} {loss:.3f}" for name, loss in epoch.loss_terms.items())
        parts.append(f"loss {epoch.loss:.3f} ({terms})")
    if epoch.skipped_steps:
        parts.append(f"skipped steps {epoch.skipped_steps}")
    if epoch.val_ap is not None:
        parts.append(f"val AP {epoch.val_ap:.3f}")
    return ", ".join([*parts, f"{epoch.images_per_second:.0f} images/s"])


def write_epochs(path: Path, epochs: list[Epoch]) -> None:
    tables.write_table(path, tables.from_rows((list(epoch.model_dump().values()) for epoch in epochs), tables.EPOCHS))
