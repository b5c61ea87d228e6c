"""Every family that transformers has, against its own processing."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.detections import detect, load_pictures
from detection_assets.inference.devices import choose_hardware
from detection_assets.inference.torch_engine import torch_engine
from detection_assets.models.huggingface import trunk
from detection_assets_tests.models.builders import batch, hugging_face
from detection_assets_tests.models.families import FAMILIES, LABELS, auto_class, save_checkpoint

CLASSES = list(LABELS.values())
WIDTH = 150
HEIGHT = 110


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return lambda family: folder / family if (folder / family).exists() else save_checkpoint(family, folder)


@pytest.fixture
def photo(tmp_path):
    """Smooth, so that two resamplers agree on it."""
    noise = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(noise).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def both_sides(family, folder, photo):
    """Our detections; and their processor, with their network's output for the pixels that ours was shown."""
    ours = hugging_face(folder, CLASSES, masks=family.endswith("_seg"))
    [[picture]] = load_pictures(["a"], [photo], ours.card.framing)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    inputs = processor(Image.fromarray(picture.pixels), do_resize=False, return_tensors="pt")
    resized_by_them = processor(Image.open(photo), return_tensors="pt").pixel_values
    assert inputs.pixel_values.shape == resized_by_them.shape
    assert (inputs.pixel_values - resized_by_them).abs().mean() < 0.01
    with torch.no_grad():
        output = auto_class(family).from_pretrained(folder)(inputs.pixel_values)
    return detect(ours.card, torch_engine(ours, choose_hardware("cpu", "float32")), [picture]), processor, output


@pytest.mark.parametrize("family", FAMILIES)
def test_it_finds_what_its_own_processing_finds(checkpoints, photo, family):
    found, processor, output = both_sides(family, checkpoints(family), photo)
    [theirs] = processor.post_process_object_detection(output, 0.02, [(HEIGHT, WIDTH)])
    boxes = theirs["boxes"].numpy().clip(0, [WIDTH, HEIGHT] * 2)
    visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    assert len(np.unique(boxes[visible].round(2), axis=0)) >= 5
    for box, score, label in zip(boxes[visible], theirs["scores"][visible], theirs["labels"][visible], strict=True):
        same = found[(found.class_name == LABELS[int(label)]) & np.isclose(found.score, score, atol=1e-4)]
        assert np.isclose(same[XYXY], box, atol=0.02).all(axis=1).any()


def test_rf_detrs_masks_are_its_own_within_each_window(checkpoints, photo):
    found, processor, output = both_sides("rf_detr_seg", checkpoints("rf_detr_seg"), photo)
    [theirs] = processor.post_process_instance_segmentation(
        output, 0.02, target_sizes=[(HEIGHT, WIDTH)], return_binary_maps=True
    )
    agreements = []
    for mask, segment in zip(theirs["segmentation"].numpy(), theirs["segments_info"], strict=True):
        for row in found[np.isclose(found.score, segment["score"], atol=2e-6)].itertuples():
            ours = rle.sample(row.rle, HEIGHT, np.arange(WIDTH), np.arange(HEIGHT))
            inside = np.s_[int(row.y1) : int(row.y2), int(row.x1) : int(row.x2)]
            agreements += list(zip(ours[inside].flat, mask[inside].flat, strict=True))
    ours, expected = np.array(agreements).T
    assert 0.05 < expected.mean() < 0.95
    assert (ours == expected).mean() > 0.98


