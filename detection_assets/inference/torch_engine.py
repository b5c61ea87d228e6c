"""Saving, loading and running a detector in PyTorch. Weights are safetensors, so nothing is ever unpickled."""

from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from detection_assets.errors import DamagedError
from detection_assets.inference.detections import Engine
from detection_assets.inference.devices import Hardware, true_float32
from detection_assets.models.base import Detector
from detection_assets.models.detections import Detections
from detection_assets.models.kinds import detector_class
from detection_assets.settings.card import ModelCard


def serialised(tensors: dict[str, Tensor]) -> bytes:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    return save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.write_bytes(serialised(tensors))


def load_detector(card: ModelCard, weights: Path) -> Detector:
    detector = detector_class(card.kind)(card)
    try:
        detector.load_state_dict(load_file(weights))
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedError(f"{weights} cannot be loaded: {error}") from None
    return detector.eval()


def place(detector: Detector, device: torch.device) -> Detector:
    return detector.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def as_input(images: Tensor) -> Tensor:
    """(batch, height, width, 3) uint8 images as a detector takes them. The result is channels-last for free."""
    return images.permute(0, 3, 1, 2).float()


def torch_engine(detector: Detector, hardware: Hardware, *, boxes_only: bool = False) -> Engine:
    """The detector must be in place. Placing it again would move some weights from under a training's averages."""

    def run(images: np.ndarray, min_scores: np.ndarray | None = None) -> Detections[np.ndarray]:
        pixels = as_input(torch.from_numpy(images).to(hardware.device))
        floors = None if min_scores is None else torch.from_numpy(min_scores).to(hardware.device)
        with torch.no_grad(), hardware.autocast(), true_float32():
            detections = detector(pixels, floors, boxes_only=boxes_only)
        return detections.map(lambda values: values.cpu().numpy())

    return run
