"""A training that goes wrong must recover, or else say so."""

import itertools
import math

import pytest
import torch
from safetensors.torch import load_file

from detection_assets.errors import UserError
from detection_assets.inference.devices import choose_hardware
from detection_assets.models.grid.detector import Grid
from detection_assets.models.kinds import detector_class
from detection_assets.pipeline.views import connect
from detection_assets.training.schedule import ScheduleState
from detection_assets.training.step import Stepper
from detection_assets_tests.models.builders import batch, card
from detection_assets_tests.support import stages_for

NAN = float("nan")
SCHEDULE = ScheduleState(rate=1, mosaic=0, averaging=0.5, canvas=None)


def scale_term(monkeypatch, name, factors):
    losses = Grid.losses

    def scaled(*given):
        terms = losses(*given)
        return terms | {name: terms[name] * next(factors)}

    monkeypatch.setattr(Grid, "losses", scaled)


def scale_gradients(monkeypatch, factor):
    """The loss stays as it is."""
    losses = Grid.losses

    def hooked(*given):
        terms = losses(*given)
        terms["class"].register_hook(lambda gradient: gradient * factor)
        return terms

    monkeypatch.setattr(Grid, "losses", hooked)


def test_each_term_is_logged_stored_and_drawn(tmp_path, shapes, caplog):
    caplog.set_level("INFO")
    stages = stages_for(tmp_path, shapes)
    stages.model()
    page = stages.report()[1].read_text()
    [(loss, terms, skipped)] = (
        connect(stages.dataset.project).execute("SELECT loss, loss_terms, skipped_steps FROM epochs").fetchall()
    )
    assert list(terms) == ["class", "iou", "distance", "mask", "attributes"]
    assert (sum(terms.values()), skipped) == (pytest.approx(loss), 0)
    assert f"loss {loss:.3f} (class {terms['class']:.3f}, iou {terms['iou']:.3f}," in caplog.text
    assert 'data-series="distance"' in page


def test_a_term_that_stays_non_finite_is_named_and_nothing_is_published(tmp_path, shapes, monkeypatch):
    scale_term(monkeypatch, "iou", itertools.repeat(NAN))
    stages = stages_for(tmp_path, shapes)
    with pytest.raises(UserError, match=r"stopped being finite, in `iou`\. Lower `learning_rate`"):
        stages.model()
    assert not stages.was_built("model")


@pytest.mark.parametrize(("epochs", "message"), [(1, "6 of 6 steps had"), (100, "The last 36 steps had")])
def test_a_finite_loss_that_teaches_nothing_is_an_error(tmp_path, shapes, monkeypatch, epochs, message):
    scale_gradients(monkeypatch, NAN)
    with pytest.raises(UserError, match=message):
        stages_for(tmp_path, shapes, epochs=epochs).model()


@pytest.mark.parametrize(("kind", "factor"), [("grid", 1e20), ("grid", NAN), ("yolo_v1", NAN), ("mask_rcnn", NAN)])
def test_one_overflow_harms_no_weight_or_statistic_and_is_reported(tmp_path, shapes, monkeypatch, kind, factor):
    detector = detector_class(kind)
    losses = detector.losses
    factors = iter([1, 1, factor, 1, 1, 1])
    monkeypatch.setattr(detector, "losses", lambda self, images, targets: losses(self, images * next(factors), targets))
    stages = stages_for(tmp_path, shapes, kind=kind, precision="float32")
    weights = load_file(stages.model().folder / "weights.safetensors")
    assert max(tensor.nan_to_num(1e9).abs().max() for tensor in weights.values()) < 1e3
    if factor is NAN:
        assert "The training skipped 1 step." in stages.report()[1].read_text()


def test_the_loss_scale_falls_until_float16_holds_the_gradients(monkeypatch):
    scale_gradients(monkeypatch, 1e3)
    torch.manual_seed(0)
    stepper = Stepper(Grid(card(channels=16)), choose_hardware("cpu", "float16"), 1e-3, [])
    made = batch([[[4, 4, 30, 40]]] * 2)
    made.images.random_(256)
    skipped = [stepper(made, SCHEDULE).skipped.item() for _ in range(24)]
    assert skipped[:3] == [1, 1, 1]
    assert sum(skipped[-8:]) <= 2


def test_every_average_goes_on_moving_after_a_validation(tmp_path, shapes, monkeypatch):
    """RepViT has (C, 1, 1, 1) filters, which a change of memory format allocates anew."""
    snapshots = []

    def before_validation(stepper):
        weights = stepper.averaged.state_dict()
        snapshots.append({name: tensor.clone() for name, tensor in weights.items() if tensor.shape[1:] == (1, 1, 1)})

    monkeypatch.setattr(Stepper, "share_statistics", before_validation)
    stages_for(tmp_path, shapes, backbone="repvit_m0_9", epochs=2).model()
    first, second = snapshots
    assert len(first) > 10
    assert [name for name in first if torch.equal(first[name], second[name])] == []


@pytest.mark.parametrize("kind", ["grid", "yolo_v1"])
def test_a_backbone_whose_maps_have_grown_is_pulled_back(kind):
    torch.manual_seed(0)
    detector = detector_class(kind)(card(kind, pretrained=True))
    maps = [torch.full((1, 2, 3, 3), value) for value in (9.0, -10 * math.e, 10 * math.e**2)]
    assert detector.backbone.losses(maps) == {"scale": pytest.approx(0 + 1 + 4)}
    *_, norm = (layer for layer in detector.backbone.modules() if isinstance(layer, torch.nn.BatchNorm2d))
    norm.weight.data.fill_(1e4)
    stepper = Stepper(detector, choose_hardware("cpu", "float32"), 1e-2, ())
    first, *_, last = (stepper(batch([[[8, 8, 40, 40]]] * 2), SCHEDULE).losses["scale"] for _ in range(10))
    assert 0 < last < 0.9 * first