@pytest.mark.parametrize(
    ("family", "asked", "shape"),
    [
        ("rf_detr", 640, (616, 616)),
        ("rf_detr", 560, (560, 560)),
        ("lw_detr", 416, (384, 384)),
        ("d_fine", 200, (192, 192)),
        ("detr", 300, (220, 300)),
        ("yolos", 300, (208, 288)),
    ],
)
def test_any_image_size_becomes_one_that_the_network_takes(checkpoints, photo, family, asked, shape):
    ours = hugging_face(checkpoints(family), CLASSES, image_size=asked)
    [[picture]] = load_pictures(["a"], [photo], ours.card.framing)
    assert picture.pixels.shape[:2] == ours.card.input_shape(*shape) == shape
    assert len(detect(ours.card, torch_engine(ours, choose_hardware("cpu", "float32")), [picture]))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cached_trunk_runs_once_and_changes_no_loss_or_gradient(checkpoints, family):
    ours = hugging_face(checkpoints(family), CLASSES, masks=family.endswith("_seg"), attributes=["x", "y"]).train()
    side = ours.card.image_size
    image = torch.randint(256, (1, 3, side, side), generator=torch.manual_seed(0)).float()
    targets = batch([[[4, 4, 30, 40], [20, 10, 60, 60]]], size=side).targets()
    calls = []
    first_layer = next(layer for layer in trunk.stages(ours.network)[0].modules() if isinstance(layer, torch.nn.Conv2d))
    first_layer.register_forward_hook(lambda *_: calls.append(1))

    def step():
        torch.manual_seed(0)
        ours.zero_grad()
        losses = ours.losses(image, targets)
        sum(losses.values()).backward()
        return losses, {name: each.grad for name, each in ours.named_parameters() if each.grad is not None}

    expected = step()
    ours.prepare(None, [])
    for _ in range(3):
        torch.testing.assert_close(step(), expected)
    assert len(calls) == 2
    assert {"bbox", "giou", "attributes"} <= expected[0].keys()
    assert all(gradient.isfinite().all() for gradient in expected[1].values())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_terms_add_up_to_its_own_loss_and_bad_batches_give_a_loss(checkpoints, family):
    ours = hugging_face(checkpoints(family), CLASSES, masks=family.endswith("_seg"), fine_tune="all").train()
    side = ours.card.image_size
    images = torch.rand(2, 3, side, side, generator=torch.manual_seed(0)) * 255
    totals = []
    ours.network.register_forward_hook(lambda *call: totals.append(call[-1].loss))
    targets = batch([[[4, 4, 30, 40]]] * 2, size=side).targets()
    assert sum(ours.losses(images, targets).values()).item() == pytest.approx(totals[0].item(), rel=1e-5)
    empty = batch([[[0, 0, 0, 0]]] * 2, size=side, valid=False).targets()
    assert sum(ours.losses(images, empty).values()).isfinite()
    assert not sum(ours.losses(images * torch.nan, targets).values()).isfinite()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unknown_class_is_not_learnt_as_background_in_any_layer(checkpoints, family):
    detector = hugging_face(checkpoints(family), CLASSES, fine_tune="all").train()
    biases = [detector.get_parameter(name) for name in detector.class_rows() if name.endswith("bias")]

    def push_down(unknown):
        """On the last class, in an image without objects."""
        detector.zero_grad()
        targets = batch([[[8, 8, 40, 40]]], size=detector.card.image_size, valid=False, unknown=unknown).targets()
        images = 255 * torch.rand(1, 3, detector.card.image_size, detector.card.image_size)
        sum(detector.losses(images, targets).values()).backward()
        return max(bias.grad[len(CLASSES) - 1].item() for bias in biases if bias.grad is not None)

    assert push_down([[True, False, False]]) > 0
    assert push_down([[False, False, True]]) <= 0


def test_a_box_without_a_mask_teaches_a_checkpoint_nothing_of_masks(checkpoints):
    family = next(name for name in FAMILIES if name.endswith("_seg"))
    detector = hugging_face(checkpoints(family), CLASSES, masks=True, fine_tune="all").train()
    given = batch([[[8, 8, 40, 40]]], size=detector.card.image_size)
    images = 255 * torch.rand(1, 3, detector.card.image_size, detector.card.image_size)
    assert detector.losses(images, given.targets())["mask"] > 0
    losses = detector.losses(images, given._replace(has_mask=~given.has_mask).targets())
    assert {name for name, loss in losses.items() if loss} == {"ce", "bbox", "giou"}
