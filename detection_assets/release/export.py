"""A detector as ONNX, NMS included. It takes (batch, height, width, 3) uint8 `images`, and optionally `min_scores`.

It is traced once for an architecture, and each model only has its weights put in.
"""

import logging
from pathlib import Path

import numpy as np
import onnx_ir
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from onnxscript.optimizer import optimize

from detection_assets.inference.onnx_engine import OnnxEngine
from detection_assets.inference.predictor import ONNX_FILE, WEIGHTS_FILE
from detection_assets.inference.torch_engine import load_detector
from detection_assets.models.kinds import detector_class
from detection_assets.release.tracing import Served, example_shape, export, record
from detection_assets.settings.card import ModelCard, read_network_card

# They warn of their own workings, which no user can change.
for _name in ("torch.onnx", "onnxscript", "onnx_ir"):
    logging.getLogger(_name).setLevel(logging.ERROR)


def trace_graph(card: ModelCard, path: Path) -> str | None:
    """Write the graph of the card's network, with untrained weights, or return why it has no ONNX form."""
    if not detector_class(card.kind).exports_to_onnx:
        return "its kind has no ONNX form"
    torch.manual_seed(0)
    served = Served(detector_class(card.kind)(card))
    for trace in (record, export) if served.detector.can_be_recorded else (export,):
        try:
            graph = trace(served)
        except torch.onnx.OnnxExporterError as error:  # some of timm's backbones cannot be traced
            if isinstance(error.__cause__, MemoryError | OSError):  # a fault of the moment
                raise
            return f"PyTorch's exporter failed on it ({type(error.__cause__ or error).__name__})"
        if graph:
            onnx_ir.save(graph, path)
            if _runs_on_another_shape(card, path):
                return None
    return "its ONNX graph takes only the shape that it was traced on"


def _runs_on_another_shape(card: ModelCard, graph: Path) -> bool:
    """The exporter fixes a size without a word, where a network takes it as a plain number."""
    try:
        OnnxEngine(graph)(np.zeros((1, *example_shape(card, 5, 4), 3), np.uint8))
    except (Fail, InvalidArgument, RuntimeException):
        return False
    return True


def write_onnx(folder: Path, graph: Path) -> None:
    """Write a network's ONNX file beside its weights, from its traced `graph`, with its card as metadata."""
    card = read_network_card(folder)
    weights = Served(load_detector(card, folder / WEIGHTS_FILE)).state_dict()
    model = onnx_ir.load(graph)
    for name in weights.keys() & model.graph.initializers.keys():
        model.graph.initializers[name].const_value = onnx_ir.tensor(weights[name].numpy(), name=name)
    model = optimize(model)
    model.metadata_props["card"] = card.model_dump_json()
    onnx_ir.save(model, folder / ONNX_FILE)
