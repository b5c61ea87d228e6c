"""From a packed dataset to a finished model's files."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation import attributes, coco
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.trial import Trial
from detection_assets.inference.detections import detect
from detection_assets.inference.devices import reserved_hardware
from detection_assets.inference.torch_engine import save_tensors, torch_engine
from detection_assets.models.base import Detector
from detection_assets.models.kinds import KINDS
from detection_assets.settings.card import ModelCard
from detection_assets.training.loop import batch_size_for, train
from detection_assets.training.pack import Pack, packed_pictures
from detection_assets.training.progress import Progress, write_epochs

_VALIDATION_IMAGES = 500  # enough to rank epochs; the metrics use them all


@dataclass(frozen=True)
class Fitting:
    pack: Pack
    val: Dataset
    shards: Path
    parent: Path | None = None  # a model's folder, to start from
    checkpoint: Path | None = None
    new_share: float = 1.0  # of the training images, that the parent has not seen


def fit(job: Fitting, folder: Path, progress: Progress) -> dict[str, Any]:
    """Train, and write `weights.safetensors`, `card.json` and `epochs.parquet` into `folder`. Returns facts.

    Where the best epoch is not the last, `last.safetensors` holds the weights that val had no part in choosing.
    """
    card = job.pack.card
    with reserved_hardware(card.settings, progress.say) as hardware, progress:
        started = time.monotonic()
        torch.manual_seed(card.settings.seed)
        detector = KINDS[card.settings.kind](card, pretrained=card.settings.pretrained and not job.parent)
        if job.parent:
            inherit(detector, job.parent)
        effort = warm_effort(ModelCard.read(job.parent), card, job.new_share) if job.parent else 1.0
        # Images with objects come first, so that a sample of a mostly empty split still has an AP.
        images = job.val.images.assign(empty=~job.val.images.image_id.isin(job.val.instances.image_id.unique()))
        val = job.val.of_images(images.sort_values(["empty", "content_hash"])[:_VALIDATION_IMAGES])
        pictures = packed_pictures(val, card.image_size, job.shards)

        def validate(averaged: Detector) -> float:
            return coco.mean_ap(Trial(val, detect(card, torch_engine(averaged, hardware, boxes_only=True), pictures)))

        progress.say(f"Training {card.settings.kind} on {len(job.pack)} images at {card.image_size} px, on {hardware}")
        trained = train(
            detector,
            job.pack,
            validate,
            hardware,
            progress,
            checkpoint=job.checkpoint,
            spent=time.monotonic() - started,
            effort=effort,
        )
        if card.attributes:
            matches = match(Trial(val, detect(card, torch_engine(trained.detector, hardware), pictures)), ious=[0.5])
            card = card.model_copy(
                update={"attribute_thresholds": attributes.choose_thresholds(matches, card.attributes)}
            )
        description = str(hardware)
    state = trained.state
    save_tensors(trained.detector.state_dict(), folder / "weights.safetensors")
    if state.best_epoch != len(state.epochs):
        save_tensors(trained.last_weights, folder / "last.safetensors")
    card.write(folder)
    write_epochs(folder / "epochs.parquet", state.epochs)
    return {
        "epochs": len(state.epochs),
        "best_epoch": state.best_epoch,
        "val_ap": state.best_ap,
        "seconds": state.seconds,
        "batch_size": batch_size_for(card.settings, len(job.pack)),
        "parameters": sum(parameter.numel() for parameter in detector.parameters()),
        "hardware": description,
    }


def warm_effort(parent: ModelCard, card: ModelCard, new_share: float) -> float:
    """The share of the budget and learning rate that a warm start gets: more, the more there is to learn.

    At the full rate, it first forgets: on BCCD, val AP fell to 0.36 and took most of the budget to recover.
    """
    outputs = [(set(each.classes), set(each.attributes), each.masks, each.image_size) for each in (parent, card)]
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
            first, rows = by_class.get(name, (0, 1))
            tensor[:first] = weights[name][:first]
            tensor[first + rows * len(after) :] = weights[name][first + rows * len(before) :]
            for label in set(before) & set(after):
                source, target = (first + rows * labels.index(label) for labels in (before, after))
                tensor[target : target + rows] = weights[name][source : source + rows]
        elif tensor.shape == weights[name].shape:
            tensor.copy_(weights[name])
