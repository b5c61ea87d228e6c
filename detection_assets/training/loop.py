"""The one training loop."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from detection_assets.bars import bar
from detection_assets.inference.devices import Hardware, keep_freed_memory
from detection_assets.models.base import Detector
from detection_assets.settings.models import ModelSettings
from detection_assets.training import ranks
from detection_assets.training.checkpoints import Checkpoints, Epoch, TrainingState
from detection_assets.training.feed import Feed
from detection_assets.training.progress import Progress
from detection_assets.training.schedule import schedule_at
from detection_assets.training.step import Stepper, StepResult
from detection_assets.training.train_set import TrainSet

logger = logging.getLogger(__name__)

_VALIDATION_SHARE = 0.06  # of a time budget
_STEPS_BETWEEN_WAITS = 16  # a GPU's queue is drained this often, so that the clock tells the truth


@dataclass(frozen=True)
class Trained:
    detector: Detector  # with the best epoch's averaged weights
    last_weights: dict[str, Tensor]
    state: TrainingState


def batch_size_for(settings: ModelSettings, images: int) -> int:
    """Small sets want many steps, and large ones can afford steadier ones."""
    if settings.batch_size:
        return settings.batch_size
    if images < 2_000:
        return 8
    return 16 if images < 20_000 else 32


def epochs_for(settings: ModelSettings, images: int) -> int | None:
    """None under a time budget alone. By default, enough to see 15,000 images, within 12 to 100 epochs."""
    if settings.epochs or settings.minutes:
        return settings.epochs
    return min(max(round(15_000 / images), 12), 100)


def train(
    detector: Detector,
    settings: ModelSettings,
    train_set: TrainSet,
    validate: Callable[[Detector], float],
    hardware: Hardware,
    progress: Progress,
    *,
    checkpoint: Path | None = None,
    spent: float = 0.0,
    effort: float = 1.0,
    is_cold: bool = True,
) -> Trained:
    """Train for the settings' budget, of which `spent` seconds went on setting up.

    An existing `checkpoint` is resumed. `validate` gives a detector's AP, by which the best epoch is kept.
    `effort` scales the budget and the learning rate. `is_cold` says that it inherits from no model.
    """
    keep_freed_memory()
    called = time.monotonic()
    stepper = Stepper(detector, hardware, settings.learning_rate * effort, settings.augment)
    checkpoints = Checkpoints(checkpoint)
    batch_size = batch_size_for(settings, len(train_set))
    feed = Feed(train_set, batch_size, hardware.device, seed=settings.seed, fixed_shapes=stepper.replays)
    epochs = epochs_for(settings, len(train_set))
    steps = max(1, round(epochs * effort)) * feed.steps_an_epoch if epochs else None
    seconds = 60 * settings.minutes * effort if settings.minutes else None
    restart_step = settings.restart_after * feed.steps_an_epoch if settings.restart_after and effort == 1 else 0
    state, best = checkpoints.restore(stepper)
    origin = called - (state.seconds or spent)
    setting_up = 0 if state.step else time.monotonic() - origin

    def share_done() -> float:
        """Of the steps or of the time, whichever is further spent."""
        of_steps = state.step / steps if steps else 0
        if not seconds:
            return of_steps
        usable = seconds - state.last_validation_seconds - setting_up
        of_time = min(1, (time.monotonic() - origin - setting_up) / usable) if usable > 0 else 1
        return max(of_steps, ranks.agreed(of_time))

    def place_in_schedule(share: float) -> float:
        if state.step < restart_step:
            return max(state.step / restart_step, share)
        return max(share - state.restarted_at, 0) / (1 - state.restarted_at)

    results: list[StepResult] = []
    lap = time.monotonic()
    share = share_done()
    zooms = "zoom" in settings.augment
    resizing = detector.progressive_resizing and effort > 0.5  # a short warm start has no time to grow again
    # A GPU is past its head start in a second, and a training that restarts has time to spare.
    hurried = is_cold and bool(seconds) and hardware.device.type == "cpu" and not restart_step
    exact_epochs = steps // feed.steps_an_epoch if steps and not seconds else None
    total = exact_epochs or 100
    with bar("Training, epochs" if exact_epochs else "Training, percent", total) as update:
        while not state.finished:
            torch.manual_seed(
                int(np.random.SeedSequence([settings.seed, state.step, ranks.number()]).generate_state(1)[0])
            )
            place = place_in_schedule(share)
            schedule = schedule_at(
                train_set, place, state.step, len(state.epochs), zooms=zooms, resizing=resizing, hurried=hurried
            )
            results.append(stepper(feed[state.step], schedule))
            state.step += 1
            share = share_done()
            state.finished = share >= 1
            annealed = state.finished or state.step == restart_step
            if state.step == restart_step:
                state.restarted_at = share
            epoch_ended = state.finished or state.step % feed.steps_an_epoch == 0
            saving = not state.finished and ranks.number() == 0 and checkpoints.due(epoch_ended=epoch_ended)
            if epoch_ended or saving or len(results) >= _STEPS_BETWEEN_WAITS:
                state.losses.add(results, settings.learning_rate)
                results.clear()
                state.epoch_seconds += time.monotonic() - lap
                lap = time.monotonic()
            progress.advance(share, time.monotonic() - origin)
            update(share * total)
            if epoch_ended:
                affordable = not seconds or ranks.agreed(state.validation_seconds <= _VALIDATION_SHARE * (lap - origin))
                stepper.share_statistics()
                ap = _validated(state, validate, stepper.averaged) if affordable or annealed else None
                if ap is not None and ap >= state.best_ap:
                    state.best_ap = ap
                    state.best_epoch = len(state.epochs) + 1
                    best = _copied(stepper)
                _end_epoch(state, feed, ap)
            state.seconds = time.monotonic() - origin
            if saving:
                checkpoints.save(state, stepper, best)
            if epoch_ended:
                progress.epoch_ended(state.epochs, exact_epochs)
                lap = time.monotonic()
    state.losses.check_whole(state.step, settings.learning_rate)
    if stepper.pieces > 1:
        logger.info(f"Each batch was cut into {stepper.pieces} parts to fit in the GPU's memory")
    last = stepper.averaged.state_dict() | _copied(stepper)
    stepper.averaged.load_state_dict(best, strict=False)
    return Trained(stepper.averaged, last, state)


def _validated(state: TrainingState, validate: Callable[[Detector], float], detector: Detector) -> float:
    started = time.monotonic()
    ap = validate(detector)
    state.last_validation_seconds = time.monotonic() - started
    state.validation_seconds += state.last_validation_seconds
    return ap


def _end_epoch(state: TrainingState, feed: Feed, ap: float | None) -> None:
    terms = pd.DataFrame(ranks.gathered(state.losses.means())).mean().to_dict()
    state.epochs.append(
        Epoch(
            epoch=len(state.epochs) + 1,
            seconds=state.epoch_seconds + (0 if ap is None else state.last_validation_seconds),
            images_per_second=state.losses.steps * feed.batch_size / state.epoch_seconds,
            loss=sum(terms.values()) if terms else None,
            val_ap=ap,
            loss_terms=terms,
            skipped_steps=state.losses.skipped,
        )
    )
    state.epoch_seconds = 0
    state.losses.start_epoch()


def _copied(stepper: Stepper) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in stepper.learnt(stepper.averaged).items()}
