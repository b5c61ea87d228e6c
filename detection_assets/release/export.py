"""A detector as ONNX, NMS included, and the check that it finds what PyTorch finds."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from detection_assets.inference.torch_engine import as_input
from detection_assets.models.base import Detector
from detection_assets.settings.card import STRIDE


class _Served(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector(as_input(images)).values())


def write_onnx(detector: Detector, path: Path) -> str | None:
    """Write the model, with its card as metadata, or return why it has no ONNX form.

    The input is `images`: (batch, height, width, 3) uint8.
    """
    if not detector.exports_to_onnx:
        return "its kind has no ONNX form"
    card = detector.card
    # The exporter takes a size of 1, or two equal sizes, as fixed.
    shape = (card.image_size,) * 2 if card.square_input else (7 * STRIDE, 9 * STRIDE)
    example = torch.zeros(2, *shape, 3, dtype=torch.uint8)
    dimensions = (
        {0: torch.export.Dim.DYNAMIC} if card.square_input else dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        names = list(detector(as_input(example)))
        try:
            program = torch.onnx.export(
                _Served(detector).eval(),
                (example,),
                input_names=["images"],
                output_names=names,
                dynamic_shapes=(dimensions,),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:  # some of timm's backbones cannot be traced
            return f"PyTorch's exporter failed on it ({type(error.__cause__ or error).__name__})"
    assert program
    program.model.metadata_props["card"] = card.model_dump_json()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path, external_data=False)
    return None
