"""Running a network's ONNX file, which needs no PyTorch."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detection_assets.cores import usable_cores
from detection_assets.errors import DamagedError
from detection_assets.inference.detections import Engine
from detection_assets.models.detections import Detections

MIN_SCORES_INPUT = "min_scores"  # it has a default, and the files of 0.1.0 lack it

_LIGHT_BYTES = 32 << 20


class OnnxEngine:
    """An `Engine` that gives each call every core."""

    def __init__(self, path: Path) -> None:
        # Kept, so that `shared` is the same network even if the file has been replaced by then.
        self._content = path.read_bytes() if path.stat().st_size <= _LIGHT_BYTES else None
        self._path = path
        # Threads that spin between calls would starve the decoders and the post-processing.
        self._run = self._session("session.force_spinning_stop", "1")

    def __call__(self, images: np.ndarray, min_scores: np.ndarray | None = None) -> Detections[np.ndarray]:
        return self._run(images, min_scores)

    @property
    def is_light(self) -> bool:
        """Whether its operators are too short to keep several cores busy."""
        return self._content is not None

    @cached_property
    def shared(self) -> Engine:
        """The same network, for threads that call it at the same time."""
        return self._session("session.intra_op.allow_spinning", "0")

    def _session(self, option: str, value: str) -> Any:
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidProtobuf

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors; its warnings are about its own optimisations
        if usable_cores() < (os.cpu_count() or 1):  # it would take them all, whatever this process may run on
            options.intra_op_num_threads = usable_cores()
        options.add_session_config_entry(option, value)
        try:
            session = onnxruntime.InferenceSession(self._content or self._path, options, ["CPUExecutionProvider"])
        except (Fail, InvalidArgument, InvalidProtobuf) as error:
            raise DamagedError(f"{self._path} cannot be loaded: {error}") from None
        names = [output.name for output in session.get_outputs()]
        filters = any(given.name == MIN_SCORES_INPUT for given in session.get_overridable_initializers())

        def run(images: np.ndarray, min_scores: np.ndarray | None) -> Detections[np.ndarray]:
            floors = {MIN_SCORES_INPUT: min_scores} if filters and min_scores is not None else {}
            return Detections(**dict(zip(names, session.run(None, {"images": images} | floors), strict=True)))

        return run
