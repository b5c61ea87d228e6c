"""What the pixels of mask images are taken to mean."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from detection_assets.errors import UserError
from detection_assets_tests.exports import (
    BOLT,
    COUNT,
    HEIGHT,
    NUT,
    WASHER,
    WIDTH,
    coco_set,
    objects,
    painted,
    photo,
    save,
    xywh,
)
from detection_assets_tests.support import read, write

RIM = (8, 18, 42, 46)


def mask_set(root, mask, photo_name="p{}.png", mask_name="p{}.png"):
    for number in range(COUNT):
        photo(root / "images", photo_name.format(number))
        save(mask, root / "masks" / mask_name.format(number))
    return root


def found(root, **settings):
    """The objects of each image."""
    every = objects(read(root, **settings)[0])
    first = every[: len(every) // COUNT]
    assert every == first * COUNT
    return sorted(first)


@pytest.mark.parametrize(
    "mask",
    [
        painted({NUT: 255, BOLT: 255}),
        painted({NUT: 1, BOLT: 1}),
        painted({NUT: 0, BOLT: 0}, ground=255),
        painted({NUT: 0, BOLT: 0}, "1", ground=1),
        painted({NUT: (0, 200, 0), BOLT: (0, 200, 0)}, "RGB"),
        painted({NUT: (0, 0, 0, 255), BOLT: (0, 0, 0, 255)}, "RGBA", ground=(0, 0, 0, 0)),
        painted({NUT: (255, 255), BOLT: (255, 255)}, "LA", ground=(255, 0)),
        painted({NUT: (9, 9, 200), BOLT: (200, 9, 9)}, "RGB", ground=(255, 255, 255)),
        painted({RIM: 255, NUT: 1, BOLT: 2}),
    ],
    ids=["white", "1", "on white", "one bit", "green", "alpha", "white alpha", "colours on white", "void rim"],
)
def test_the_objects_are_read_and_not_their_ground_or_rim(tmp_path, mask):
    assert found(mask_set(tmp_path, mask)) == [("object", NUT), ("object", BOLT)]


@pytest.mark.parametrize(
    ("mask", "name"),
    [(painted({NUT: 255}).filter(ImageFilter.GaussianBlur(1)), "p{}.png"), (painted({NUT: 255}), "p{}.jpg")],
)
def test_soft_edges_are_cut_at_half(tmp_path, mask, name):
    dataset, _ = read(mask_set(tmp_path, mask, mask_name=name))
    assert objects(dataset) == [("object", NUT)] * COUNT
    assert dataset.instances.area.tolist() == pytest.approx([720] * COUNT, abs=4)  # a blur rounds the corners


def test_a_wide_gradient_is_a_soft_edge(tmp_path):
    ramp = Image.fromarray(np.tile(np.linspace(-400, 255, WIDTH).clip(0).astype(np.uint8), (HEIGHT, 1)))
    assert found(mask_set(tmp_path, ramp)) == [("object", (77, 0, 96, 64))]


@pytest.mark.parametrize("name", ["p{}.png", "p{}.jpg"])
def test_soft_edges_between_several_colours_stop(tmp_path, name):
    mask = painted({NUT: (255, 0, 0), BOLT: (0, 255, 0)}, "RGB").filter(ImageFilter.GaussianBlur(1))
    with pytest.raises(UserError, match=r"soft edges between more than two colours.*`mask_values: binary`"):
        read(mask_set(tmp_path, mask, mask_name=name))


def test_values_that_lie_in_pieces_are_classes(tmp_path):
    mask_set(tmp_path, painted({NUT: 1, BOLT: 1, WASHER: 2}))
    assert found(tmp_path) == [("1", NUT), ("1", BOLT), ("2", WASHER)]
    write(tmp_path / "labelmap.txt", "background:0,0,0::\nnut:128,0,0::\nwasher:0,128,0::\n")
    assert found(tmp_path) == [("nut", NUT), ("nut", BOLT), ("washer", WASHER)]
    assert found(tmp_path, mask_values="instances") == [("object", (10, 8, 84, 44)), ("object", WASHER)]


def test_values_with_two_meanings_stop_and_name_the_setting(tmp_path):
    mask_set(tmp_path, painted({NUT: 1, BOLT: 1, WASHER: 2, (2, 2, 9, 9): 3}))
    with pytest.raises(UserError, match=r"could be objects or classes\. Set `mask_values`"):
        read(tmp_path)
    assert len(found(tmp_path, mask_values="classes")) == 4


def test_a_rim_of_another_value_stops_and_names_the_setting(tmp_path):
    mask_set(tmp_path, painted({RIM: 3, NUT: 1}))
    with pytest.raises(UserError, match=r"the value 3 all around.*`mask_background: \['0', '3'\]`"):
        read(tmp_path)
    assert found(tmp_path, mask_background=[0, 3]) == [("object", NUT)]


@pytest.mark.parametrize("folder", ["cell_masks", "masks/cells", "test/cells"])
def test_nothing_above_the_dataset_changes_its_meaning(tmp_path, folder):
    assert found(mask_set(tmp_path / folder, painted({NUT: 1}))) == [("object", NUT)]


@pytest.mark.parametrize("names", [("{}_image.png", "{}_mask.png"), ("img_{}.jpg", "mask_{}.png")])
def test_photos_and_masks_may_be_named_apart(tmp_path, names):
    assert found(mask_set(tmp_path, painted({NUT: 1}), *names)) == [("object", NUT)]


def test_masks_that_match_no_photo_are_explained(tmp_path):
    with pytest.raises(UserError, match="No mask's name matches a photo's"):
        read(mask_set(tmp_path, painted({NUT: 1}), "left{}.png", "right{}.png"))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("class_names.txt", "_background_\nnut\nbolt\n"),
        ("masks/_classes.csv", "Pixel Value, Class\n0, background\n1, nut\n2, bolt\n"),
    ],
)
def test_named_values_are_classes(tmp_path, file, text):
    write(mask_set(tmp_path, painted({NUT: 1, BOLT: 2})) / file, text)
    assert found(tmp_path) == [("bolt", BOLT), ("nut", NUT)]


def test_files_that_are_named_for_classes(tmp_path):
    mask_set(tmp_path, painted({NUT: 255, WASHER: 255}), mask_name="p{}/nut.png")
    mask_set(tmp_path, painted({BOLT: 255}), mask_name="p{}/bolt.png")
    assert found(tmp_path) == [("bolt", BOLT), ("nut", NUT), ("nut", WASHER)]


def test_masks_beside_their_photos_are_one_set_and_may_be_numbered(tmp_path):
    for folder in ("benign", "malignant"):
        photo(tmp_path / folder, f"{folder}.png")
        save(painted({NUT: 255}), tmp_path / folder / f"{folder}_mask.png")
    save(painted({BOLT: 255}), tmp_path / "benign/benign_mask_1.png")
    assert [box for _, box in objects(read(tmp_path)[0])] == [NUT, BOLT, NUT]


def test_white_beside_another_shade_is_no_void(tmp_path):
    assert found(mask_set(tmp_path, painted({NUT: 38, BOLT: 255})), mask_values="classes") == [
        ("255", BOLT),
        ("38", NUT),
    ]


def test_thin_objects_are_no_soft_edges(tmp_path):
    lines = {(x, 5, x + 1, 60): (x * 3, 90, 0) for x in (10, 30, 50, 70)}
    assert [box for _, box in found(mask_set(tmp_path, painted(lines, "RGB")))] == list(lines)


def test_white_that_fills_most_of_the_border_may_be_the_object(tmp_path):
    with pytest.raises(UserError, match="Say which value is the ground"):
        read(mask_set(tmp_path, painted({(20, 0, 70, 20): 0}, ground=255)))
    assert found(tmp_path, mask_background=255) == [("object", (20, 0, 70, 20))]


def test_a_value_that_escapes_the_sample_stops(tmp_path):
    for number in range(120):
        photo(tmp_path / "images", f"{number:03}.png")
        save(painted({NUT: 1, BOLT: 2 if number == 1 else 0}), tmp_path / f"masks/{number:03}.png")
    with pytest.raises(UserError, match=r"001\.png has the value 2 among masks of other values"):
        read(tmp_path)


def test_photos_in_a_folder_named_mask_are_photos(tmp_path):
    dataset, _ = read(coco_set(tmp_path, [{"bbox": xywh(NUT)}], names=["mask/0.jpg", "bare/0.jpg"]))
    assert len(dataset.images) == 2
