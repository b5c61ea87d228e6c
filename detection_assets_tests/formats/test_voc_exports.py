"""Pascal VOC as labelling tools write it, and its segmentation maps."""

import numpy as np
import pytest
from PIL import Image

from detection_assets.formats.loading import load_dataset
from detection_assets.settings.datasets import ReadingSettings
from detection_assets_tests.exports import BOLT, NUT, SIZE, filled, masks, objects, painted, photo, save
from detection_assets_tests.support import picture, read, voc_image, voc_object, write

NUT_XML = voc_object("nut", (11, 21, 40, 44))
BOLT_XML = voc_object("bolt", (61, 9, 84, 28))


def indexed(values_by_box):
    image = painted(values_by_box, "P")
    image.putpalette(np.repeat(np.arange(256, dtype=np.uint8)[::-1], 3).tobytes())
    return image


def test_two_boxes_in_one_object_are_two_objects(tmp_path):
    second = "<bndbox><xmin>61</xmin><ymin>9</ymin><xmax>84</xmax><ymax>28</ymax></bndbox>"
    voc_image(tmp_path, "a", voc_object("nut", (11, 21, 40, 44), extra=second), size=SIZE)
    assert objects(read(tmp_path)[0]) == [("nut", BOLT), ("nut", NUT)]


def test_cvats_rotation_gives_the_envelope(tmp_path):
    rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    voc_image(tmp_path, "a", voc_object("nut", (29, 28, 68, 37), extra=rotation), size=SIZE)
    assert objects(read(tmp_path)[0]) == [("nut", (43, 12, 53, 52))]


@pytest.mark.parametrize("for_scoring", [False, True])
@pytest.mark.parametrize(("orientation", "upright"), [(6, (20, 10, 44, 40)), (8, (20, 56, 44, 86))])
def test_labels_on_the_stored_photo_are_turned_with_it(tmp_path, orientation, upright, for_scoring):
    voc_image(tmp_path, "a", NUT_XML, size=SIZE)
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture(tmp_path / "JPEGImages/a.png", SIZE, exif=exif)
    dataset, problems = load_dataset(ReadingSettings(path=tmp_path), for_scoring=for_scoring)
    assert objects(dataset) == [("nut", upright)]
    assert dataset.images[["width", "height"]].to_numpy().tolist() == [[64, 96]]
    assert problems.kind.tolist() == ["turned_labels"]


def test_previews_under_the_photos_names_are_passed_over(tmp_path):
    voc_image(tmp_path, "a", NUT_XML, size=SIZE)
    photo(tmp_path / "AnnotationsVisualization")
    dataset, problems = read(tmp_path)
    assert dataset.images.path.tolist() == [str(tmp_path / "JPEGImages/a.png")]
    assert problems.empty


def test_each_object_gets_its_mask_in_whatever_order_they_are_numbered(tmp_path):
    voc_image(tmp_path, "a", NUT_XML + BOLT_XML, size=SIZE)
    save(indexed({(8, 18, 42, 46): 255, NUT: 2, BOLT: 1}), tmp_path / "SegmentationObject/a.png")
    dataset, problems = read(tmp_path)
    assert objects(dataset) == [("nut", NUT), ("bolt", BOLT)]
    assert np.array_equal(masks(dataset), [filled(NUT), filled(BOLT)])
    assert problems.empty


@pytest.mark.parametrize(("names", "classes"), [("_background_\nbolt\nnut\n", ["nut", "bolt"]), (None, ["2", "1"])])
def test_without_xml_the_classes_come_from_the_class_map(tmp_path, names, classes):
    photo(tmp_path / "JPEGImages")
    save(indexed({NUT: 1, BOLT: 2}), tmp_path / "SegmentationObject/a.png")
    save(indexed({NUT: 2, BOLT: 1}), tmp_path / "SegmentationClass/a.png")
    if names:
        write(tmp_path / "class_names.txt", names)
    assert objects(read(tmp_path)[0]) == list(zip(classes, (NUT, BOLT), strict=True))


def test_cvats_subfolders_and_a_white_class(tmp_path):
    photo(tmp_path / "JPEGImages/day")
    save(indexed({NUT: 1}), tmp_path / "SegmentationObject/day/a.png")
    save(painted({NUT: (255, 255, 255)}, "RGB"), tmp_path / "SegmentationClass/day/a.png")
    write(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nnut:255,255,255::\n")
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]
