"""What the training loop and the predictor ask of a detector."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_iou

from detection_assets.evaluation.eval_set import ON_LABEL_IOU
from detection_assets.geometry.framing import KEEP_SHAPE, Resize
from detection_assets.models.design import ObjectShapes
from detection_assets.models.detections import Detections
from detection_assets.models.partial_labels import Unknown
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import ModelSettings

MASK_SIDE = 56  # of a label's mask, stored over its own box
LEAST_VISIBLE = 0.25  # an object with less of its box in view is background

Losses = dict[str, Tensor]  # scalars, by name; their sum is minimised
SettingsT = TypeVar("SettingsT", bound=ModelSettings)


class Objects(NamedTuple):
    """What augmentation does not move, a row an object."""

    classes: Tensor
    masks: Tensor  # (n, MASK_SIDE, MASK_SIDE) uint8, or (n, 0, 0) without masks
    has_mask: Tensor
    attributes: Tensor  # (n, attributes) bool
    attributes_known: Tensor


class Origin(NamedTuple):
    """A batch before augmentation, and where each augmented pixel came from."""

    images: Tensor  # (images, height, width, 3) uint8
    sizes: Tensor  # each one's width and height, without its padding
    grid: Tensor  # (augmented images, height, width, xy), for `grid_sample` on the images stacked as one tall one

    def warp(self, maps: Tensor, stride: int) -> Tensor:
        """Move (images, channels, …) feature maps of that `stride` as the pixels were moved. Padding gets zeros."""
        tall = maps.float().transpose(0, 1).flatten(1, 2)[None]
        grid = self.grid[:, stride // 2 :: stride, stride // 2 :: stride]
        warped = functional.grid_sample(tall, grid.flatten(0, 1)[None], align_corners=False)
        return warped[0].unflatten(1, grid.shape[:2]).transpose(0, 1)


@dataclass(frozen=True)
class Targets:
    """A batch's labels, padded to (images, objects, …), in input pixels."""

    boxes: Tensor  # xyxy, clipped to what is visible
    valid: Tensor  # false for padding
    frames: Tensor  # where each mask's corners lie: unclipped, and with x1 > x2 when flipped
    rows: Tensor  # into `objects`
    objects: Objects
    sizes: Tensor  # the width and height, from the top left, outside which an image is all padding
    origin: Origin | None = None
    unknown: Unknown | None = None  # where some images are labelled for only some classes

    @property
    def classes(self) -> Tensor:
        return self.objects.classes[self.rows]

    def of_images(self, images: slice | list[int]) -> Self:
        by_image = ("boxes", "valid", "frames", "rows", "sizes")
        origin = self.origin and self.origin._replace(grid=self.origin.grid[images])
        unknown = self.unknown and Unknown(*(tensor[images] for tensor in self.unknown))
        parts = {name: getattr(self, name)[images] for name in by_image}
        return replace(self, origin=origin, unknown=unknown, **parts)

    def unknown_for(self, boxes: Tensor) -> Tensor:
        """(images, n, classes): the classes on which predicted (images, n, xyxy) boxes must take no loss."""
        assert self.unknown
        centres = torch.minimum((boxes[..., :2] + boxes[..., 2:]) / 2, self.sizes[:, None] - 1).clamp(min=0)
        on_label = (box_iou(boxes, self.boxes) >= ON_LABEL_IOU) & self.valid[:, None]
        return self.unknown.at(centres) & ~on_label.any(dim=2, keepdim=True)

    def masks_in(self, images: Tensor, gt_idxs: Tensor, windows: Tensor, side: int) -> Tensor:
        """The masks of the objects at (images, gt_idxs), each seen through an xyxy window, as (n, side, side)."""
        masks = self.objects.masks[self.rows[images, gt_idxs]]
        return crop_windows(masks, self.frames[images, gt_idxs], windows, side)


def crop_windows(maps: Tensor, frames: Tensor, windows: Tensor, side: int, padding: str = "zeros") -> Tensor:
    """(n, rows, columns) maps that are stretched over xyxy `frames`, each seen through a window, as (n, side, side)."""
    steps = (torch.arange(side, device=windows.device) + 0.5) / side
    points = torch.lerp(windows[:, :2, None], windows[:, 2:, None], steps)
    extent = (frames[:, 2:] - frames[:, :2])[..., None]
    xs, ys = (2 * (points - frames[:, :2, None]) / torch.where(extent == 0, 1, extent) - 1).unbind(1)
    grid = torch.stack([xs[:, None, :].expand(-1, side, -1), ys[:, :, None].expand(-1, -1, side)], dim=-1)
    return functional.grid_sample(maps[:, None].float(), grid, padding_mode=padding, align_corners=False)[:, 0]


