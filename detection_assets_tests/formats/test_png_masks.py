import numpy as np
import pytest
from PIL import Image

from detection_assets_tests.support import boxes, picture, read, voc_image, write

IDS = np.array([[0, 1, 1], [2, 0, 0]], np.uint8)


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


@pytest.mark.parametrize(
    ("photo", "masks"),
    [
        ("images/a.jpg", {"masks/a.png": IDS}),
        ("PNGImages/a.png", {"PedMasks/a_mask.png": IDS.astype(np.uint16) * 300}),
        ("images/a.jpg", {"masks/a.png": np.array([[0, 0, 0], [0, 0, 9], [0, 9, 0]], np.uint8)[IDS]}),
        ("a/images/a.png", {"a/masks/x.png": IDS == 1, "a/masks/y.png": IDS == 2}),
        ("images/a.jpg", {"masks/a/0.png": IDS == 1, "masks/a/1.png": IDS == 2}),
    ],
)
def test_layouts(tmp_path, photo, masks):
    picture(tmp_path / photo, (3, 2))
    for name, array in masks.items():
        save(tmp_path / name, array)
    dataset, problems = read(tmp_path)
    assert boxes(dataset) == [[1, 0, 3, 1], [0, 1, 1, 2]]
    assert problems.empty


def test_an_unreadable_mask_sets_its_image_aside(tmp_path):
    picture(tmp_path / "images/a.jpg", (3, 2))
    write(tmp_path / "masks/a.png", "broken")
    dataset, problems = read(tmp_path)
    assert dataset.images.empty
    assert problems.kind.tolist() == ["unreadable_labels"]


def test_photos_of_face_masks_are_photos(tmp_path):
    voc_image(tmp_path, "a")
    (tmp_path / "JPEGImages").rename(tmp_path / "face_masks")
    assert len(read(tmp_path)[0].images) == 1
