"""A detector's graph in ONNX, unoptimised, so that each weight still stands under its own name."""

import io
import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
import torch
from onnxscript import opset18
from torch import Tensor, nn

from detection_assets import models
from detection_assets.inference.onnx_engine import MIN_SCORES_INPUT
from detection_assets.inference.torch_engine import as_input
from detection_assets.models.base import Detector
from detection_assets.models.folding import fold_norms
from detection_assets.settings.card import STRIDE, ModelCard

_OPSET = 20


class Served(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector.eval()
        fold_norms(detector)
        self.eval()

    def forward(self, images: Tensor, min_scores: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector(as_input(images), min_scores).outputs().values())


def example_shape(card: ModelCard, rows: int, columns: int) -> tuple[int, int]:
    unit = math.lcm(STRIDE, card.resize.multiple or 1)
    return card.input_shape(rows * unit, columns * unit)


def export(served: Served) -> onnx_ir.Model:
    """By PyTorch's exporter, which follows sizes as symbols. Raises `OnnxExporterError` where it cannot."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            **_arguments(served),
            dynamic_shapes=(dict.fromkeys(_free_axes(served), torch.export.Dim.DYNAMIC), None),
            custom_translation_table={torch.ops.aten._is_all_true.default: _all_true},
            optimize=False,
        )
    assert program
    return _finished(program.model, served)


def record(served: Served) -> onnx_ir.Model | None:
    """By its older one, which records a run and is ten times as quick. None if that fails, or may be wrong."""
    for weights in filter(Tensor.is_floating_point, served.state_dict().values()):
        weights += 1e-3 * torch.rand_like(weights)  # it would keep equal ones only once
    arguments = _arguments(served)
    axes = {name: {0: "detections"} for name in arguments["output_names"]} | {"images": _free_axes(served)}
    file: Any = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught, suppress(Exception):
        torch.onnx.export(**arguments, f=file, dynamo=False, dynamic_axes=axes, do_constant_folding=False)
        if not any(map(_may_fix_a_size, caught)):
            return _finished(onnx_ir.from_proto(onnx.load_from_string(file.getvalue())), served)
    return None


def _arguments(served: Served) -> dict[str, Any]:
    card = served.detector.card
    shape = example_shape(card, 7, 9)  # the exporter takes a size of 1, or two equal sizes, as fixed
    images = torch.zeros(2, *shape, 3, dtype=torch.uint8)
    with torch.no_grad():
        outputs = list(served.detector(as_input(images)).outputs())
    return {
        "model": served,
        "args": (images, torch.zeros(len(card.classes))),
        "input_names": ["images", MIN_SCORES_INPUT],
        "output_names": outputs,
        "opset_version": _OPSET,
        "verbose": False,
    }


def _free_axes(served: Served) -> dict[int, str]:
    return {0: "batch"} if served.detector.card.square_input else {0: "batch", 1: "height", 2: "width"}


def _finished(model: onnx_ir.Model, served: Served) -> onnx_ir.Model:
    optional = model.graph.inputs[1]
    default = torch.zeros(len(served.detector.card.classes))
    optional.const_value = onnx_ir.tensor(default.numpy(), name=MIN_SCORES_INPUT)
    model.graph.register_initializer(optional)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return model


def _may_fix_a_size(warning: warnings.WarningMessage) -> bool:
    """The tracer warns where a size becomes a plain number. Our models and PyTorch do that only to check one."""
    is_trusted = any(Path(warning.filename).is_relative_to(package.__path__[0]) for package in (models, torch))
    return warning.category is torch.jit.TracerWarning and not is_trusted


def _all_true(conditions: Any) -> Any:
    """transformers' checks of shapes use this operator, for which the exporter has nothing."""
    numbers: Any = opset18.Cast(conditions, to=onnx_ir.DataType.INT32)
    return opset18.Cast(opset18.ReduceMin(numbers, keepdims=False), to=onnx_ir.DataType.BOOL)
