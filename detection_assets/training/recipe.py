"""From a written training set to a finished model's files."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file
from torch import Tensor

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation import attributes, coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.detections import boxes_around, detect
from detection_assets.inference.devices import Hardware, choose_hardware, reserved
from detection_assets.inference.machine_locks import first_free
from detection_assets.inference.predictor import LAST_WEIGHTS_FILE, WEIGHTS_FILE
from detection_assets.inference.torch_engine import as_input, place, save_tensors, torch_engine
from detection_assets.models.base import ClassRows, Detector, Targets, carry_rows
from detection_assets.settings.card import ModelCard, read_network_card
from detection_assets.settings.models import ModelSettings
from detection_assets.training import ranks
from detection_assets.training.image_cache import cached_pictures, features_folder
from detection_assets.training.loop import batch_size_for, train
from detection_assets.training.progress import Progress, write_epochs
from detection_assets.training.summary import TrainingSummary
from detection_assets.training.train_set import Batch, TrainSet

logger = logging.getLogger(__name__)

_VALIDATION_IMAGES = 500  # enough to rank epochs; the metrics use them all
_EXAMPLES = 48
_REFINING_IMAGES = 32  # masks can take seconds an image


@dataclass(frozen=True)
class TrainJob:
    card: ModelCard
    settings: ModelSettings  # sized
    targets: Path  # where `write_train_set` wrote
    images: pd.DataFrame  # that it was given
    val: Dataset
    shards: Path
    parent: Path | None = None  # a model's folder, to start from
    checkpoint: Path | None = None
    new_share: float = 1.0  # of the training images, that its start has not seen

    @property
    def start(self) -> Path | None:
        """The folder of the model whose weights it inherits."""
        return self.parent or self.settings.start_from


def fit(job: TrainJob, folder: Path, progress: Progress) -> TrainingSummary:
    """Train, and write `weights.safetensors`, `card.json` and `epochs.parquet` into `folder`.

    Where the best epoch is not the last, `last.safetensors` holds the weights that val had no part in choosing.
    """
    card = job.card
    with _hardware(job.settings) as hardware:
        started = time.monotonic()
        torch.manual_seed(job.settings.seed)
        detector = _starting_point(job)
        settings = job.settings
        effort = warm_effort(read_network_card(job.start), card, job.new_share) if job.start else 1.0
        if not job.parent:  # whoever names a start gets the budget that they asked for, and only a gentler rate
            settings = settings.model_copy(update={"learning_rate": settings.learning_rate * effort})
            effort = 1.0
        train_set = TrainSet(card, job.targets, job.images, job.shards)
        cold_start = None if job.start else job.settings
        with torch.no_grad(), hardware.autocast():
            place(detector, hardware.device).keep_features_in(features_folder(job.shards, card.framing.name))
            detector.prepare(cold_start, examples(train_set, hardware.device))
        val = _sample(job.val)
        rank_images = val.images[ranks.number() :: ranks.count()]
        pictures = cached_pictures(rank_images, card.framing, job.shards)

        def predict_val(model: Detector, *, boxes_only: bool, images: int | None = None) -> EvalSet:
            part = val.of_images(val.images[:images]) if images else val
            ids = set(part.images.image_id)
            own = [picture for picture in pictures if picture.image_id in ids]
            detections = detect(card, torch_engine(model, hardware, boxes_only=boxes_only), own) if own else None
            return EvalSet(part, pd.concat(ranks.gathered(detections), ignore_index=True))

        description = f"{ranks.count()} × {hardware}" if ranks.count() > 1 else str(hardware)
        unit = "tiles" if card.tile else "images"
        logger.info(f"Training {card.kind} on {len(train_set)} {unit} at {card.image_size} px, on {description}")
        trained = train(
            detector,
            settings,
            train_set,
            lambda averaged: coco.mean_ap(predict_val(averaged, boxes_only=True)),
            hardware,
            progress,
            checkpoint=job.checkpoint,
            spent=time.monotonic() - started,
            effort=effort,
            is_cold=not job.start,
        )
        if detector.may_refine_boxes:
            eval_set = predict_val(trained.detector, boxes_only=False, images=_REFINING_IMAGES)
            card = card.model_copy(update={"boxes_from_masks": _masks_give_better_boxes(val, eval_set)})
        if card.attributes:
            matches = match(predict_val(trained.detector, boxes_only=False), ious=[0.5])
            thresholds = attributes.choose_thresholds(matches, card.attributes)
            card = card.model_copy(update={"attribute_thresholds": list(map(float, thresholds))})
    state = trained.state
    if ranks.number() == 0:
        save_tensors(trained.detector.state_dict(), folder / WEIGHTS_FILE)
        if state.best_epoch != len(state.epochs):
            save_tensors(trained.last_weights, folder / LAST_WEIGHTS_FILE)
        card.write(folder)
        write_epochs(folder / "epochs.parquet", state.epochs)
    return TrainingSummary(
        epochs=len(state.epochs),
        best_epoch=state.best_epoch,
        val_ap=state.best_ap,
        val_images_by_rank=ranks.gathered(len(rank_images)),
        seconds=state.seconds,
        batch_size=batch_size_for(job.settings, len(train_set)),
        parameters=sum(parameter.numel() for parameter in detector.parameters()),
        hardware=description,
        skipped_steps=state.losses.skipped_in_all,
    )


def _starting_point(job: TrainJob) -> Detector:
    if not job.start:
        return job.settings.detector()(job.card, job.settings)
    # Where masks or a segmenter have come or gone, the parent may lack parts that have published weights.
    parent_card = read_network_card(job.start)
    same_parts = parent_card.masks == job.card.masks and parent_card.batches_images == job.card.batches_images
    detector = job.settings.detector()(job.card, None if same_parts else job.settings)
    inherit(detector, job.start)
    return detector


def examples(train_set: TrainSet, device: torch.device) -> Iterator[tuple[Tensor, Targets]]:
    """For `Detector.prepare`."""
    for position in train_set.examples(_EXAMPLES):
        batch = Batch(*(tensor.to(device) for tensor in train_set.batch([position])))
        yield as_input(batch.images), batch.targets()


def _masks_give_better_boxes(val: Dataset, plain: EvalSet) -> bool:
    sizes = plain.detections[["image_id"]].merge(plain.images, how="left")[["width", "height"]].to_numpy()
    boxes = boxes_around(plain.detections.rle, sizes, plain.detections[XYXY].to_numpy(float))
    refined = EvalSet(val.of_images(plain.images), plain.detections.assign(**dict(zip(XYXY, boxes.T, strict=True))))
    return coco.mean_ap(refined) > coco.mean_ap(plain)


def warm_effort(parent: ModelCard, card: ModelCard, new_share: float) -> float:
    """The share of the budget and learning rate that a warm start gets: more, the more there is to learn.

    At the full rate, it first forgets: on BCCD, val AP fell to 0.36 and took most of the budget to recover.
    """
    same_task = (
        set(parent.classes) == set(card.classes)
        and set(parent.attributes) == set(card.attributes)
        and parent.masks == card.masks
        and parent.framing.name == card.framing.name
    )
    return min(max(1.8 * new_share, 0.3), 1.0) if same_task else 1.0


def inherit(detector: Detector, parent: Path) -> None:
    """Take a parent's weights. Its classes and attributes keep what they knew, wherever they now stand."""
    parent_card = read_network_card(parent)
    weights = load_file(parent / WEIGHTS_FILE)
    class_rows = detector.class_rows()
    for name, tensor in detector.state_dict().items():
        if name not in weights:
            continue
        if name in class_rows:
            carry_rows(weights[name], parent_card.classes, tensor, detector.card.classes, class_rows[name])
        elif "attributes.logits" in name:
            carry_rows(weights[name], parent_card.attributes, tensor, detector.card.attributes, ClassRows())
        elif tensor.shape == weights[name].shape:
            tensor.copy_(weights[name])


@contextmanager
def _hardware(settings: ModelSettings) -> Iterator[Hardware]:
    """Trainings take turns to gather their GPUs, or two could each hold half and wait for ever."""
    with ExitStack() as held, ExitStack() as turn:
        if ranks.count() > 1 and ranks.number() == 0:
            turn.enter_context(first_free(["gathering"], lambda: logger.info("Waiting for another training's start")))
        ranks.gathered(None)
        hardware = held.enter_context(reserved(choose_hardware(settings.device, settings.precision), settings.devices))
        ranks.gathered(None)
        turn.close()
        yield hardware


def _sample(val: Dataset) -> Dataset:
    """Images with objects come first, so that a sample of a mostly empty split still has an AP."""
    images = val.images.assign(empty=~val.images.image_id.isin(val.instances.image_id.unique()))
    return val.of_images(images.sort_values(["empty", "content_hash"])[:_VALIDATION_IMAGES])
