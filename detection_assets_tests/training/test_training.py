from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import look_up
from detection_assets.inference.devices import choose_hardware
from detection_assets.inference.predictor import Predictor
from detection_assets.inference.torch_engine import save_tensors
from detection_assets.models.design import design_card
from detection_assets.models.grid.detector import Grid
from detection_assets.models.kinds import detector_class
from detection_assets.models.mask_rcnn.settings import MaskRcnnSettings
from detection_assets.models.yolo_v1.settings import YoloV1Settings
from detection_assets.store.files import file_hash
from detection_assets.training.checkpoints import Checkpoints
from detection_assets.training.muon import orthogonalise
from detection_assets.training.progress import Progress
from detection_assets.training.recipe import TrainJob, fit, inherit, warm_effort
from detection_assets.training.schedule import schedule_at
from detection_assets.training.step import Stepper
from detection_assets.training.targets import write_train_set
from detection_assets_tests.models.builders import batch, card
from detection_assets_tests.support import Killed, current, read, stages_for, thorough


@pytest.mark.parametrize(("kind", "step"), [("grid", 12), ("grid", 15), ("yolo_v1", 12), thorough("mask_rcnn", 12)])
def test_a_resumed_training_ends_with_identical_weights(tmp_path, shapes, monkeypatch, caplog, kind, step):
    settings = {"kind": kind, "epochs": 4, "restart_after": 2} | ({} if kind == "yolo_v1" else {"channels": 16})
    unbroken, stages = (
        stages_for(tmp_path / "a", shapes, **settings).model(),
        stages_for(tmp_path / "b", shapes, **settings),
    )
    save = Checkpoints.save
    caplog.set_level("INFO")

    def save_and_die(self, state, *rest):
        if state.step == step:  # an epoch is 6 steps
            save(self, state, *rest)
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Checkpoints, "due", lambda *_, **__: True)
        patch.setattr(Checkpoints, "save", save_and_die)
        stages.model()
    resumed = stages.model()
    assert "Resuming after 2 epochs" in caplog.text
    assert resumed.version == unbroken.version
    assert resumed.artifact.table("epochs").epoch.tolist() == [1, 2, 3, 4]
    assert resumed.artifact.table("epochs").loss.tolist() == pytest.approx(
        unbroken.artifact.table("epochs").loss.tolist()
    )
    expected, weights = (load_file(artifact.folder / "weights.safetensors") for artifact in (unbroken, resumed))
    assert all(torch.equal(weights[name], expected[name]) for name in expected)


def test_the_best_epoch_is_kept_and_the_last_beside_it(tmp_path, shapes, monkeypatch):
    aps = iter([0.1, 0.3, 0.2])
    monkeypatch.setattr(coco, "mean_ap", lambda eval_set: next(aps))
    model = stages_for(tmp_path, shapes, epochs=3).model()
    assert (model.provenance.training.best_epoch, model.provenance.training.val_ap) == (2, 0.3)
    steps = [load_file(model.folder / f"{name}.safetensors")["head.logits.weight"] for name in ("weights", "last")]
    assert not torch.equal(*steps)


@pytest.mark.parametrize(("epochs", "minutes", "trained"), [(None, 1e-5, 1), (3, 1e-5, 1), (2, 1e3, 2)])
def test_the_first_budget_to_be_spent_ends_the_training(tmp_path, shapes, epochs, minutes, trained):
    assert stages_for(tmp_path, shapes, epochs=epochs, minutes=minutes).model().provenance.training.epochs == trained


def test_a_restart_runs_the_schedule_twice_and_validates_where_each_ends(tmp_path, shapes, monkeypatch):
    places = []

    def watched(train_set, place, *given, **options):
        places.append(place)
        return schedule_at(train_set, place, *given, **options)

    monkeypatch.setattr("detection_assets.training.loop.schedule_at", watched)
    monkeypatch.setattr("detection_assets.training.loop._VALIDATION_SHARE", 0)
    model = stages_for(tmp_path, shapes, epochs=5, minutes=1e9, restart_after=2, batch_size=32).model()
    assert places == pytest.approx([0, 1 / 4, 2 / 4, 3 / 4, 0, 1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6], abs=1e-6)
    assert model.artifact.table("epochs").val_ap.notna().tolist() == [True, True, False, False, True]


