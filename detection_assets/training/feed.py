"""Batches in a seeded order, on the training device."""

import math

import numpy as np
import torch

from detection_assets.geometry.boxes import round_up
from detection_assets.training import ranks
from detection_assets.training.train_set import Batch, TrainSet


class Feed:
    def __init__(
        self, train_set: TrainSet, batch_size: int, device: torch.device, *, seed: int, fixed_shapes: bool
    ) -> None:
        self.train_set = train_set
        self.device = device
        self.batch_size = round_up(min(batch_size, len(train_set)), ranks.count())
        self.steps_an_epoch = math.ceil(len(train_set) / self.batch_size)
        self._seed = seed
        self._max_objects = train_set.most_objects if fixed_shapes else None
        self._epoch = -1
        self._resident = self._whole_set() if device.type == "cuda" else None

    def __getitem__(self, step: int) -> Batch:
        """This rank's part of a step's batch. An epoch's last is filled from its first, to keep one shape."""
        epoch, number = divmod(step, self.steps_an_epoch)
        if epoch != self._epoch:
            shuffled = np.random.default_rng([self._seed, epoch]).permutation(self.train_set.epoch_views(epoch))
            batches = np.resize(shuffled, (self.steps_an_epoch, self.batch_size))
            order = torch.from_numpy(batches[:, ranks.number() :: ranks.count()])
            self._order = order.to(self.device) if self._resident else order
            self._epoch = epoch
        if self._resident:
            return Batch(*(tensor[self._order[number]] for tensor in self._resident))
        self.train_set.pixels.read_ahead(self._order[number + 1 : number + 2].flatten().tolist())
        batch = self.train_set.batch(self._order[number].tolist(), self._max_objects)
        if self.device.type == "cuda":
            return Batch(*(tensor.pin_memory().to(self.device, non_blocking=True) for tensor in batch))
        return Batch(*(tensor.to(self.device) for tensor in batch))

    def _whole_set(self) -> Batch | None:
        """Every image on the GPU, if they take under a quarter of its free memory."""
        count = len(self.train_set)
        one = self.train_set.batch([0], self.train_set.most_objects)
        if sum(tensor.nbytes for tensor in one) * count > torch.cuda.mem_get_info(self.device)[0] / 4:
            return None
        whole = Batch(*(tensor.new_empty((count, *tensor.shape[1:]), device=self.device) for tensor in one))
        for start in range(0, count, 64):
            piece = self.train_set.batch(range(start, min(start + 64, count)), self.train_set.most_objects)
            for resident, tensor in zip(whole, piece, strict=True):
                resident[start : start + 64] = tensor
        return whole
