import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detection_assets.models.yolo_v1.detector import YoloV1, yolo_losses
from detection_assets.models.yolo_v1.targets import encode, split, to_xyxy
from detection_assets_tests.models.builders import batch, card


def test_an_object_belongs_to_the_cell_of_its_centre():
    grid, owners = encode(batch([[[112, 48, 224, 272]]], [[2]]).targets(), 448, 7, 2, 3)
    assert grid.shape == (1, 7, 7, 13)
    assert grid[0, 2, 2].tolist() == [0, 0, 1, *[1, 0.625, 0.5, 0.25, 0.5] * 2]
    assert grid.count_nonzero() == 11
    assert owners[0].tolist() == [-1] * 16 + [0] + [-1] * 32


def test_of_two_objects_in_a_cell_the_larger_is_kept():
    grid, owners = encode(
        batch([[[20, 20, 30, 30], [10, 10, 40, 40], [100, 0, 110, 10]]], [[0, 1, 0]]).targets(), 448, 7, 1, 2
    )
    assert owners[0].tolist() == [1, 2] + [-1] * 47
    assert grid[0, 0, 0, :2].tolist() == [0, 1]


@given(
    st.tuples(*[st.integers(0, 200)] * 2, *[st.integers(1, 248)] * 2),
    st.integers(1, 14),
    st.integers(1, 3),
    st.integers(1, 5),
)
def test_targets_decode_to_their_boxes(xywh, cells, boxes_per_cell, classes):
    x, y, width, height = xywh
    grid, _ = encode(batch([[[x, y, x + width, y + height]]]).targets(), 448, cells, boxes_per_cell, classes)
    boxes = split(grid, classes)[1]
    assert (to_xyxy(boxes)[boxes[..., 0] == 1] * 448).tolist() == [
        pytest.approx([x, y, x + width, y + height], abs=1e-3)
    ] * boxes_per_cell


def test_the_five_terms_by_hand():
    wanted = torch.tensor([1, 0, *[1, 0.5, 0.5, 0.64, 0.64] * 2]).view(1, 1, 1, 12)
    # The second box, 0.36 a side, lies inside the object: IoU 0.36² / 0.64², so it is responsible.
    predicted = torch.tensor([0.7, 0.2, 0.4, 0.1, 0.1, 0.1, 0.1, 0.9, 0.6, 0.5, 0.6, 0.6]).view(1, 1, 1, 12)
    terms = [5 * 0.1**2, 5 * 2 * 0.2**2, (0.9 - (0.36 / 0.64) ** 2) ** 2, 0.5 * 0.4**2, 0.3**2 + 0.2**2]
    assert [term.item() for term in yolo_losses(predicted, wanted, 2).values()] == pytest.approx(terms, abs=1e-6)
    assert sum(yolo_losses(predicted, torch.zeros_like(wanted), 2).values()).item() == pytest.approx(
        0.5 * (0.4**2 + 0.9**2)
    )


def test_darknet_is_the_papers_network():
    with torch.device("meta"):
        detector = YoloV1(card("yolo_v1", 448, [str(n) for n in range(20)], backbone="darknet"))
        output = detector.head(detector.backbone(torch.zeros(2, 3, 448, 448))[0])
    layers = [type(layer) for layer in detector.modules()]
    assert [layers.count(kind) for kind in (torch.nn.Conv2d, torch.nn.BatchNorm2d, torch.nn.Linear)] == [24, 24, 2]
    assert output.shape == (2, 7, 7, 30)
    assert detector.head.hidden[1].weight.shape == (4096, 7 * 7 * 1024)
