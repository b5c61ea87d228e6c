"""Masks for labelled boxes, by SAM 2."""

from collections.abc import Sequence

import numpy as np
import torch

from detection_assets.bars import bar
from detection_assets.datasets.images import ImageFile, load_image
from detection_assets.geometry import rle
from detection_assets.inference.devices import choose_hardware, reserved, true_float32
from detection_assets.inference.torch_engine import as_input
from detection_assets.models import segmenter
from detection_assets.models.detections import Detections

SIZE = 1024


@torch.no_grad()
def masks_for_boxes(name: str, photos: Sequence[tuple[ImageFile, np.ndarray]]) -> list[list[str]]:
    """For each photo, the mask of each of its (n, 4) xyxy boxes."""
    masks = []
    with reserved(choose_hardware()) as hardware, true_float32(), bar("Making masks", len(photos)) as update:
        sam = segmenter.Segmenter(segmenter.describe(name, SIZE), name).to(hardware.device)
        for file, boxes in photos:
            pixels, (width, height) = load_image(file, SIZE)
            scale = np.tile([pixels.shape[1] / width, pixels.shape[0] / height], 2)
            zeros = np.zeros(len(boxes), int)
            prompts = Detections(zeros, (boxes * scale).astype(np.float32), np.ones(len(boxes), np.float32), zeros)
            image = as_input(torch.tensor(pixels[None], device=hardware.device))
            found = sam(image, prompts.map(lambda values: torch.tensor(values, device=hardware.device)))
            assert found.mask is not None
            assert found.mask_window is not None
            places = zip(found.mask.cpu().numpy(), found.mask_window.cpu().numpy() / scale, strict=True)
            masks.append([rle.paste(mask, window.tolist(), height, width) for mask, window in places])
            update(len(masks))
    return masks
