"""Masks for any detector's boxes, by SAM 2."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from detection_assets.models import hub
from detection_assets.models.base import Design
from detection_assets.models.detections import Detections
from detection_assets.models.layers import extent_of, with_masks
from detection_assets.models.nms import rows_where

MIN_SCORE = 0.05  # each box costs a pass of its decoder
MAX_DETECTIONS = 100  # and tens of megabytes
_BOXES_A_PASS = 4


def _reading(name: str) -> AbstractContextManager[None]:
    return hub.reading("segmenter", name, "a SAM 2 model")


def with_segmenter(design: Design, name: str, size: int) -> Design:
    """The design, with the config from which `Segmenter` is built as its network's `segmenter`."""
    network = design.network | {"segmenter": describe(name, size)}
    return replace(design, network=network, max_detections=MAX_DETECTIONS, batches_images=False)


def describe(name: str, size: int) -> dict[str, Any]:
    with _reading(name):
        values, _ = transformers.Sam2Config.get_config_dict(name)
        if values.get("model_type") not in ("sam2", "sam2_video"):
            raise ValueError(f"its `model_type` is {values.get('model_type')}")
    parts = ("vision_config", "prompt_encoder_config", "mask_decoder_config")
    config: Any = transformers.Sam2Config(**{part: values[part] for part in parts})
    config.prompt_encoder_config.image_size = size
    config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
    return hub.config_values(config)


class Segmenter(nn.Module):
    """It is never trained. `published` names the weights to load."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: dict[str, Any], published: str | None) -> None:
        super().__init__()
        sam_config: Any = transformers.Sam2Config(**config)
        if published:
            with _reading(published):
                self.sam = hub.load_whole(transformers.Sam2Model, published, sam_config)
        else:
            self.sam = transformers.Sam2Model(sam_config)
        self.size = sam_config.prompt_encoder_config.image_size
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1))
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor, detections: Detections[Tensor]) -> Detections[Tensor]:
        """Those of the detections that reach `MIN_SCORE`, with their masks. A doubtful mask lowers its score."""
        detections = detections[rows_where(detections.score > MIN_SCORE)[:, 0]]
        extent = extent_of(images)
        pixels = functional.interpolate((images - self.mean) / self.std, (self.size, self.size), mode="bilinear")
        # One spare prompt, since it cannot run on none.
        image = functional.pad(detections.image, (0, 1))
        prompts = functional.pad(detections.box * self.size / extent.repeat(2), (0, 0, 0, 1))
        logits, quality = self._decode(self.sam.get_image_embeddings(pixels), image, prompts)
        detections = replace(detections, score=detections.score * quality[:-1].float() ** 2)
        return with_masks(detections, logits[:-1], extent)

    def _decode(self, embeddings: list[Tensor], image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Each box's mask logits and expected IoU. A traced graph cannot loop, so it takes them all at once."""
        passes: Iterable[tuple[Tensor, Tensor]] = [(image, boxes)]
        if not torch.compiler.is_exporting():
            passes = zip(image.split(_BOXES_A_PASS), boxes.split(_BOXES_A_PASS), strict=True)
        logits = []
        quality = []
        for rows, prompts in passes:
            own_maps = [maps[rows] for maps in embeddings]
            output = self.sam(image_embeddings=own_maps, input_boxes=prompts[:, None], multimask_output=False)
            logits.append(output.pred_masks[:, 0, 0])
            quality.append(output.iou_scores[:, 0, 0])
        return torch.cat(logits), torch.cat(quality)
