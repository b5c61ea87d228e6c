import pytest
import torch
from torch import nn

from detection_assets.models.folding import fold_norms
from detection_assets.models.grid.detector import Grid
from detection_assets_tests.models.builders import card


@pytest.mark.parametrize("backbone", ["mobilenetv4_conv_small", "mobilenetv3_small_100", "test_resnet", "resnetv2_18"])
def test_folding_removes_norms_and_changes_no_output(backbone):
    def norms():
        return [layer for layer in detector.modules() if isinstance(layer, nn.BatchNorm2d)]

    torch.manual_seed(0)
    detector, images = Grid(card(backbone=backbone)), 255 * torch.rand(4, 3, 64, 64)
    with torch.no_grad():
        for norm in norms():
            norm.momentum = 1
            norm.bias.normal_(0, 0.3)
        detector.train()(images)  # gives the norms statistics
        count, expected = len(norms()), detector.eval()._predict(images).distances
        fold_norms(detector)
        assert len(norms()) < count
        assert torch.allclose(detector._predict(images).distances, expected, atol=1e-3)
