"""transformers' losses on partly labelled images. Each is given logits on which unknown classes cost nothing."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from detection_assets.models.base import Targets
from detection_assets.models.partial_labels import without_unknown

# The losses' arguments: of the last layer, of all the decoder's layers, and of the encoder's proposals
_BOXES_OF_LOGITS = {
    "logits": "pred_boxes",
    "outputs_class": "outputs_coord",
    "enc_topk_logits": "enc_topk_bboxes",
    "enc_outputs_class": "enc_outputs_coord",
}


@contextmanager
def sparing_unknown(network: Any, targets: Targets, extent: Tensor) -> Iterator[None]:
    """`extent` is the images' width and height."""
    own_loss = network.loss_function

    def loss(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(own_loss).bind(*arguments, **options)
        given = call.arguments
        for logits, boxes in _BOXES_OF_LOGITS.items():
            if given.get(logits) is not None:
                given[logits] = _spared(given[logits], given[boxes], targets, extent, _layer_axis(given))
        return own_loss(*call.args, **call.kwargs)

    network.loss_function = loss if targets.unknown else own_loss
    try:
        yield
    finally:
        network.loss_function = own_loss


def _layer_axis(given: dict[str, Any]) -> int:
    """RT-DETR's kin put the batch before the layers."""
    return 1 if "enc_topk_logits" in given else 0


def _spared(logits: Any, boxes: Any, targets: Targets, extent: Tensor, layer_axis: int) -> Any:
    """For (batch, queries, …) tensors, or those of several layers."""
    if isinstance(logits, list | tuple):
        return [_spared(*layer, targets, extent, layer_axis) for layer in zip(logits, boxes, strict=True)]
    if logits.ndim == 4:
        layers = _spared(logits.unbind(layer_axis), boxes.unbind(layer_axis), targets, extent, layer_axis)
        return torch.stack(layers, layer_axis)
    unknown = targets.unknown_for(box_convert(boxes.detach().float(), "cxcywh", "xyxy") * extent.repeat(2))
    classes = unknown.shape[-1]
    return without_unknown(logits, unknown, background=classes if logits.shape[-1] > classes else None)