@pytest.mark.parametrize(
    ("settings", "learnt"),
    [
        ({"epochs": None, "minutes": 1}, [False, False, True]),
        ({"epochs": 1}, [True, True, True]),
        ({"epochs": 2, "minutes": 9, "restart_after": 1}, [True, True, True]),
    ],
)
def test_under_a_time_budget_a_pretrained_backbone_waits(tmp_path, shapes, monkeypatch, settings, learnt):
    step = Stepper.__call__
    seen = []

    def watched(stepper, *given):
        weights = list(stepper.detector.backbone.parameters())
        before = list(map(torch.clone, weights))
        result = step(stepper, *given)
        seen.append(not all(map(torch.equal, before, weights)))
        if len(seen) == 3:
            raise Killed
        return result

    monkeypatch.setattr("detection_assets.training.schedule.HEAD_START", 2)
    monkeypatch.setattr(Stepper, "__call__", watched)
    with pytest.raises(Killed):
        stages_for(tmp_path, shapes, backbone="auto", pretrained=True, device="cpu", **settings).model()
    assert seen == learnt


def test_out_of_memory_halves_the_batch_and_accumulates(tmp_path, shapes, monkeypatch):
    loss, sizes = Grid.losses, []

    def limited(self, images, targets):
        sizes.append(len(images))
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return loss(self, images, targets)

    monkeypatch.setattr(Grid, "losses", limited)
    stages_for(tmp_path, shapes).model()
    assert sizes == [8, 4] + [2] * 4 * 6


@pytest.mark.parametrize(
    ("kind", "name", "rows"),
    [
        ("grid", "head.logits.weight", ([1, 0], [0, 2])),
        ("mask_rcnn", "heads.box_predictor.cls_score.weight", ([0, 2, 1], [0, 1, 3])),
    ],
)
def test_a_warm_start_follows_added_and_reordered_classes(tmp_path, kind, name, rows):
    parent, child = (
        detector_class(kind)(card(kind, classes=classes, instances=True)) for classes in (["a", "b"], ["b", "new", "a"])
    )
    parent.card.write(tmp_path)
    save_tensors(parent.state_dict(), tmp_path / "weights.safetensors")
    inherit(child, tmp_path)
    assert torch.equal(parent.state_dict()[name][rows[0]], child.state_dict()[name][rows[1]])
    assert torch.equal(*(next(model.backbone.parameters()) for model in (parent, child)))


def test_orthogonalising_evens_out_singular_values():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalise([torch.randn(2, 40, 8) * torch.logspace(0, 1.5, 8)], [1])[0])
    assert 0.6 < values.min() < values.max() < 1.25


def test_orthogonalising_equals_the_published_iteration():
    torch.manual_seed(0)
    shapes = [(2, 16, 144), (1, 96, 32), (3, 48, 16)]  # the first and the last have Gram matrices of one size
    batches = [torch.randn(n, rows, 4) @ torch.randn(n, 4, columns) for n, rows, columns in shapes]
    batches = [each + 0.01 * torch.randn_like(each) for each in batches]  # nearly of low rank
    sizes = [1, 2, 0.5]
    for matrices, size, result in zip(batches, sizes, orthogonalise(batches, sizes), strict=True):
        expected = matrices.double() / torch.linalg.matrix_norm(matrices, keepdim=True)
        for _ in range(5):
            gram = expected @ expected.mT
            expected = 3.4445 * expected + (-4.7750 * gram + 2.0315 * gram @ gram) @ expected
        assert torch.allclose(result / size, expected.float(), atol=5e-3)


