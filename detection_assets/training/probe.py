"""Trying published models, untrained, on a few training images. It runs on the CPU, so that any machine agrees."""

import tempfile
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch.nn import functional
from torchvision.transforms.functional import normalize

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.images import image_files
from detection_assets.datasets.object_sizes import measure_objects
from detection_assets.datasets.streaming import AnyDataset
from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.geometry.framing import Framing, Resize
from detection_assets.inference.detections import detect, load_pictures
from detection_assets.inference.devices import choose_hardware, keep_freed_memory
from detection_assets.inference.torch_engine import as_input, place, torch_engine
from detection_assets.models import segmenter
from detection_assets.models.design import design_card
from detection_assets.models.detections import Detections
from detection_assets.models.kinds import DEFAULT_KIND, settings_class
from detection_assets.models.vision_transformers import vision_transformer
from detection_assets.settings.models import ModelSettings
from detection_assets.training.image_cache import cached_pictures
from detection_assets.training.recipe import examples
from detection_assets.training.targets import write_train_set
from detection_assets.training.train_set import TrainSet, by_class_in_turn

DETECTOR_IMAGES = 16
SEGMENTER_IMAGES = 6
SIMILARITY_IMAGES = 24
_PROMPTS_AN_IMAGE = 10
_SEGMENTER_SIZE = 512
_SIMILARITY_SIZE = 224
_TIMED_BACKBONE = "mobilenetv4_conv_small"
_CORE_SECONDS_A_STEP = 0.2  # of that backbone, on the core whose costs the plans count


@torch.no_grad()
def similarity(encoder: str, train: AnyDataset) -> float:
    """The mean cosine between the embeddings of different images."""
    images = train.images[:SIMILARITY_IMAGES]  # they are ordered by hash, and so at random
    framing = Framing(_SIMILARITY_SIZE, resize=Resize(1, stretch=True))
    [pictures] = load_pictures(images.image_id.tolist(), image_files(images), framing)
    network = vision_transformer(encoder, pretrained=True, img_size=_SIMILARITY_SIZE).eval()
    pixels = as_input(torch.from_numpy(np.stack([picture.pixels for picture in pictures]))) / 255
    embeddings = network(normalize(pixels, network.pretrained_cfg["mean"], network.pretrained_cfg["std"]))
    cosines = 1 - functional.pdist(functional.normalize(embeddings)) ** 2 / 2
    return cosines.mean().nan_to_num(1).item()  # one image has no pair


@torch.no_grad()
def detector_ap(settings: ModelSettings, train: AnyDataset) -> float:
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
def segmenter_iou(name: str, train: AnyDataset) -> float:
    """The mean IoU of the labels' masks with those made from their boxes."""
    framing = settings_class(DEFAULT_KIND)(kind=DEFAULT_KIND, image_size=_SEGMENTER_SIZE).sized(gpu=False)
    ious = []
    with _written(framing, _sample(train, SEGMENTER_IMAGES, masks_only=True)) as (train_set, _):
        sam = segmenter.Segmenter(segmenter.describe(name, _SEGMENTER_SIZE), name)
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


def cpu_power() -> float:
    """How many of the plans' cores this machine is worth. Counting its own misses shared ones, and bfloat16."""
    keep_freed_memory()
    hardware = choose_hardware("cpu")
    network: Any = timm.create_model(_TIMED_BACKBONE)
    network.to(memory_format=torch.channels_last)
    images = as_input(torch.randint(256, (8, 192, 256, 3)))

    def step() -> None:
        with hardware.autocast():
            loss = network.forward_features(images).square().mean()
        loss.backward()

    return round(_CORE_SECONDS_A_STEP / min(timeit.repeat(step, number=1, repeat=5)), 2)


def _sample(train: AnyDataset, images: int, *, masks_only: bool = False) -> Dataset:
    """Difficult objects count, as they do in training."""
    objects = measure_objects(train).query("has_mask and not is_crowd" if masks_only else "not is_crowd")
    taken = by_class_in_turn(objects.class_name.cat.codes.to_numpy(), objects.image.to_numpy(), images)
    sample = train.of_images(train.images.iloc[np.sort(taken)])
    instances = sample.instances.dropna(subset="rle") if masks_only else sample.instances
    return replace(sample, instances=instances.assign(is_difficult=False))


@contextmanager
def _written(settings: ModelSettings, sample: Dataset) -> Iterator[tuple[TrainSet, Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        card, _ = design_card(settings, sample)
        yield write_train_set(card, sample, folder / "shards", folder).train_set, folder / "shards"
