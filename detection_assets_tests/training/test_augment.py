import pytest
import torch
from torch.nn.functional import avg_pool2d
from torchvision.ops import roi_align

from detection_assets.training.augment import Canvas, augment
from detection_assets_tests.models.builders import batch


def corner_pieces():
    """Four images, each with one object that fills the top left quarter of its box, in the red of its class."""
    made = batch([[[8 + 4 * image, 10, 48 + 4 * image, 42]] for image in range(4)], [[0], [1], [2], [3]])
    made.masks[..., 28:, :], made.masks[..., 28:], made.sizes[:, 1] = 0, 0, 48
    for image in range(4):
        made.images[image, 10:26, 8 + 4 * image : 28 + 4 * image] = torch.tensor(
            [60 * image, 255, 0], dtype=torch.uint8
        )
    return made


@pytest.mark.parametrize("canvas", [None, Canvas(48, 56, 0.9)])
@pytest.mark.parametrize("seed", range(20))
def test_box_mask_and_class_follow_the_pixels(seed, canvas):
    torch.manual_seed(seed)
    images, targets = augment(corner_pieces(), ["mosaic", "zoom", "flip", "flip_vertical"], torch.tensor(0.7), canvas)
    image, slot = targets.valid.nonzero().T
    boxes = targets.boxes[image, slot]
    seen = roi_align(images, torch.cat([image[:, None], boxes], dim=1), 20, aligned=True)
    masks = targets.masks_in(image, slot, boxes, 20)
    assert len(boxes) >= 2
    assert ((seen[:, 1] > 160) != (masks > 0.5)).float().mean(dim=(1, 2)).max() < 0.08
    reds = torch.where(seen[:, 1] > 254, seen[:, 0], torch.nan).masked_fill(masks < 0.9, torch.nan)
    reds = reds.flatten(1).nanmedian(dim=1).values  # NaN where only the box's empty part is in view
    shown = ~reds.isnan()
    assert torch.allclose(reds[shown], 60.0 * targets.classes[image, slot][shown], atol=15)  # seams blend a little


def test_without_augmentation_nothing_moves():
    made = corner_pieces()
    images, targets = augment(made, [], torch.tensor(1.0))
    assert torch.equal(images.permute(0, 2, 3, 1), made.images.float())
    assert torch.equal(targets.boxes, made.boxes)


def test_colour_leaves_boxes_and_range():
    made = corner_pieces()
    images, targets = augment(made, ["colour"], torch.tensor(1.0))
    assert not torch.equal(images.permute(0, 2, 3, 1), made.images.float())
    assert 0 <= images.min() <= images.max() <= 255
    assert torch.equal(targets.boxes, made.boxes)


@pytest.mark.parametrize("seed", range(5))
def test_without_shifts_a_flipped_image_keeps_its_corner_and_its_very_pixels(seed):
    torch.manual_seed(seed)
    made = batch([[[8, 10, 30, 20]]] * 8)
    made.images.random_(256)
    made.sizes[:] = torch.tensor([50, 36])
    images, targets = augment(made, ["flip", "flip_vertical"], torch.tensor(0.0), shifts=False)
    flips_by_box = {(8, 10, 30, 20): [], (20, 10, 42, 20): [1], (8, 16, 30, 26): [0], (20, 16, 42, 26): [0, 1]}
    flips = [flips_by_box[tuple(box)] for box in targets.boxes[:, 0].tolist()]
    assert len(set(map(tuple, flips))) > 1
    for image, original, axes in zip(images, made.images, flips, strict=True):
        assert torch.equal(image.permute(1, 2, 0)[:36, :50], original[:36, :50].flip(axes).float())


@pytest.mark.parametrize("kinds", [["colour"], ["mosaic", "zoom", "flip", "flip_vertical"]])
@pytest.mark.parametrize("seed", range(5))
def test_feature_maps_are_warped_as_their_images_are(seed, kinds):
    torch.manual_seed(seed)
    made = batch([[[0, 0, 1, 1]]] * 4, size=128)
    made.images[..., 0] = torch.arange(128)
    made.images[..., 1] = torch.arange(128)[:, None]
    made.images[..., 2] = 10 * torch.arange(4)[:, None, None]
    images, targets = augment(made, kinds, torch.tensor(0.7))
    unmoved = made.images.permute(0, 3, 1, 2).float()
    expected = (unmoved if kinds == ["colour"] else images)[1:, :, 2::4, 2::4]
    warped = targets.of_images(slice(1, 4)).origin.warp(avg_pool2d(unmoved, 4), 4)
    inside = ((expected[:, :2] > 3) & (expected[:, :2] < 124)).all(dim=1) & (expected[:, 2] < 40)
    assert inside.float().mean() > 0.4
    assert (warped - expected).abs().amax(dim=1)[inside].max() < 0.01
