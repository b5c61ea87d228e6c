"""A detector as ONNX, NMS included. It takes (batch, height, width, 3) uint8 `images`, and optionally `min_scores`.

Tracing takes most of the time, so it is done once for an architecture, and each model only has its weights put in.
"""

import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from onnxscript import opset18
from onnxscript.optimizer import optimize
from torch import Tensor, nn

from detection_assets.inference.onnx_engine import MIN_SCORES_INPUT, OnnxEngine
from detection_assets.inference.predictor import ONNX_FILE, WEIGHTS_FILE
from detection_assets.inference.torch_engine import as_input, load_detector
from detection_assets.models.base import Detector
from detection_assets.models.folding import fold_norms
from detection_assets.models.kinds import detector_class
from detection_assets.settings.card import STRIDE, ModelCard, read_network_card

# They warn of their own workings, which no user can change.
for _name in ("torch.onnx", "onnxscript", "onnx_ir"):
    logging.getLogger(_name).setLevel(logging.ERROR)


class _Served(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector.eval()
        fold_norms(detector)
        self.eval()

    def forward(self, images: Tensor, min_scores: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector(as_input(images), min_scores).outputs().values())


def trace_graph(card: ModelCard, path: Path) -> str | None:
    """Write the graph of the card's network, with untrained weights, or return why it has no ONNX form."""
    if not detector_class(card.kind).exports_to_onnx:
        return "its kind has no ONNX form"
    torch.manual_seed(0)
    try:
        onnx_ir.save(_trace(_Served(detector_class(card.kind)(card))), path)
    except torch.onnx.OnnxExporterError as error:  # some of timm's backbones cannot be traced
        if isinstance(error.__cause__, MemoryError | OSError):  # a fault of the moment
            raise
        return f"PyTorch's exporter failed on it ({type(error.__cause__ or error).__name__})"
    return None if _runs_on_another_shape(card, path) else "its ONNX graph takes only the shape that it was traced on"


def _runs_on_another_shape(card: ModelCard, graph: Path) -> bool:
    """The exporter fixes a size without a word, where a network takes it as a plain number."""
    try:
        OnnxEngine(graph)(np.zeros((1, *_example_shape(card, 5, 4), 3), np.uint8))
    except (Fail, InvalidArgument, RuntimeException):
        return False
    return True


def write_onnx(folder: Path, graph: Path) -> None:
    """Write a network's ONNX file beside its weights, from its traced `graph`, with its card as metadata."""
    card = read_network_card(folder)
    weights = _Served(load_detector(card, folder / WEIGHTS_FILE)).state_dict()
    model = onnx_ir.load(graph)
    for name in weights.keys() & model.graph.initializers.keys():
        model.graph.initializers[name].const_value = onnx_ir.tensor(weights[name].numpy(), name=name)
    model = optimize(model)
    model.metadata_props["card"] = card.model_dump_json()
    onnx_ir.save(model, folder / ONNX_FILE)


def _example_shape(card: ModelCard, rows: int, columns: int) -> tuple[int, int]:
    unit = math.lcm(STRIDE, card.resize.multiple or 1)
    return card.input_shape(rows * unit, columns * unit)


def _all_true(conditions: Any) -> Any:
    """transformers' checks of shapes use this operator, for which the exporter has nothing."""
    numbers: Any = opset18.Cast(conditions, to=onnx_ir.DataType.INT32)
    return opset18.Cast(opset18.ReduceMin(numbers, keepdims=False), to=onnx_ir.DataType.BOOL)


def _trace(served: _Served) -> onnx_ir.Model:
    """Unoptimised, so that each weight still stands under its own name."""
    card = served.detector.card
    shape = _example_shape(card, 7, 9)  # the exporter takes a size of 1, or two equal sizes, as fixed
    dynamic_axes = [0] if card.square_input else [0, 1, 2]
    example = torch.zeros(2, *shape, 3, dtype=torch.uint8)
    min_scores = torch.zeros(len(card.classes))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            served,
            (example, min_scores),
            input_names=["images", MIN_SCORES_INPUT],
            output_names=list(served.detector(as_input(example)).outputs()),
            dynamic_shapes=(dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC), None),
            custom_translation_table={torch.ops.aten._is_all_true.default: _all_true},
            optimize=False,
            verbose=False,
        )
    assert program
    optional = program.model.graph.inputs[1]
    optional.const_value = onnx_ir.tensor(min_scores.numpy(), name=MIN_SCORES_INPUT)  # its default
    program.model.graph.register_initializer(optional)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model
