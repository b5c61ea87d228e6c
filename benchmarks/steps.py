"""A trained model's steps at full size, for timing."""

import copy
import itertools

import torch

from detection_assets.inference.devices import choose_hardware, keep_freed_memory
from detection_assets.inference.torch_engine import load_detector
from detection_assets.training.augment import augment
from detection_assets.training.feed import Feed
from detection_assets.training.image_cache import SHARDS
from detection_assets.training.schedule import schedule_at
from detection_assets.training.step import Stepper
from detection_assets.training.train_set import TrainSet


class Steps:
    """Both kinds of step return a loss that is still on the device."""

    def __init__(self, stages):
        keep_freed_memory()
        model = stages.current_model()
        settings = stages.settings.sized(gpu=torch.cuda.is_available())
        targets = stages.targets()
        shards = stages.dataset.cache.memos / SHARDS
        train_set = TrainSet(model.card, targets.artifact.folder, targets.train.images(), shards)
        hardware = choose_hardware(settings.device, settings.precision)
        detector = load_detector(model.card, model.folder / "weights.safetensors")
        self.batch_size = model.provenance.training.batch_size
        self._stepper = Stepper(detector, hardware, settings.learning_rate / 10, settings.augment)
        self._feed = Feed(train_set, self.batch_size, hardware.device, seed=0, fixed_shapes=self._stepper.replays)
        self._schedule = schedule_at(train_set, 1, 0, 0, zooms="zoom" in settings.augment, resizing=False)
        self._numbers = itertools.count()
        no_mosaic = torch.zeros((), device=hardware.device)
        padded = not model.card.resize.multiple
        self._fixed_batch = augment(self._feed[0], settings.augment, no_mosaic, self._schedule.canvas, shifts=padded)
        self._bare = copy.deepcopy(detector)

    def whole(self):
        """As the loop takes it: the next batch, augmentation, the optimisers and the averages."""
        return sum(self._stepper(self._feed[next(self._numbers)], self._schedule).losses.values())

    def bare(self):
        """The forward and backward pass alone, on one fixed batch."""
        self._bare.zero_grad()
        with self._stepper.hardware.autocast():
            loss = sum(self._bare.losses(*self._fixed_batch).values())
        loss.backward()
        return loss
