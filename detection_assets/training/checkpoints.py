"""A training's whole state in one file, from which a killed run goes on."""

import logging
import time
from pathlib import Path

import torch
from pydantic import BaseModel, Field
from safetensors.torch import load
from torch import Tensor

from detection_assets.inference.torch_engine import serialised
from detection_assets.store.atomic import read_checked, write_checked
from detection_assets.training.loss_log import LossLog
from detection_assets.training.step import Stepper

logger = logging.getLogger(__name__)


class Epoch(BaseModel):
    epoch: int
    seconds: float
    images_per_second: float
    loss: float | None
    val_ap: float | None
    loss_terms: dict[str, float] = {}
    skipped_steps: int = 0


class TrainingState(BaseModel):
    """The step also stands for the random state and the images' order, which are seeded from it."""

    step: int = 0
    seconds: float = 0
    validation_seconds: float = 0
    last_validation_seconds: float = 0
    epoch_seconds: float = 0
    losses: LossLog = Field(default_factory=LossLog)
    epochs: list[Epoch] = []
    restarted_at: float = 0  # the share of the budget
    best_epoch: int = 0
    best_ap: float = -1
    finished: bool = False


class Checkpoints:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._saved_at = time.monotonic()
        self._cost = 0.0  # the seconds that the last one took

    def due(self, *, epoch_ended: bool) -> bool:
        """At an epoch's end, and every minute of a long one, but never for over 2% of the time."""
        interval = max(50 * self._cost, 0 if epoch_ended else 60)
        return self.path is not None and time.monotonic() - self._saved_at >= interval

    def save(self, state: TrainingState, stepper: Stepper, best: dict[str, Tensor]) -> None:
        assert self.path
        started = time.monotonic()
        tensors = stepper.state() | {f"best/{name}": tensor for name, tensor in best.items()}
        tensors["state"] = torch.frombuffer(bytearray(state.model_dump_json().encode()), dtype=torch.uint8)
        write_checked(self.path, serialised(tensors))
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started

    def restore(self, stepper: Stepper) -> tuple[TrainingState, dict[str, Tensor]]:
        """The saved state and best weights, with `stepper` set back to them. Without an intact file, a fresh state."""
        if not (self.path and self.path.exists()):
            return TrainingState(), {}
        content = read_checked(self.path)
        if content is None:
            logger.warning(f"{self.path} is damaged, so the training starts again")
            return TrainingState(), {}
        tensors = load(content)
        stepper.restore(tensors)
        state = TrainingState.model_validate_json(tensors["state"].numpy().tobytes())
        logger.info(f"Resuming after {len(state.epochs)} epochs, from {self.path}")
        return state, {name.removeprefix("best/"): tensors[name] for name in tensors if name.startswith("best/")}
