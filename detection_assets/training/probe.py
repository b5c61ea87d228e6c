"""Trying published models, untrained, on a few training images. It runs on the CPU, so that any machine agrees."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.inference.detections import detect
from detection_assets.inference.devices import choose_hardware
from detection_assets.inference.torch_engine import place, torch_engine
from detection_assets.models import segmenter
from detection_assets.models.design import design_card
from detection_assets.models.detections import Detections
from detection_assets.settings.models import ModelSettings
from detection_assets.training.image_cache import cached_pictures
from detection_assets.training.recipe import examples
from detection_assets.training.train_set import TrainSet, by_class_in_turn, write_train_set

DETECTOR_IMAGES = 16
SEGMENTER_IMAGES = 6
_PROMPTS_AN_IMAGE = 10


@torch.no_grad()
def detector_ap(settings: ModelSettings, train: Dataset) -> float:
    """The box AP of a cold start, before its first step."""
    sample = _sample(train, DETECTOR_IMAGES)
    hardware = choose_hardware("cpu", "float32")
    with _written(settings, sample) as (train_set, shards):
        card = train_set.card
        detector = place(settings.detector()(card, settings), hardware.device).eval()
        detector.prepare(settings, examples(train_set, hardware.device))
        detections = detect(
            card, torch_engine(detector, hardware), cached_pictures(sample.images, card.framing, shards)
        )
    return coco.mean_ap(EvalSet(sample, detections))


@torch.no_grad()
def segmenter_iou(settings: ModelSettings, name: str, train: Dataset) -> float:
    """The mean IoU of the labels' masks with those made from their boxes. `settings` only frame the images."""
    with_masks = replace(train, instances=train.instances[train.instances.rle.notna()])
    ious = []
    with _written(settings, _sample(with_masks, SEGMENTER_IMAGES)) as (train_set, _):
        sam = segmenter.Segmenter(segmenter.describe(name, train_set.card.image_size), name)
        for image, targets in examples(train_set, torch.device("cpu")):
            images, gt_idxs = targets.valid.nonzero()[:_PROMPTS_AN_IMAGE].unbind(1)
            prompts = Detections(
                images, targets.boxes[0, gt_idxs], torch.ones(len(images)), targets.classes[0, gt_idxs]
            )
            found = sam(image, prompts)
            assert found.mask is not None
            assert found.mask_window is not None
            masks = found.mask > 0.5
            gt_masks = targets.masks_in(images, gt_idxs, found.mask_window, masks.shape[1]) > 0.5
            ious.append((masks & gt_masks).sum(dim=(1, 2)) / (masks | gt_masks).sum(dim=(1, 2)).clamp(min=1))
    return torch.cat(ious).mean().item()


def _sample(train: Dataset, images: int) -> Dataset:
    """Crowds and difficult objects do not qualify an image, unless there is nothing else."""
    objects = train.instances[~train.instances.is_crowd]
    scored = objects if objects.is_difficult.all() else objects[~objects.is_difficult]
    taken = by_class_in_turn(scored.class_name.to_numpy(), scored.image_id.to_numpy(), images)
    return train.of_images(train.images[train.images.image_id.isin(taken)])


@contextmanager
def _written(settings: ModelSettings, sample: Dataset) -> Iterator[tuple[TrainSet, Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        card, _ = design_card(settings, sample)
        yield write_train_set(card, sample, folder / "shards", folder).train_set, folder / "shards"