@pytest.mark.parametrize(
    ("progress", "epoch", "canvas", "mosaic"),
    [(0, 0, (192, 224, 0.55), 0), (0.5, 30, (256, 288, 0.75), 0.7), (0.9, 54, (352, 384, 1), 0)],
)
def test_images_grow_and_mosaic_comes_and_goes(progress, epoch, canvas, mosaic):
    train_set = SimpleNamespace(card=card(size=416), mean_size=(385, 343))
    now = schedule_at(train_set, progress, 0, epoch, zooms=True, resizing=True)
    assert (now.canvas, now.mosaic) == (canvas, mosaic)


@pytest.mark.parametrize(("step", "share"), [(0, 0.12), (199, 0.12), (799, 0.03), (100_000, 0.018)])
@pytest.mark.parametrize("kind", ["grid", "yolo_v1", "mask_rcnn"])
def test_a_pretrained_backbones_rate_eases_in_a_long_training(kind, step, share):
    detector = detector_class(kind)(card(kind, pretrained=True))
    stepper = Stepper(detector, choose_hardware("cpu", "float32"), 1e-3, ())
    schedule = schedule_at(SimpleNamespace(card=detector.card), 0.5, step, 0, zooms=False, resizing=False)
    stepper(batch([[[8, 8, 40, 40]]] * 2), schedule._replace(rate=1))
    groups = [group for optimiser in stepper.optimisers for group in optimiser.param_groups]
    rates = {parameter: group["lr"].item() for group in groups for parameter in group["params"]}
    in_backbone = [rates.pop(parameter) for parameter in detector.backbone.parameters() if parameter.requires_grad]
    assert in_backbone == pytest.approx([1e-3 * share] * len(in_backbone))
    assert list(set(rates.values())) == pytest.approx([1e-3])


def test_grid_learns_boxes_masks_and_attributes(trained):
    """On unseen images. Other seeds and precisions give AP50s of 0.6 to 0.75 and F1s over 0.95; untrained, it has 0."""
    metrics = current(trained, "grid/metrics").table("metrics").query("split == 'val'")
    assert look_up(metrics, "coco_box_ap", iou=0.5) > 0.4
    assert look_up(metrics, "coco_mask_ap", iou=0.5) > 0.4
    assert look_up(metrics, "attribute_f1") > 0.6
    found = current(trained, "grid/predictions").table("predictions")
    assert not found[found.class_name.str.startswith("<script>")].attributes.map(len).any()


def overfitted(dataset, settings, folder):
    """A model's detections on the images that it trained on."""
    dataset = replace(dataset, images=dataset.images.assign(content_hash=dataset.images.path.map(file_hash)))
    settings = settings.sized(gpu=False)
    model_card, _ = design_card(settings, dataset)
    write_train_set(model_card, dataset, folder / "shards", folder)
    fit(TrainJob(model_card, settings, folder, dataset.images, dataset, folder / "shards"), folder, Progress())
    return EvalSet(dataset, Predictor(folder).predict_listed(dataset.images))


def ap50(eval_set, shape="box"):
    return np.nanmean(coco.precisions(coco.evaluate(eval_set, shape))[0, ..., 0])


@pytest.mark.thorough
def test_yolo_v1_overfits_eight_images(real_data, tmp_path):
    eight, _ = read(real_data / "voc_mapping_csv/8examples.csv")
    assert ap50(overfitted(eight, YoloV1Settings(image_size=128, epochs=50, augment=[]), tmp_path)) >= 0.7


@pytest.mark.thorough
def test_mask_rcnn_overfits_the_boxes_and_masks_of_four_images(shapes, tmp_path):
    dataset, _ = read(shapes)
    settings = MaskRcnnSettings(image_size=128, epochs=80, channels=32, augment=[])
    eval_set = overfitted(dataset.of_images(dataset.images[:4]), settings, tmp_path)
    assert ap50(eval_set) >= 0.8
    assert ap50(eval_set, "mask") >= 0.8


@pytest.mark.parametrize(
    ("classes", "new_share", "effort"), [("ba", 0, 0.3), ("ab", 0.25, 0.45), ("ab", 0.9, 1), ("abc", 0, 1)]
)
def test_a_warm_start_works_harder_when_more_is_new(classes, new_share, effort):
    assert warm_effort(card(), card(classes=list(classes)), new_share) == pytest.approx(effort)
