"""A training's whole state in one file, from which a killed run goes on."""

import time
from pathlib import Path

from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from detection_assets.inference.torch_engine import save_tensors
from detection_assets.store.atomic import publishing
from detection_assets.training.step import Stepper


class Epoch(BaseModel):
    epoch: int
    seconds: float
    images_per_second: float
    loss: float | None
    val_ap: float | None


class TrainingState(BaseModel):
    """The step also stands for the random state and the images' order, which are seeded from it."""

    step: int = 0
    seconds: float = 0
    validation_seconds: float = 0
    last_validation_seconds: float = 0
    epoch_seconds: float = 0
    epoch_loss: float = 0
    epoch_steps: int = 0
    epochs: list[Epoch] = []
    best_epoch: int = 0
    best_ap: float = -1
    finished: bool = False


class Checkpoints:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._saved_at, self._cost = time.monotonic(), 0.0

    def due(self, *, epoch_ended: bool) -> bool:
        """At an epoch's end, and every minute of a long one, but never for over 2% of the time."""
        return self.path is not None and time.monotonic() - self._saved_at >= max(
            50 * self._cost, 0 if epoch_ended else 60
        )

    def save(self, state: TrainingState, stepper: Stepper, best: dict[str, Tensor]) -> None:
        assert self.path
        started = time.monotonic()
        with publishing(self.path) as draft:
            tensors = stepper.state() | {f"best/{name}": tensor for name, tensor in best.items()}
            save_tensors(tensors, draft, {"state": state.model_dump_json()})
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started

    def restore(self, stepper: Stepper) -> tuple[TrainingState, dict[str, Tensor]]:
        """The saved state and best weights, with `stepper` set back to them; a fresh state if there is no file."""
        if not (self.path and self.path.exists()):
            return TrainingState(), {}
        with safe_open(self.path, "pt") as file:
            state = TrainingState.model_validate_json(file.metadata()["state"])
        tensors = load_file(self.path)
        stepper.restore(tensors)
        return state, {
            name.removeprefix("best/"): tensor.clone() for name, tensor in tensors.items() if name.startswith("best/")
        }