class CellTargets(NamedTuple):
    """What the cells of a grid are taught, for a batch of unaugmented images."""

    values: Tensor  # (images, …), in the kind's own encoding
    owners: Tensor  # (images, cells): the object that each cell learns, by its place in its image, or -1
    cell_boxes: Tensor  # (cells, 4) xyxy, in input pixels


@dataclass(frozen=True)
class Design:
    """A kind's part of the card."""

    network: dict[str, Any] = field(default_factory=dict)  # JSON values, from which the detector is built
    square_input: bool = False  # images are padded to `image_size` squared, and not to a multiple of 32
    resize: Resize = KEEP_SHAPE
    image_size: int | None = None  # in place of the one that the settings or the data suggest
    max_detections: int | None = None  # likewise
    batches_images: bool = True  # in prediction; off where one image can take gigabytes


class ClassRows(NamedTuple):
    """Where the classes lie along a tensor's first axis."""

    first: int = 0
    per_class: int = 1


class Detector(nn.Module, ABC, Generic[SettingsT]):
    """A network with its targets, loss and decoding. Images are (batch, 3, height, width) RGB, from 0 to 255."""

    fixed_shapes: ClassVar[bool] = False  # a training step can be replayed as a CUDA graph
    exports_to_onnx: ClassVar[bool] = False
    uses_muon: ClassVar[bool] = False  # for its dense convolutions; all else takes AdamW
    progressive_resizing: ClassVar[bool] = False  # it trains on shrunken images at first

    def __init__(self, card: ModelCard, start: SettingsT | None = None) -> None:
        """Build the network from the card alone.

        `start` is given for a cold start, and the pretrained weights that it names are then loaded. Without it,
        the caller loads every weight.
        """
        super().__init__()
        self.card = card

    @staticmethod
    def design(settings: SettingsT, shapes: ObjectShapes) -> Design:
        """What the card must record for `__init__` to build this network."""
        return Design()

    def prepare(self, start: SettingsT | None, examples: Iterable[tuple[Tensor, Targets]]) -> None:
        """Called before the first step. `examples` are a few unaugmented training images of each class, singly."""

    def keep_features_in(self, folder: Path) -> None:
        """Called before `prepare`, under autocast. Later trainings at this input size are given the same folder."""

    @abstractmethod
    def losses(self, images: Tensor, targets: Targets) -> Losses:
        """The terms of the batch's loss, in float32 even under autocast."""

    @abstractmethod
    def forward(
        self, images: Tensor, min_scores: Tensor | None = None, *, boxes_only: bool = False
    ) -> Detections[Tensor]:
        """Detections after NMS, with masks and attributes if the card has them and `boxes_only` is off.

        The caller will drop whatever scores under its class's `min_scores`, so no mask need be made for it.
        """

    @staticmethod
    def encode_cells(card: ModelCard, targets: Targets, shape: tuple[int, int]) -> CellTargets | None:
        """None for a kind without a grid. `shape` is the input's height and width."""
        return None

    @property
    def can_be_recorded(self) -> bool:
        """Whether `forward` takes the same steps for any input, so that one run gives its ONNX graph."""
        return False

    @property
    def may_refine_boxes(self) -> bool:
        """Whether its masks' extents should replace its boxes, if they are better on val."""
        return False

    def pretrained_backbone(self) -> list[Tensor]:
        """Its parameters, which the schedule holds back: at first under a time budget, and in a long training."""
        return []

    def rate_shares(self) -> dict[Tensor, float]:
        """The parameters that learn at other than the full rate."""
        return {}

    def class_rows(self) -> dict[str, ClassRows]:
        """The tensors whose first axis runs over the classes. A warm start moves their rows with their classes."""
        return {}


def carry_rows(old: Tensor, before: Sequence[str], new: Tensor, after: Sequence[str], layout: ClassRows) -> None:
    """Copy each label's rows to where it now stands, and the rows of no label too."""
    first, per_class = layout
    new[:first] = old[:first]
    new[first + per_class * len(after) :] = old[first + per_class * len(before) :]
    for label in set(before) & set(after):
        source = first + per_class * before.index(label)
        target = first + per_class * after.index(label)
        new[target : target + per_class] = old[source : source + per_class]
