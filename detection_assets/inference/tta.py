"""Test-time augmentation: the flips and scales at which a model predicts."""

from dataclasses import replace

import numpy as np

from detection_assets.inference.detections import Engine
from detection_assets.models.detections import Detections
from detection_assets.settings.card import STRIDE, ModelCard

# Both lie within the zoom that training shows.
SMALLER = 0.8
LARGER = 1.25


def passes(card: ModelCard, engine: Engine) -> list[tuple[ModelCard, Engine]]:
    """The plain pass, and those of the card's `tta` that its input allows."""
    mirrored = _mirrored(engine) if "flip" in card.tta else None
    chosen = [(card, engine)]
    if mirrored:
        chosen.append((card, mirrored))
    if "zoom" in card.tta and not card.square_input:
        chosen += [(_scaled(card, SMALLER), mirrored or engine), (_scaled(card, LARGER), engine)]
    return chosen


def _scaled(card: ModelCard, scale: float) -> ModelCard:
    return card.model_copy(update={"image_size": round(card.image_size * scale / STRIDE) * STRIDE})


def _mirrored(engine: Engine) -> Engine:
    def run(images: np.ndarray, min_scores: np.ndarray | None = None) -> Detections[np.ndarray]:
        width = images.shape[2]

        def flipped(boxes: np.ndarray) -> np.ndarray:
            return boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]

        detections = engine(np.ascontiguousarray(images[:, :, ::-1]), min_scores)
        detections = replace(detections, box=flipped(detections.box))
        if detections.mask is None or detections.mask_window is None:
            return detections
        return replace(detections, mask=detections.mask[:, :, ::-1], mask_window=flipped(detections.mask_window))

    return run
