import numpy as np
import pytest
import torch
from torchvision.models.detection.image_list import ImageList

from detection_assets.errors import UserError
from detection_assets.inference.devices import choose_hardware
from detection_assets.inference.torch_engine import torch_engine
from detection_assets.models.mask_rcnn import inference
from detection_assets.models.mask_rcnn.detector import MaskRcnn
from detection_assets.release.conversion import remove_nms
from detection_assets_tests.models.builders import card, exported


def spread(detector):
    """Untrained scores are all but equal, and rounding would decide their order."""
    for layer in (detector.rpn.head.cls_logits, detector.heads.box_predictor.cls_score):
        torch.nn.init.normal_(layer.weight, std=0.3)
    return detector.eval()


@pytest.mark.parametrize(("backbone", "shape"), [("test_resnet", (2, 3, 320, 480)), ("coco", (1, 3, 96, 160))])
@torch.no_grad()
def test_prediction_equals_torchvisions_own(backbone, shape):
    torch.manual_seed(0)
    detector = MaskRcnn(card("mask_rcnn", instances=True, backbone=backbone, channels=16))
    images = 255 * torch.rand(shape)
    for _ in range(10 if backbone == "coco" else 0):
        detector._maps(images)  # without batch statistics, a deep network's scores saturate
    detector = detector.eval() if backbone == "coco" else spread(detector)
    maps = detector._maps(images)
    sizes = [shape[2:]] * len(images)
    expected, _ = detector.heads(maps, detector.rpn(ImageList(images, sizes), maps)[0], sizes)
    found = detector(images)
    for image, theirs in enumerate(expected):
        ours = found[found.image == image][:20]
        assert ours.score.tolist() == pytest.approx(theirs["scores"][:20].tolist(), abs=1e-4)
        assert torch.allclose(ours.box[:5], theirs["boxes"][:5], atol=0.01)
        assert torch.allclose(ours.mask[:5], theirs["masks"][:5, 0], atol=1e-3)
        assert (ours.label[:5] + 1).tolist() == theirs["labels"][:5].tolist()


@torch.no_grad()
def test_of_anchors_that_tie_the_first_are_proposed():
    detector = MaskRcnn(card("mask_rcnn", instances=True, channels=16)).eval()
    for parameter in detector.rpn.head.parameters():
        parameter.zero_()
    images = torch.zeros(1, 3, 320, 320)
    proposals, real = inference.propose(detector.rpn, list(detector._maps(images).values()), images)
    assert real[0, 0]
    assert proposals[0, 0].tolist() == detector.rpn.anchor_generator.cell_anchors[0][0].clamp(min=0).tolist()


@pytest.mark.thorough
def test_its_onnx_form_takes_any_batch_and_size(tmp_path):
    torch.manual_seed(0)
    detector = spread(MaskRcnn(card("mask_rcnn", instances=True, channels=16)))
    served = exported(detector, tmp_path)
    for shape in [(1, 32, 32, 3), (3, 128, 64, 3)]:
        images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        expected = torch_engine(detector, choose_hardware("cpu", "float32"))(images)
        found = served(images)
        assert np.bincount(found.image) == pytest.approx(np.bincount(expected.image), abs=2)
        for name, values in expected[:3].outputs().items():
            assert found[:3].outputs()[name] == pytest.approx(values, abs=0.01)
        assert set(map(len, served(images, np.ones(2, np.float32)).outputs().values())) == {0}
    with pytest.raises(UserError, match="cannot do without NMS"):
        remove_nms(tmp_path)
