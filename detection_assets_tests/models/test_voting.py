"""Box voting among `grid`'s cells."""

import pytest
import torch
from torchvision.ops import box_iou

from detection_assets.models.grid.detector import Grid
from detection_assets.models.grid.voting import vote
from detection_assets_tests.models.builders import card

ROWS, COLUMNS = 5, 7


def voted(boxes, scores, cells):
    return vote(boxes, scores, torch.full((ROWS * COLUMNS,), COLUMNS), torch.tensor(cells))


def test_only_neighbours_that_show_the_same_object_vote():
    boxes = torch.zeros(1, ROWS, COLUMNS, 4)
    scores = torch.ones(1, ROWS, COLUMNS)
    for cell, box, score in [
        ((2, 3), [0, 0, 100, 100], 0.6),
        ((1, 2), [4, 0, 108, 100], 0.2),
        ((3, 3), [40, 0, 140, 100], 0.9),  # another object
        ((2, 5), [0, 8, 100, 100], 0.9),  # no neighbour
    ]:
        boxes[0][cell] = torch.tensor(box)
        scores[0][cell] = score
    found = voted(boxes.flatten(1, 2), scores.flatten(1), [[2 * COLUMNS + 3, 0]])
    assert found[0, 0].tolist() == pytest.approx([1, 0, 102, 100])
    assert found[0, 1].tolist() == [0, 0, 0, 0]  # without an area, it has no voter


@pytest.mark.parametrize("seed", range(3))
def test_it_equals_a_plain_loop(seed):
    torch.manual_seed(seed)
    boxes = torch.tensor([0, 0, 50, 30]) + 10 * torch.rand(2, ROWS, COLUMNS, 4)
    scores = torch.rand(2, ROWS, COLUMNS)
    places = [(1, 5), (3, 1)]  # one in each image
    found = voted(boxes.flatten(1, 2), scores.flatten(1), [[row * COLUMNS + column] for row, column in places])
    for image, (row, column) in enumerate(places):
        near = (image, slice(row - 1, row + 2), slice(column - 1, column + 2))
        voters = boxes[near].flatten(0, 1)
        weights = scores[near].flatten() * (box_iou(boxes[image, row, column][None], voters)[0] > 0.7)
        assert found[image, 0].tolist() == pytest.approx((weights @ voters / weights.sum()).tolist(), abs=1e-4)


@torch.no_grad()
def test_a_threshold_moves_no_box_and_an_earlier_version_does_not_vote():
    torch.manual_seed(0)
    today = card()
    detector = Grid(today).eval()
    detector.head.logits.bias.zero_()
    detector.head.distances.bias.fill_(3)  # so large that neighbours overlap
    earlier = Grid(today.model_copy(update={"network": {k: v for k, v in today.network.items() if k != "box_voting"}}))
    earlier.eval().load_state_dict(detector.state_dict())
    images = torch.rand(1, 3, 64, 64) * 255
    best = detector(images)[:1]
    assert torch.equal(detector(images, (best.score - 1e-7).expand(2)).box[0], best.box[0])

    outputs = earlier._predict(images)
    unvoted = outputs.cells.decode(outputs.distances)[0]
    assert all((unvoted == box).all(dim=1).any() for box in earlier(images).box)
    assert not all((unvoted == box).all(dim=1).any() for box in detector(images).box)
