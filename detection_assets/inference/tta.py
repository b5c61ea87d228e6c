"""Test-time augmentation: the flips and scales at which a model predicts."""

import numpy as np

from detection_assets.inference.detections import Engine, Found
from detection_assets.settings.card import STRIDE, ModelCard

SCALES = (0.8, 1.25)  # within the zoom that training shows


def passes(card: ModelCard, engine: Engine) -> list[tuple[ModelCard, Engine]]:
    """The plain pass and, with `tta`, those changes that the model was trained on and its input allows."""
    learnt = card.settings.augment if card.settings.tta else []
    engines = [engine, _mirrored(engine)] if "flip" in learnt else [engine]
    found = [(card, each) for each in engines]
    if "zoom" in learnt and not card.square_input:
        for scale, each in zip(SCALES, (engines[-1], engine), strict=True):
            size = round(card.image_size * scale / STRIDE) * STRIDE
            found.append((card.model_copy(update={"image_size": size}), each))
    return found


def _mirrored(engine: Engine) -> Engine:
    def run(images: np.ndarray) -> Found:
        found, width = engine(np.ascontiguousarray(images[:, :, ::-1])), images.shape[2]
        for name in found.keys() & {"box", "mask_window"}:
            found[name] = found[name][:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
        return found | ({"mask": found["mask"][:, :, ::-1]} if "mask" in found else {})

    return run
