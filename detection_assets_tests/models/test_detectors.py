from unittest import mock

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torchvision.models.detection import maskrcnn_resnet50_fpn

from detection_assets.errors import UserError
from detection_assets.models import nms
from detection_assets.models.grid.targets import Cells, assign
from detection_assets.models.kinds import detector_class
from detection_assets_tests.models.builders import batch, card, settings_of, total_loss

ON_BACKBONES = ["grid", "yolo_v1", "mask_rcnn"]
BOXES = [[[4, 4, 30, 40], [20, 10, 60, 60]]] * 2


def build(kind, size=64, instances=False, **settings):
    torch.manual_seed(0)
    return detector_class(kind)(card(kind, size, instances=instances, **settings), settings_of(kind, **settings))


def noise(size=64):
    return torch.rand(2, 3, size, size) * 255


@pytest.mark.parametrize("kind", ON_BACKBONES)
@pytest.mark.parametrize("objects", [False, True])
def test_the_loss_and_its_gradients_are_finite(kind, objects):
    detector = build(kind, instances=kind != "yolo_v1")
    loss = total_loss(detector, noise(), batch(BOXES, valid=objects).targets())
    loss.backward()
    assert 0 < loss < 1e4
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters() if parameter.grad is not None)


@pytest.mark.parametrize("kind", ON_BACKBONES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_300_pixel_box_under_mixed_precision(kind, dtype):
    detector, images, targets = (
        build(kind, size=320, channels=16) if kind != "yolo_v1" else build(kind, size=320),
        noise(320)[:1],
        batch([[[5, 5, 305, 305]]], size=320).targets(),
    )
    losses = []
    for enabled in (False, True):
        torch.manual_seed(0)
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=enabled):
            losses.append(total_loss(detector, images, targets))
    assert losses[1].dtype == torch.float32
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.15)


@pytest.mark.parametrize("kind", ["grid", "mask_rcnn"])
@pytest.mark.parametrize("known", [False, True])
def test_unknown_attributes_stay_out_of_the_loss(kind, known):
    detector = build(kind, instances=True)
    total_loss(detector, noise(), batch(BOXES, known=known).targets()).backward()
    gradient = next(
        parameter.grad for name, parameter in detector.named_parameters() if "attributes.logits.bias" in name
    )
    assert gradient.any() == known


@pytest.mark.parametrize("backbone", ["test_convnext", "test_efficientnet", "test_vit", "swin_tiny_patch4_window7_224"])
def test_other_families_of_backbone(backbone):
    detector = build("grid", backbone=backbone)
    assert total_loss(detector, noise(), batch(BOXES).targets()).isfinite()


def test_weights_that_cannot_be_loaded_name_the_ways_out(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", mock.Mock(side_effect=ConnectionError))
    with pytest.raises(UserError, match=r"(?s)could not be loaded.*`weights:`.*`pretrained: false`"):
        build("grid", pretrained=True)
    with pytest.raises(UserError, match=r"missing\.safetensors cannot be loaded"):
        build("grid", pretrained=True, weights="missing.safetensors")
    with pytest.raises(UserError, match=r"not a timm model.*resnet"):
        build("grid", backbone="resnet19")


def test_local_weights_are_loaded_and_early_layers_frozen(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, tmp_path / "w.safetensors")
    body = build("grid", pretrained=True, weights="w.safetensors").backbone.body
    assert torch.equal(body.layer2[0].conv1.weight, weights["layer2.0.conv1.weight"])
    assert [stage[0].conv1.weight.requires_grad for stage in (body.layer1, body.layer2)] == [False, True]


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_local_weights_need_no_classifier(tmp_path, backbone):
    weights = timm.create_model(backbone, num_classes=0).state_dict()
    save_file(weights, tmp_path / "w.safetensors")
    body = build("grid", backbone=backbone, pretrained=True, weights="w.safetensors").backbone.body
    first = next(parameter for parameter in body.parameters() if parameter.ndim == 4)
    assert any(torch.equal(first, tensor) for tensor in weights.values())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda weights: {f"backbone.{key}": value for key, value in weights.items()}, "first key is `backbone.bn1"),
        (lambda weights: {key: weights[key] for key in weights if "running" not in key}, "running_mean"),
        (lambda weights: {key: weights[key] for key in weights if key != "layer4.0.conv1.weight"}, "for 1 of the"),
        (lambda weights: weights | {"layer4.0.conv1.weight": torch.zeros(1, 1, 3, 3)}, "size mismatch"),
    ],
)
def test_local_weights_that_do_not_fit_are_refused(tmp_path, spoil, cause):
    save_file(spoil(timm.create_model("test_resnet").state_dict()), tmp_path / "w.safetensors")
    with pytest.raises(UserError, match=rf"w\.safetensors does not fit the backbone `test_resnet`.*{cause}"):
        build("grid", pretrained=True, weights="w.safetensors")


def test_mask_rcnn_takes_torchvisions_coco_layout_and_sizes_its_heads(tmp_path):
    theirs = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    published = theirs.state_dict()
    save_file(published, tmp_path / "coco.safetensors")
    detector = build("mask_rcnn", instances=True, backbone="coco", pretrained=True, weights="coco.safetensors")
    assert torch.equal(detector.heads.box_head.fc7.weight, published["roi_heads.box_head.fc7.weight"])
    assert (
        detector.heads.box_predictor.cls_score.out_features
        == detector.heads.mask_predictor.mask_fcn_logits.out_channels
        == 3
    )
    anchors = [torch.stack(model.rpn.anchor_generator.cell_anchors) for model in (detector, theirs)]
    assert torch.equal(*anchors)
    shares = detector.rate_shares()
    assert shares[detector.heads.box_head.fc7.weight] == shares[detector.rpn.head.cls_logits.weight] == 0.12
    assert detector.heads.box_predictor.cls_score.weight not in shares
    with torch.no_grad():
        assert total_loss(detector, noise()[:1], batch(BOXES[:1]).targets()).isfinite()


@given(st.tuples(*[st.floats(0, 60)] * 2, *[st.floats(0.5, 64)] * 2))
def test_any_object_gets_cells_whose_targets_decode_to_it(xywh):
    x, y, width, height = xywh
    box = [x, y, min(x + width, 64), min(y + height, 64)]
    targets, cells = batch([[box]]).targets(), Cells.of(64, 64, torch.device("cpu"))
    _, quality = assign(cells, (64, 64), cells.decode(torch.zeros(1, 84, 4)), torch.ones(1, 84, 1), targets)
    decoded = cells.decode(cells.encode(targets.boxes.expand(1, 84, 4)))[quality > 0]
    assert len(decoded) > 0
    assert decoded.tolist() == [pytest.approx(box, abs=1e-3)] * len(decoded)


def test_a_contested_cell_goes_to_the_object_that_its_box_fits():
    targets, cells = batch([[[10, 10, 40, 40], [12, 12, 44, 44]]]).targets(), Cells.of(64, 64, torch.device("cpu"))
    boxes = torch.zeros(1, 84, 4)
    boxes[0, 3 * 8 + 3] = targets.boxes[0, 1]
    slots, quality = assign(cells, (64, 64), boxes, torch.ones(1, 84, 1), targets)
    assert (slots[0, 27].item(), quality[0, 27].item()) == (1, pytest.approx(1))


def test_nms_is_class_aware():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 11], [0, 1, 10, 10], [50, 50, 60, 60]]])
    found, cells = nms.select(boxes, torch.tensor([[[0.9, 0], [0.8, 0], [0, 0.7], [0.001, 0]]]), 100)
    assert (cells.tolist(), found.label.tolist()) == ([0, 2], [0, 1])
