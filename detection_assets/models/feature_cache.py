"""What a frozen network gives for an image, kept for the length of a training."""

import hashlib
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

MAX_BYTES = 4 << 30  # an image that finds no room is computed each time

Key = tuple[bytes, torch.Size]


def key_of(image: Tensor) -> Key:
    """`image` is (1, 3, height, width), of whole numbers from 0 to 255."""
    return hashlib.sha256(image.permute(0, 2, 3, 1).byte().cpu().numpy().tobytes()).digest(), image.shape


class FeatureCache:
    def __init__(self) -> None:
        self._features: dict[Key, Any] = {}
        self._bytes = 0

    def __deepcopy__(self, memo: object) -> Self:
        return self  # so that the averaged copy of a detector shares it

    def get(self, key: Key) -> Any:
        return self._features.get(key)

    def offer(self, key: Key, features: Any) -> None:
        """Keep a tensor, or containers of them, if there is room and nothing that made them is learning."""
        tensors = [leaf for leaf in tree_leaves(features) if isinstance(leaf, Tensor)]
        size = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        if self._bytes + size <= MAX_BYTES and not any(tensor.requires_grad for tensor in tensors):
            self._features[key] = features
            self._bytes += size
