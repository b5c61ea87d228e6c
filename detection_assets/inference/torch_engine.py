"""Saving, loading and running a detector in PyTorch. Weights are safetensors, so nothing is ever unpickled."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from detection_assets.inference.detections import Engine
from detection_assets.inference.devices import Hardware
from detection_assets.models.base import Detector
from detection_assets.models.kinds import KINDS
from detection_assets.settings.card import ModelCard


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, path, metadata)


def load_detector(card: ModelCard, weights: Path) -> Detector:
    detector = KINDS[card.settings.kind](card)
    detector.load_state_dict(load_file(weights))
    return detector.eval()


def place(detector: Detector, device: torch.device) -> Detector:
    return detector.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def as_input(images: Tensor) -> Tensor:
    """(batch, height, width, 3) uint8 images as a detector takes them. The result is channels-last for free."""
    return images.permute(0, 3, 1, 2).float()


def torch_engine(detector: Detector, hardware: Hardware, *, boxes_only: bool = False) -> Engine:
    place(detector, hardware.device)

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        with torch.no_grad(), hardware.autocast():
            found = detector(as_input(torch.from_numpy(images).to(hardware.device)), boxes_only=boxes_only)
        return {name: values.cpu().numpy() for name, values in found.items()}

    return run
