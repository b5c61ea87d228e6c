"""What the training loop and the predictor ask of a detector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import ModelSettings

MASK_SIDE = 56  # of a label's mask, stored over its own box
LEAST_VISIBLE = 0.25  # an object with less of its box in view is background
BACKBONE_RATE = 0.12  # of the learning rate, where the backbone is pretrained


class Objects(NamedTuple):
    """What augmentation does not move, a row an object."""

    classes: Tensor
    masks: Tensor  # (n, MASK_SIDE, MASK_SIDE) uint8, or (n, 0, 0) without masks
    has_mask: Tensor
    attributes: Tensor  # (n, attributes) bool
    attributes_known: Tensor


@dataclass(frozen=True)
class Targets:
    """A batch's labels, padded to (images, slots, …), in input pixels."""

    boxes: Tensor  # xyxy, clipped to what is visible
    valid: Tensor
    frames: Tensor  # where each mask's corners lie: unclipped, and with x1 > x2 when flipped
    rows: Tensor  # into `objects`
    objects: Objects

    @property
    def classes(self) -> Tensor:
        return self.objects.classes[self.rows]

    def of_images(self, images: slice) -> Self:
        return replace(self, **{name: getattr(self, name)[images] for name in ("boxes", "valid", "frames", "rows")})

    def masks_in(self, images: Tensor, slots: Tensor, windows: Tensor, side: int) -> Tensor:
        """The masks of the objects at (images, slots), each seen through an xyxy window, as (n, side, side)."""
        frames = self.frames[images, slots]
        steps = (torch.arange(side, device=windows.device) + 0.5) / side
        points = torch.lerp(windows[:, :2, None], windows[:, 2:, None], steps)
        extent = (frames[:, 2:] - frames[:, :2])[..., None]
        xs, ys = (2 * (points - frames[:, :2, None]) / torch.where(extent == 0, 1, extent) - 1).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=-1)
        masks = self.objects.masks[self.rows[images, slots]].float()
        return functional.grid_sample(masks[:, None], grid, align_corners=False)[:, 0]


class Detector(nn.Module, ABC):
    """A network with its targets, loss and decoding. Images are (batch, 3, height, width) RGB, from 0 to 255."""

    predicts_instances: ClassVar[bool] = True  # masks and attributes
    fixed_shapes: ClassVar[bool] = True  # a training step can be replayed as a CUDA graph
    exports_to_onnx: ClassVar[bool] = True
    uses_muon: ClassVar[bool] = True
    starts_small: ClassVar[bool] = False  # it trains on shrunken images at first

    backbone: nn.Module

    @abstractmethod
    def __init__(self, card: ModelCard, *, pretrained: bool = False) -> None:
        super().__init__()
        self.card = card

    @abstractmethod
    def loss(self, images: Tensor, targets: Targets) -> Tensor:
        """The batch's loss, in float32 even under autocast."""

    @abstractmethod
    def forward(self, images: Tensor, *, boxes_only: bool = False) -> dict[str, Tensor]:
        """Detections after NMS, a row each: `image` (its place in the batch), `box`, `score` and `label`.

        A model with masks adds `mask` (probabilities over `mask_window`), and one with attributes `attributes`.
        """

    @staticmethod
    @abstractmethod
    def design(settings: ModelSettings) -> dict[str, Any]:
        """The fields of its card that the settings decide, whatever the data."""

    @staticmethod
    def encode_cells(card: ModelCard, targets: Targets, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The cell-grid targets of a batch, if it has a grid, and which (image, slot) objects they represent."""
        return targets.boxes.new_zeros(len(targets.boxes), 0), targets.valid

    def rate_shares(self) -> dict[Tensor, float]:
        """The parameters that learn at other than the full rate."""
        return dict.fromkeys(self.backbone.parameters(), BACKBONE_RATE) if self.card.settings.pretrained else {}

    def class_rows(self) -> dict[str, tuple[int, int]]:
        """The tensors whose first axis runs over the classes: for each, the first class's row and the rows a class."""
        return {}


def carry_rows(
    old: Tensor, before: Sequence[str], new: Tensor, after: Sequence[str], first: int = 0, rows: int = 1
) -> None:
    """Copy each label's rows to where it now stands, and the rows of no label too."""
    new[:first] = old[:first]
    new[first + rows * len(after) :] = old[first + rows * len(before) :]
    for label in set(before) & set(after):
        source, target = (first + rows * labels.index(label) for labels in (before, after))
        new[target : target + rows] = old[source : source + rows]
