"""What changes as a training goes on: the rate, the images' size, and mosaic."""

import math
from typing import NamedTuple

from detection_assets.settings.card import STRIDE
from detection_assets.training.augment import Canvas
from detection_assets.training.train_set import TrainSet

WARMUP = 0.05  # of the budget
FINAL_RATE = 0.02  # of the peak
MOSAIC_SHARE = 0.7  # of the images
MOSAIC_UNTIL = 0.8  # of the budget
MOSAIC_FROM_EPOCH = 20  # it slows learning, and pays only once the images have grown familiar
PROGRESSIVE_SCALES = {0.35: 0.55, 0.7: 0.75}  # until this share of the budget: the images' scale
SMALLEST_SIZE = 128  # to which they shrink
HEAD_START = 150  # steps of a time budget, which take half as long while a pretrained backbone waits
EASING_FROM = 200  # steps; at its first rate, a backbone with frozen statistics diverges in a long training
LEAST_BACKBONE_RATE = 0.15


class ScheduleState(NamedTuple):
    rate: float  # of the peak
    mosaic: float  # the share of images
    averaging: float  # how far the averaged weights move towards the present ones
    canvas: Canvas | None
    backbone_rate: float = 1.0  # times `rate`, for a pretrained one


def schedule_at(
    train_set: TrainSet, progress: float, step: int, epoch: int, *, zooms: bool, resizing: bool, hurried: bool = False
) -> ScheduleState:
    """The recipe when `progress` of the schedule is done. Progressive `resizing` needs an augmentation that `zooms`.

    A `hurried` training gives the untrained layers a head start.
    """
    cosine = FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2
    scale = next((scale for until, scale in PROGRESSIVE_SCALES.items() if resizing and progress < until), 1.0)
    scale = min(max(scale, SMALLEST_SIZE / train_set.card.image_size), 1.0)
    eased = min(max(EASING_FROM / (step + 1), LEAST_BACKBONE_RATE), 1)
    return ScheduleState(
        rate=min((progress + 1e-3) / WARMUP, 1) * cosine,
        mosaic=MOSAIC_SHARE if epoch >= MOSAIC_FROM_EPOCH and progress < MOSAIC_UNTIL else 0.0,
        averaging=1 / (1 + 0.05 * step),  # the mean of about the last 5% of the steps
        canvas=_canvas(train_set, scale) if zooms and not train_set.card.square_input else None,
        backbone_rate=0 if hurried and step < HEAD_START else eased,
    )


def _canvas(train_set: TrainSet, scale: float) -> Canvas:
    """The mean image's shape, so that little is padding where photos are both tall and wide."""
    multiple = train_set.card.resize.multiple or STRIDE
    width, height = (max(1, int(side * scale / multiple + 0.5)) * multiple for side in train_set.mean_size)
    return Canvas(height, width, scale)
