"""What a frozen network gives for an image: in memory for the length of a training, and on disk for the next."""

import hashlib
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load, save
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from detection_assets.store.atomic import read_checked, write_checked

# An image that finds no room is computed each time.
MAX_BYTES = 4 << 30
MAX_DISK_BYTES = 16 << 30


def key_of(image: Tensor) -> str:
    """`image` is (1, 3, height, width), of whole numbers from 0 to 255."""
    pixels = image.permute(0, 2, 3, 1).byte().cpu().numpy().tobytes()
    return f"{hashlib.sha256(pixels).hexdigest()[:32]}-{image.shape[3]}"


def weights_key(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


class FeatureCache:
    def __init__(self) -> None:
        self._features: dict[str, Any] = {}
        self._bytes = 0

    def __deepcopy__(self, memo: object) -> Self:
        return self  # so that the averaged copy of a detector shares it

    def get(self, key: str) -> Any:
        return self._features.get(key)

    def offer(self, key: str, features: Any) -> None:
        """Keep a tensor, or containers of them, if there is room and nothing that made them is learning."""
        tensors = [leaf for leaf in tree_leaves(features) if isinstance(leaf, Tensor)]
        size = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        if self._bytes + size <= MAX_BYTES and not any(tensor.requires_grad for tensor in tensors):
            self._features[key] = features
            self._bytes += size


class StoredFeatures(FeatureCache):
    """For one CPU tensor an image. `folder` must be named after all else that the features depend on."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._disk_bytes = sum(path.stat().st_size for path in folder.glob("[!.]*"))

    def get(self, key: str) -> Tensor | None:
        features = super().get(key)
        if features is None and (content := read_checked(self._folder / key)):
            features = load(content)["features"]
            super().offer(key, features)
        return features

    def offer(self, key: str, features: Tensor) -> None:
        super().offer(key, features)
        if self._disk_bytes + features.nbytes <= MAX_DISK_BYTES:
            write_checked(self._folder / key, save({"features": features}))
            self._disk_bytes += features.nbytes
