import torch

from detection_assets.inference.onnx_engine import OnnxEngine
from detection_assets.inference.torch_engine import save_tensors
from detection_assets.models.base import MASK_SIDE
from detection_assets.models.design import ObjectShapes, with_network
from detection_assets.models.kinds import settings_class
from detection_assets.release import export
from detection_assets.settings.card import ModelCard
from detection_assets.training.train_set import Batch
from detection_assets_tests.support import TINY


def settings_of(kind="grid", **settings):
    return settings_class(kind)(**TINY | settings).sized(gpu=False)


def card(kind="grid", size=64, classes=("a", "b"), instances=False, tile=None, tta=(), **settings):
    extras = {"masks": True, "attributes": ["x", "y"], "classes_with_attributes": ["a"]} if instances else {}
    plain = ModelCard(kind=kind, image_size=size, classes=classes, tile=tile, tta=tta, **extras)
    return with_network(plain, settings_of(kind, **settings), ObjectShapes())


def total_loss(detector, images, targets):
    return sum(detector.losses(images, targets).values())


def batch(boxes, classes=None, size=64, valid=True, known=True, unknown=None):
    """Black images with the given (image, slot, 4) boxes, each filled by its mask."""
    boxes = torch.tensor(boxes, dtype=torch.float32)
    slots = boxes.shape[:2]
    return Batch(
        images=torch.zeros(len(boxes), size, size, 3, dtype=torch.uint8),
        sizes=torch.full((len(boxes), 2), float(size)),
        boxes=boxes,
        valid=torch.full(slots, valid),
        classes=torch.tensor(classes) if classes else torch.zeros(slots, dtype=torch.int64),
        masks=torch.ones(*slots, MASK_SIDE, MASK_SIDE, dtype=torch.uint8),
        has_mask=torch.ones(slots, dtype=torch.bool),
        attributes=torch.ones(*slots, 2, dtype=torch.bool),
        attributes_known=torch.full(slots, known),
        unknown=torch.tensor(unknown or [[]] * len(boxes), dtype=torch.bool),
    )


def hugging_face(checkpoint, classes, masks=False, attributes=(), **settings):
    settings = settings_class("huggingface")(checkpoint=str(checkpoint), **settings).sized(gpu=False)
    plain = ModelCard(kind=settings.kind, image_size=64, classes=classes, masks=masks, attributes=attributes)
    return settings.detector()(with_network(plain, settings, ObjectShapes()), settings).eval()


def exported(detector, folder):
    """The detector's ONNX engine, from a graph that is traced once, with other weights."""
    if not (folder / "graph.onnx").exists():
        assert export.trace_graph(detector.card, folder / "graph.onnx") is None
    detector.card.write(folder)
    save_tensors(detector.state_dict(), folder / "weights.safetensors")
    export.write_onnx(folder, folder / "graph.onnx")
    return OnnxEngine(folder / "model.onnx")
