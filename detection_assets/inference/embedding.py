"""What parts of photos look like, to a published network that no label of the user's has shaped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import normalize

from detection_assets.bars import bar
from detection_assets.datasets.images import ImageFile, inspect_image, load_image
from detection_assets.errors import NoWeights
from detection_assets.inference.torch_engine import as_input
from detection_assets.models.backbone_settings import PRESETS
from detection_assets.models.folding import fold_norms
from detection_assets.store.memos import in_threads

# The default backbone, so that nothing more is downloaded. DINOv2 takes ten times as long, and finds no more mistakes.
ENCODER = PRESETS["small"].backbone
_PHOTOS_A_PASS = 16
_BATCH = 64


@torch.no_grad()
def embed(photos: Sequence[tuple[ImageFile, np.ndarray]], side: int, photo_size: int) -> np.ndarray:
    """A float16 vector for each window of each photo. Windows are (n, 4) xyxy, in fractions of the photo.

    A photo is shrunk to at most `photo_size`, and each window of it is stretched to a square of `side`.
    """
    try:
        network: Any = timm.create_model(ENCODER, pretrained=True, num_classes=0).eval()
    except Exception as error:  # the hub's client raises many kinds
        raise NoWeights(f"{ENCODER} could not be downloaded ({type(error).__name__})") from None
    fold_norms(network)
    network.to(memory_format=torch.channels_last)
    statistics = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]

    def crops(photo: tuple[ImageFile, np.ndarray]) -> np.ndarray:
        file, windows = photo
        header = inspect_image(file, whole=False)
        picture = Image.fromarray(load_image(file, min(photo_size, max(header.width, header.height)))[0])
        boxes = windows.clip(0, 1) * np.tile(picture.size, 2)
        return np.array([picture.resize((side, side), Image.Resampling.BILINEAR, tuple(box)) for box in boxes])

    vectors = []
    with bar("Looking at photos", len(photos)) as update:
        for start in range(0, len(photos), _PHOTOS_A_PASS):
            pixels = torch.from_numpy(np.concatenate(in_threads(crops, photos[start : start + _PHOTOS_A_PASS])))
            for batch in pixels.split(_BATCH):
                features = network.forward_features(normalize(as_input(batch) / 255, *statistics))
                vectors.append(features.mean((2, 3)))
            update(start)
    return torch.cat(vectors).half().numpy()
