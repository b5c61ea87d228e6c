"""A detector's checkpoint: its network, and how its processor prepares an image."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import transformers
from pydantic import BaseModel

from detection_assets.geometry.framing import Resize
from detection_assets.models import hub

_SIZE_PINS = ("anchor_image_size", "eval_size")  # with these, a network takes one size only
_PYRAMID_FAMILIES = {"rt_detr", "rt_detr_v2", "d_fine", "deimv2"}  # each level must be half the one before


class CheckpointSpec(BaseModel):
    """With this, the network can be built again without the checkpoint."""

    config: dict[str, Any]  # transformers' own
    mean: list[float]
    std: list[float]
    pretrained: bool
    frozen_trunk: bool = False
    own_masks: bool = False  # the checkpoint's mask head is in use
    segmenter: dict[str, Any] | None = None  # SAM's config, if that makes the masks


def _reading(checkpoint: str) -> AbstractContextManager[None]:
    return hub.reading("checkpoint", checkpoint, "an object detector")


def _config(checkpoint: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise ValueError(f"a {config.model_type} model is not an object detector")
    config.update({name: None for name in _SIZE_PINS if hasattr(config, name)})
    return config


def describe(checkpoint: str, *, pretrained: bool, image_size: int | None) -> tuple[CheckpointSpec, int, Resize]:
    """The network, and how its processor resizes an image. `image_size` replaces the processor's longer side."""
    with _reading(checkpoint):
        config = _config(checkpoint)
        processor = transformers.AutoImageProcessor.from_pretrained(checkpoint, trust_remote_code=False)
    spec = CheckpointSpec(
        config=hub.config_values(config),
        mean=processor.image_mean if processor.do_normalize else [0, 0, 0],
        std=processor.image_std if processor.do_normalize else [1, 1, 1],
        pretrained=pretrained,
        own_masks=_has_mask_head(config),
    )
    size = dict(processor.size)
    multiple = _side_multiple(config)
    longest = image_size or max(side for side in size.values() if side)
    if size.get("height"):
        return spec, max(longest // multiple, 1) * multiple, Resize(multiple, stretch=True)
    shorter_share = 1 if image_size else min(side for side in size.values() if side) / longest
    return spec, longest, Resize(multiple, shorter_share)


def untrained(spec: CheckpointSpec, classes: Sequence[str]) -> Any:
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(spec.config)), id2label=dict(enumerate(classes)))
    return _auto_class(masks=spec.own_masks).from_config(config)


def published(checkpoint: str, spec: CheckpointSpec) -> Any:
    """In the form that `untrained` gives, with the checkpoint's own classes."""
    with _reading(checkpoint):
        config = _config(checkpoint)
        network = hub.load_whole(_auto_class(masks=_has_mask_head(config)), checkpoint, config)
    return network.model if _has_mask_head(config) and not spec.own_masks else network


def _auto_class(*, masks: bool) -> Any:
    return transformers.AutoModelForInstanceSegmentation if masks else transformers.AutoModelForObjectDetection


def _has_mask_head(config: Any) -> bool:
    return any(name.endswith("ForInstanceSegmentation") for name in config.architectures or ())


def _side_multiple(config: Any) -> int:
    """What each side of the input must be divisible by. No processor says."""
    backbone: Any = getattr(config, "backbone_config", None)
    if config.model_type == "rf_detr":
        return backbone.patch_size * backbone.num_windows
    if config.model_type == "lw_detr":
        return backbone.patch_size * math.isqrt(backbone.num_windows)
    if config.model_type == "yolos":
        return config.patch_size
    return 32 if config.model_type in _PYRAMID_FAMILIES else 1
