"""From a packed dataset to a finished model's files."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors.torch import load_file

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation import attributes, coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.inference.detections import detect
from detection_assets.inference.devices import Hardware, first_free, reserved_hardware
from detection_assets.inference.torch_engine import save_tensors, torch_engine
from detection_assets.models.base import Detector, carry_rows
from detection_assets.models.kinds import KINDS
from detection_assets.settings.card import ModelCard
from detection_assets.training import ranks
from detection_assets.training.loop import batch_size_for, train
from detection_assets.training.progress import Progress, write_epochs
from detection_assets.training.train_set import TrainSet, cached_pictures

_VALIDATION_IMAGES = 500  # enough to rank epochs; the metrics use them all


@dataclass(frozen=True)
class TrainJob:
    card: ModelCard
    targets: Path  # where `write_train_set` wrote
    images: pd.DataFrame  # that it packed
    val: Dataset
    shards: Path
    parent: Path | None = None  # a model's folder, to start from
    checkpoint: Path | None = None
    new_share: float = 1.0  # of the training images, that the parent has not seen


def fit(job: TrainJob, folder: Path, progress: Progress) -> dict[str, Any]:
    """Train, and write `weights.safetensors`, `card.json` and `epochs.parquet` into `folder`. Returns facts.

    Where the best epoch is not the last, `last.safetensors` holds the weights that val had no part in choosing.
    """
    card = job.card
    with _hardware(card, progress) as hardware, progress:
        started = time.monotonic()
        torch.manual_seed(card.settings.seed)
        detector = KINDS[card.settings.kind](card, pretrained=card.settings.pretrained and not job.parent)
        if job.parent:
            inherit(detector, job.parent)
        effort = warm_effort(ModelCard.read(job.parent), card, job.new_share) if job.parent else 1.0
        train_set, val = TrainSet(card, job.targets, job.images, job.shards), _sample(job.val)
        own_images = val.images[ranks.number() :: ranks.count()]
        pictures = cached_pictures(own_images, card.framing, job.shards)

        def eval_set(model: Detector, *, boxes_only: bool) -> EvalSet:
            found = detect(card, torch_engine(model, hardware, boxes_only=boxes_only), pictures) if pictures else None
            return EvalSet(val, pd.concat(ranks.gathered(found), ignore_index=True))

        description = f"{ranks.count()} × {hardware}" if ranks.count() > 1 else str(hardware)
        unit = "tiles" if card.settings.tile else "images"
        progress.say(
            f"Training {card.settings.kind} on {len(train_set)} {unit} at {card.image_size} px, on {description}"
        )
        trained = train(
            detector,
            train_set,
            lambda averaged: coco.mean_ap(eval_set(averaged, boxes_only=True)),
            hardware,
            progress,
            checkpoint=job.checkpoint,
            spent=time.monotonic() - started,
            effort=effort,
        )
        if card.attributes:
            matches = match(eval_set(trained.detector, boxes_only=False), ious=[0.5])
            card = card.model_copy(
                update={"attribute_thresholds": attributes.choose_thresholds(matches, card.attributes)}
            )
    state = trained.state
    if ranks.number() == 0:
        save_tensors(trained.detector.state_dict(), folder / "weights.safetensors")
        if state.best_epoch != len(state.epochs):
            save_tensors(trained.last_weights, folder / "last.safetensors")
        card.write(folder)
        write_epochs(folder / "epochs.parquet", state.epochs)
    return {
        "epochs": len(state.epochs),
        "best_epoch": state.best_epoch,
        "val_ap": state.best_ap,
        "val_images_by_rank": ranks.gathered(len(own_images)),
        "seconds": state.seconds,
        "batch_size": batch_size_for(card.settings, len(train_set)),
        "parameters": sum(parameter.numel() for parameter in detector.parameters()),
        "hardware": description,
    }


@contextmanager
def _hardware(card: ModelCard, progress: Progress) -> Iterator[Hardware]:
    """Trainings take turns to gather their GPUs, or two could each hold half and wait for ever."""
    with ExitStack() as held, ExitStack() as turn:
        if ranks.count() > 1 and ranks.number() == 0:
            turn.enter_context(first_free(["gathering"], lambda: progress.say("Waiting for another training's start")))
        ranks.gathered(None)
        hardware = held.enter_context(reserved_hardware(card.settings, progress.say))
        ranks.gathered(None)
        turn.close()
        yield hardware


def _sample(val: Dataset) -> Dataset:
    """Images with objects come first, so that a sample of a mostly empty split still has an AP."""
    images = val.images.assign(empty=~val.images.image_id.isin(val.instances.image_id.unique()))
    return val.of_images(images.sort_values(["empty", "content_hash"])[:_VALIDATION_IMAGES])


def warm_effort(parent: ModelCard, card: ModelCard, new_share: float) -> float:
    """The share of the budget and learning rate that a warm start gets: more, the more there is to learn.

    At the full rate, it first forgets: on BCCD, val AP fell to 0.36 and took most of the budget to recover.
    """
    outputs = [(set(each.classes), set(each.attributes), each.masks, each.framing) for each in (parent, card)]
    return min(max(1.8 * new_share, 0.3), 1.0) if outputs[0] == outputs[1] else 1.0


def inherit(detector: Detector, parent: Path) -> None:
    """Take a parent's weights. Its classes and attributes keep what they knew, wherever they now stand."""
    old, new = ModelCard.read(parent), detector.card
    weights, by_class = load_file(parent / "weights.safetensors"), detector.class_rows()
    for name, tensor in detector.state_dict().items():
        if name not in weights:
            continue
        if name in by_class or "attributes.logits" in name:
            before, after = (old.classes, new.classes) if name in by_class else (old.attributes, new.attributes)
            carry_rows(weights[name], before, tensor, after, *by_class.get(name, ()))
        elif tensor.shape == weights[name].shape:
            tensor.copy_(weights[name])
