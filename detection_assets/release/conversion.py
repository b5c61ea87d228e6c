"""Other forms of a network's ONNX file: quantised to 8 bits, or without the NMS operator."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

from detection_assets.errors import UserError
from detection_assets.inference.predictor import ONNX_FILE
from detection_assets.release.bundle import write_card
from detection_assets.settings.card import read_network_card


def remove_nms(folder: Path) -> None:
    """The graph then gives every candidate that NMS would have chosen among, and the card says what is left to do."""
    card = read_network_card(folder)
    model = onnx.load(folder / ONNX_FILE)
    places = [place for place, node in enumerate(model.graph.node) if node.op_type == "NonMaxSuppression"]
    if not places:
        return
    if len(places) > 1 or not card.batches_images:
        raise UserError(
            f"This {card.kind} model cannot do without NMS, which chooses the boxes that its second stage works on. "
            "Export it without `--no-nms`, or train a `grid` that has no `segmenter`."
        )
    nms = model.graph.node.pop(places[0])
    _, scores, _, iou, min_score = nms.input
    [iou_value] = [numpy_helper.to_array(each).item() for each in model.graph.initializer if each.name == iou]
    selection = [  # rows of image, class and box, as the operator gives them
        helper.make_node("Greater", [scores, min_score], ["is_candidate"]),
        helper.make_node("NonZero", ["is_candidate"], ["candidates"]),
        helper.make_node("Transpose", ["candidates"], nms.output),
    ]
    for node in reversed(selection):
        model.graph.node.insert(places[0], node)
    onnx.save(model, folder / ONNX_FILE)
    write_card(folder, card.model_copy(update={"pending_nms_iou": iou_value}))


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Any:
        return next(({"images": batch} for batch in self._batches), None)


def quantise(source: Path, folder: Path, batches: list[np.ndarray], float_share: float) -> None:
    """Write `source` into `folder` with 8-bit convolutions, whose ranges are those that `batches` give.

    The first `float_share` of them stay as they are, since a backbone's early layers suffer most.
    """
    model = onnx.load(source)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    chosen = _with_their_joins(model, convolutions[round(float_share * len(convolutions)) :])
    with tempfile.TemporaryDirectory() as scratch, _quiet():
        quantization.quantize_static(
            model,
            Path(scratch, ONNX_FILE),
            _Batches(batches),
            nodes_to_quantize=chosen,
            per_channel=True,
            reduce_range=True,  # 7-bit weights, or sums overflow on a CPU without VNNI
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},
        )
        onnx.save(onnx.load(Path(scratch, ONNX_FILE)), folder / ONNX_FILE)
    write_card(folder, read_network_card(folder).model_copy(update={"int8": True}))


def _with_their_joins(model: onnx.ModelProto, convolutions: list[onnx.NodeProto]) -> list[str]:
    """Their names, and those of the activations and sums between them. Boxes and scores are decoded in float."""
    names = {node.name for node in convolutions}
    quantised = {node.output[0] for node in convolutions}
    for node in model.graph.node:
        operands = node.input if node.op_type == "Add" else node.input[:1]
        if node.op_type in ("Relu", "Clip", "Add", "Resize", "MaxPool") and quantised.issuperset(operands):
            names.add(node.name)
            quantised.add(node.output[0])
    return sorted(names)


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser logs its advice to the root logger, and its sessions warn that `min_scores` has a default."""
    onnxruntime.set_default_logger_severity(3)
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
