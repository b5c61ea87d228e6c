"""The losses of the present epoch, and the signs that a training has stopped learning."""

import math
from collections import Counter

import torch
from pydantic import BaseModel

from detection_assets.errors import UserError
from detection_assets.training.step import StepResult

_MOST_SKIPPED_IN_A_ROW = 32  # by then, float16's loss scale has fallen as far as could help


class LossLog(BaseModel):
    """One bad batch is skipped, but a run of them is an error."""

    sums: dict[str, float] = {}  # by term, over the epoch's steps that were not skipped
    steps: int = 0  # in the epoch, as is `skipped`
    skipped: int = 0
    skipped_in_all: int = 0
    skipped_in_a_row: int = 0

    def add(self, results: list[StepResult], learning_rate: float) -> None:
        """Take in some steps, with one wait for the device."""
        scalars = [scalar for result in results for scalar in (*result.losses.values(), result.skipped)]
        values = iter(torch.stack(scalars).tolist())
        bad_terms: Counter[str] = Counter()
        for result in results:
            losses = {name: next(values) for name in result.losses}
            not_finite = [name for name, loss in losses.items() if not math.isfinite(loss)]
            bad_terms.update(not_finite)
            self._add_step(None if next(values) or not_finite else losses)
        if names := [f"`{name}`" for name, count in bad_terms.items() if count > max(1, len(results) / 2)]:
            raise _failure(f"The loss has stopped being finite, in {', '.join(names)}", learning_rate)
        if self.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise _failure(f"The last {self.skipped_in_a_row} steps had gradients that were not finite", learning_rate)

    def check_whole(self, steps: int, learning_rate: float) -> None:
        """At the end of a training of so many `steps`."""
        if self.skipped_in_all > steps / 2:
            raise _failure(f"{self.skipped_in_all} of {steps} steps had gradients that were not finite", learning_rate)

    def means(self) -> dict[str, float]:
        return {name: total / (self.steps - self.skipped) for name, total in self.sums.items()}

    def start_epoch(self) -> None:
        self.sums = {}
        self.steps = 0
        self.skipped = 0

    def _add_step(self, losses: dict[str, float] | None) -> None:
        """None for one that was skipped."""
        self.steps += 1
        if losses is None:
            self.skipped += 1
            self.skipped_in_all += 1
            self.skipped_in_a_row += 1
        else:
            self.skipped_in_a_row = 0
            for name, loss in losses.items():
                self.sums[name] = self.sums.get(name, 0) + loss


def _failure(cause: str, learning_rate: float) -> UserError:
    return UserError(f"{cause}. Lower `learning_rate` (now {learning_rate:g}), or set `precision: float32`.")
