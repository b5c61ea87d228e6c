"""Using a trained model from Python."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from detection_assets.datasets.photos import list_images
from detection_assets.errors import UserError
from detection_assets.inference.detections import Engine, detect, load_pictures
from detection_assets.settings.card import ModelCard

ONNX_FILE = "model.onnx"


class Predictor:
    """A model's folder, ready to predict: a champion, an export or a model artifact.

    With `engine="auto"`, an export runs through ONNX Runtime, which needs no PyTorch, unless `device` names a GPU.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        engine: Literal["auto", "onnx", "torch"] = "auto",
        device: str = "auto",
        weights: str = "weights.safetensors",
    ) -> None:
        folder = Path(folder).resolve()  # once, so that a promotion cannot mix two models' files
        if not (folder / "card.json").is_file():
            raise UserError(f"{folder} is not a model's folder: it has no card.json.")
        self.card = ModelCard.read(folder)
        exported = (folder / ONNX_FILE).exists()
        if engine == "onnx" and not exported:
            raise UserError(f"{folder} has no {ONNX_FILE}; this model is served through PyTorch.")
        if engine == "onnx" or (engine == "auto" and exported and device in ("auto", "cpu")):
            self.engine = onnx_engine(folder / ONNX_FILE)
        else:
            from detection_assets.inference.devices import choose_hardware
            from detection_assets.inference.torch_engine import load_detector, torch_engine

            # float32, so that results do not depend on the machine.
            self.engine = torch_engine(load_detector(self.card, folder / weights), choose_hardware(device, "float32"))

    def predict(self, images: str | Path | Iterable[str | Path], *, min_score: float | None = None) -> pd.DataFrame:
        """Detections in image files and folders, above `min_score` or else each class's own threshold."""
        places = [images] if isinstance(images, str | Path) else images
        return self.predict_listed(list_images(map(Path, places)), min_score=min_score)

    def predict_listed(
        self,
        images: pd.DataFrame,
        *,
        min_score: float | None = None,
        advance: Callable[[int], None] = lambda done: None,
    ) -> pd.DataFrame:
        """The same for rows of `image_id` and `path`. `advance` hears how many more images are done."""
        thresholds = self.card.score_thresholds if min_score is None else dict.fromkeys(self.card.classes, min_score)
        tables = []
        for pictures in load_pictures(images.image_id.tolist(), images.path.tolist(), self.card.image_size):
            tables.append(
                detect(self.card, self.engine, pictures, thresholds).drop(columns="attribute_scores", errors="ignore")
            )
            advance(len(pictures))
        return pd.concat(tables, ignore_index=True)


def onnx_engine(path: Path) -> Engine:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # Spinning threads would starve the decoders and the post-processing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(None, {"images": images}), strict=True))

    return run
