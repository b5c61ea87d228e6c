"""A detector as ONNX, NMS included."""

import logging
import warnings
from pathlib import Path

import onnx_ir
import timm
import torch
from onnxscript.optimizer import optimize
from torch import Tensor, nn

from detection_assets.inference.torch_engine import as_input
from detection_assets.models.base import Detector
from detection_assets.models.folding import fold_norms
from detection_assets.settings.card import STRIDE
from detection_assets.store.atomic import publishing
from detection_assets.store.fingerprints import fingerprint


class _Served(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector(as_input(images)).values())


def write_onnx(detector: Detector, path: Path, graph: Path) -> str | None:
    """Write the model, with its card as metadata, or return why it has no ONNX form.

    The input is `images`: (batch, height, width, 3) uint8. Tracing takes most of the time, so the traced `graph` is
    kept, and the next model of the same architecture only has its weights put in.
    """
    if not detector.exports_to_onnx:
        return "its kind has no ONNX form"
    fold_norms(detector)
    served, card = _Served(detector).eval(), detector.card
    built_in = card.settings.backbone, card.image_size, card.square_input, card.max_detections
    architecture = fingerprint(repr(served), built_in, torch.__version__, timm.__version__)
    if not (graph.exists() and onnx_ir.load(graph).metadata_props.get("architecture") == architecture):
        try:
            traced = _trace(served)
        except torch.onnx.OnnxExporterError as error:  # some of timm's backbones cannot be traced
            return f"PyTorch's exporter failed on it ({type(error.__cause__ or error).__name__})"
        traced.metadata_props["architecture"] = architecture
        with publishing(graph) as draft:
            onnx_ir.save(traced, draft)
    model, weights = onnx_ir.load(graph), served.state_dict()
    for name in weights.keys() & model.graph.initializers.keys():
        model.graph.initializers[name].const_value = onnx_ir.tensor(weights[name].numpy(), name=name)
    model = optimize(model)
    model.metadata_props["card"] = card.model_dump_json()
    onnx_ir.save(model, path)
    return None


def _trace(served: _Served) -> onnx_ir.Model:
    """Unoptimised, so that each weight still stands under its own name."""
    card = served.detector.card
    # The exporter takes a size of 1, or two equal sizes, as fixed.
    shape = (card.image_size,) * 2 if card.square_input else (7 * STRIDE, 9 * STRIDE)
    example = torch.zeros(2, *shape, 3, dtype=torch.uint8)
    dimensions = (
        {0: torch.export.Dim.DYNAMIC} if card.square_input else dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        names = list(served.detector(as_input(example)))
        program = torch.onnx.export(
            served,
            (example,),
            input_names=["images"],
            output_names=names,
            dynamic_shapes=(dimensions,),
            optimize=False,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model
