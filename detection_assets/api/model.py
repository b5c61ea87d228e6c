"""A trained model, for notebooks and services."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detection_assets.errors import UserError, require_extra
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.predictor import Predictor
from detection_assets.settings.card import METRICS_FILE, read_version


class Model(Predictor):
    """A trained model, as `train` and `load` return it. `predict` and `stream` detect objects.

    Attributes:
        card: Its classes, thresholds and input size.
        folder: Where its files are.
        version: The name of its weights.
        metrics: Its figures on val and test, with the columns `split`, `metric`, `class_name`, `iou` and `value`.
        report: Its HTML report. An exported bundle has none, because a report holds the dataset's photos.
    """

    @cached_property
    def version(self) -> str:
        return read_version(self.folder)

    @cached_property
    def metrics(self) -> pd.DataFrame | None:
        if (self.folder / METRICS_FILE).exists():
            return pd.read_json(self.folder / METRICS_FILE, dtype={"class_name": "str"}, precise_float=True)
        path = self._in_store("history", f"*/{self.version}.parquet")
        return pd.read_parquet(path).drop(columns=["version", "created_at"]) if path else None

    @cached_property
    def report(self) -> Path | None:
        published = self._in_store("reports", f"*.{self.version}.html")
        return published or self._in_store("history", f"*/{self.version}.html")

    def export(self, folder: str | os.PathLike[str]) -> Path | str:
        """Write it as a bundle, which `load`, `predict`, `serve` and `start_from` take, and return that folder.

        The folder may be an `s3://` or `gs://` URL.

        Raises:
            UserError: The folder holds anything but an earlier export.
        """
        from detection_assets.release.bundle import Bundle
        from detection_assets.release.portable import write_portable
        from detection_assets.store.buckets import as_place
        from detection_assets.store.seals import list_files

        bundle = Bundle.open(self.folder, list_files(self.folder))
        target = as_place(folder)
        write_portable(bundle, self.card.calibration, self.metrics, target)
        return target if isinstance(target, Path) else str(target)

    def __repr__(self) -> str:
        return f"<Model {self.card.kind} {self.version}: {', '.join(self.card.classes)}>"

    def _in_store(self, part: str, pattern: str) -> Path | None:
        """A champion's folder is `releases/D/<bundle>` in its store."""
        dataset = self.folder.parent
        return next((dataset.parent.parent / part / dataset.name).glob(pattern), None)


def load(folder: str | os.PathLike[str], *, device: str = "auto") -> Model:
    """Open a trained model. Where it has an ONNX file, neither PyTorch nor Dagster is imported.

    Args:
        folder: A bundle that `export` wrote, or a dataset's champion: `<output>/champions/<dataset>`.
        device: `auto` and `cpu` run ONNX on the CPU. `cuda` and `mps` run PyTorch.

    Raises:
        UserError: The folder is not a model's, or is damaged.
    """
    return Model(Path(folder), device=device)


def to_supervision(detections: pd.DataFrame) -> Any:
    """One image's rows from `Model.predict` or `Model.stream`, as `supervision.Detections`.

    They have `xyxy`, `confidence`, `class_id`, `data["class_name"]`, and full-size masks if the model makes masks.

    Raises:
        UserError: The rows are of several images, or the `supervision` extra is not installed.
    """
    require_extra("supervision", "supervision")
    import supervision

    if (images := detections.image_id.nunique()) > 1:
        raise UserError(f"These detections are of {images} images. Convert each of `detections.groupby('image_id')`.")
    masks = None
    if detections.rle.notna().any():
        height = int(detections.image_height.iloc[0])
        columns = np.arange(detections.image_width.iloc[0])
        masks = np.stack([rle.sample(mask, height, columns, np.arange(height)) for mask in detections.rle])
    return supervision.Detections(
        xyxy=detections[XYXY].to_numpy(np.float32),
        mask=masks,
        confidence=detections.score.to_numpy(np.float32),
        class_id=detections.class_id.to_numpy(int),
        data={"class_name": np.array(detections.class_name.tolist(), str)},
    )
