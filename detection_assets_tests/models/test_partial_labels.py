import numpy as np
import pytest
import torch

from detection_assets.models.kinds import detector_class
from detection_assets.models.mask_rcnn.proposals import Proposing
from detection_assets.models.partial_labels import without_unknown
from detection_assets.models.yolo_v1.detector import yolo_losses
from detection_assets.training.augment import augment
from detection_assets_tests.models.builders import batch, card

BOX = [[[8, 8, 40, 40]]]


def test_a_softmax_spares_an_unknown_class_and_no_other():
    logits = torch.tensor([0.1, 0.6, 0.3]).log()
    unknown = torch.tensor([True, False])
    assert without_unknown(logits, unknown, background=0).softmax(0).tolist() == pytest.approx([0.7, 0, 0.3])
    assert without_unknown(logits, unknown, background=2).softmax(0).tolist() == pytest.approx([0, 0.6, 0.4])


def test_a_box_on_a_labelled_object_has_no_unknown_class():
    targets = batch(BOX, unknown=[[False, True]]).targets()
    boxes = torch.tensor([[[9.0, 9, 40, 40], [20, 20, 26, 26], [60, 60, 90, 90]]])
    assert targets.unknown_for(boxes).tolist() == [[[False, False], [False, True], [False, True]]]


def test_each_tile_of_a_mosaic_keeps_its_own_unknown_classes():
    """A photo is as bright as its number, and the class of that number is unknown in it."""
    given = batch(BOX * 4, unknown=np.eye(4).tolist())
    given.images.copy_(10 * torch.arange(4).view(4, 1, 1, 1))
    images, targets = augment(given, ["mosaic", "zoom", "flip"], torch.ones(()))
    points = torch.cartesian_prod(torch.arange(64), torch.arange(64)).flip(1)[None] + 0.5
    unknown = targets.unknown.at(points)
    shown = images[:, 0].flatten(1).round()
    assert (unknown.sum(dim=2) == 1).all()
    assert all(len(photos.unique()) == 4 for photos in unknown.int().argmax(dim=2))
    assert (10 * unknown.int().argmax(dim=2) == shown)[shown < 100].all()


@pytest.mark.parametrize(
    ("kind", "bias", "row"), [("grid", "head.logits.bias", 1), ("mask_rcnn", "heads.box_predictor.cls_score.bias", 2)]
)
def test_seeing_an_unknown_class_costs_only_on_a_labelled_object(kind, bias, row):
    def class_loss(**labels):
        torch.manual_seed(0)
        detector = detector_class(kind)(card(kind))
        detector.get_parameter(bias).data[row] = 20
        return detector.losses(torch.rand(1, 3, 64, 64) * 255, batch(BOX, **labels).targets())["class"].item()

    assert class_loss(valid=False) > 10
    assert class_loss(valid=False, unknown=[[False, True]]) < (5 if kind == "grid" else 0.001)
    assert class_loss(unknown=[[False, True]]) > class_loss(valid=False, unknown=[[False, True]]) + 0.1


def test_mask_rcnn_does_not_teach_its_proposals_that_an_unknown_object_is_background(monkeypatch):
    losses = Proposing.losses
    seen = []

    def spying(self, ground_truth, unlabelled):
        compute = self.rpn.compute_loss
        monkeypatch.setattr(self.rpn, "compute_loss", lambda *given: seen.append(given[2][0]) or compute(*given))
        return losses(self, ground_truth, unlabelled)

    monkeypatch.setattr(Proposing, "losses", spying)
    for bias in (20, -20):
        detector = detector_class("mask_rcnn")(card("mask_rcnn"))
        detector.heads.box_predictor.cls_score.bias.data[2] = bias
        detector.losses(torch.zeros(1, 3, 64, 64), batch(BOX, valid=False, unknown=[[False, True]]).targets())
    assert [(labels == -1).any().item() for labels in seen] == [True, False]


def test_yolo_v1_spares_an_empty_cell_as_far_as_it_sees_an_unknown_class():
    predicted = torch.tensor([0.25, 0.75, 1, 0.5, 0.5, 0.5, 0.5]).view(1, 1, 1, 7)
    unknown = torch.tensor([False, True]).view(1, 1, 1, 2)
    assert yolo_losses(predicted, torch.zeros_like(predicted), 2)["no_object"] == 0.5
    assert yolo_losses(predicted, torch.zeros_like(predicted), 2, unknown)["no_object"] == 0.125
    detector = detector_class("yolo_v1")(card("yolo_v1"))
    targets = batch(BOX * 2, valid=False, unknown=[[True, True]] * 2).targets()
    assert detector.losses(torch.rand(2, 3, 64, 64), targets)["no_object"] == 0
