"""COCO JSON as labelling tools and converters write it."""

import json

import pytest

from detection_assets.errors import UserError
from detection_assets_tests.exports import (
    BOLT,
    COUNT,
    HEIGHT,
    NUT,
    WIDTH,
    coco_set,
    corners,
    filled,
    objects,
    photo,
    segmentation,
    write_json,
    xywh,
)
from detection_assets_tests.support import encoded, read

POLYGON = {"bbox": xywh(NUT), "segmentation": [[value for corner in corners(NUT) for value in corner]]}
CROWD = {"bbox": xywh(BOLT), "segmentation": segmentation(BOLT), "iscrowd": 1}
BRUSH = CROWD | {"attributes": {"occluded": False}}


@pytest.mark.parametrize(
    ("annotations", "settings", "crowds", "reported"),
    [
        ([BRUSH], {}, 0, 12),
        ([POLYGON, BRUSH], {}, 0, 12),
        ([POLYGON, CROWD | {"category_id": 2}], {}, 0, 12),
        ([POLYGON, CROWD], {}, 12, 0),
        ([POLYGON, CROWD], {"crowds": "objects"}, 0, 0),
        ([POLYGON, BRUSH], {"crowds": "ignore"}, 12, 0),
    ],
)
def test_a_crowd_flag_that_only_marks_a_brush_is_an_object(tmp_path, annotations, settings, crowds, reported):
    dataset, problems = read(coco_set(tmp_path, annotations), **settings)
    assert len(dataset.instances) == COUNT * len(annotations)
    assert dataset.instances.is_crowd.sum() == crowds
    assert problems.kind.tolist() == ["crowd_flag"] * reported


@pytest.mark.parametrize(
    ("degrees", "box"), [(90, (43, 12, 53, 52)), (180, (28, 27, 68, 37)), ("45", (30.322, 14.322, 65.678, 49.678))]
)
def test_a_rotated_box_becomes_its_envelope(tmp_path, degrees, box):
    dataset, _ = read(coco_set(tmp_path, [{"bbox": [28, 27, 40, 10], "attributes": {"rotation": degrees}}]))
    assert objects(dataset) == [("nut", box)] * COUNT


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [10 / WIDTH, 20 / HEIGHT, 30 / WIDTH, 24 / HEIGHT]},
        {"bbox": list(NUT), "area": 720},
        POLYGON | {"bbox": list(NUT)},
        POLYGON | {"bbox": [25, 32, 30, 24]},
    ],
    ids=["fractions", "corners, by the area", "corners, by the mask", "centre, by the mask"],
)
def test_a_box_in_another_convention_is_repaired_where_it_has_one_meaning(tmp_path, annotation):
    dataset, problems = read(coco_set(tmp_path, [annotation]))
    assert objects(dataset) == [("nut", NUT)] * COUNT
    assert problems.kind.tolist() == ["box_format"]


def test_a_box_with_two_meanings_stops_and_the_setting_decides(tmp_path):
    labels = coco_set(tmp_path, [{"bbox": [0.5, 0.5, 0.25, 0.25]}])
    with pytest.raises(UserError, match=r"fractions of the image.*`box_format: xywh`.*`box_format: cxcywh`"):
        read(labels)
    assert objects(read(labels, box_format="cxcywh")[0])[0] == ("nut", (36, 24, 60, 40))


def test_corners_that_overflow_as_sizes_stop(tmp_path):
    with pytest.raises(UserError, match=r"do not fit their images.*`box_format: xyxy`"):
        read(coco_set(tmp_path, [{"bbox": list(BOLT)}]))


def test_an_ignored_object_is_not_learnt(tmp_path):
    dataset, _ = read(coco_set(tmp_path, [{"bbox": xywh(NUT), "ignore": 0}, {"bbox": xywh(BOLT), "ignore": 1}]))
    assert dataset.instances.is_crowd.tolist() == [False, True] * COUNT


def test_a_mask_of_the_swapped_size_is_reported_and_never_scrambled(tmp_path):
    swapped = {"size": [WIDTH, HEIGHT], "counts": encoded(filled(NUT).T)}
    dataset, problems = read(coco_set(tmp_path, [{"segmentation": swapped}]))
    assert dataset.instances.empty
    assert (problems.kind == "bad_mask").sum() == COUNT


@pytest.mark.parametrize(("stored", "written"), [("a b.png", "a%20b.png"), (" a.png", " a.png"), ("a.png", " a.png")])
def test_a_name_may_be_url_encoded_or_start_with_a_space(tmp_path, stored, written):
    labels = coco_set(tmp_path, [{"bbox": xywh(NUT)}], names=[written])
    (tmp_path / "images" / written).unlink()
    photo(tmp_path / "images", stored)
    assert objects(read(labels)[0]) == [("nut", NUT)]


@pytest.mark.parametrize("path", ["data", "data/labels.json"])
def test_a_label_file_may_be_a_link_into_a_blob_store(tmp_path, path):
    labels = coco_set(tmp_path / "data", [{"bbox": xywh(NUT)}])
    (tmp_path / "blobs").mkdir()
    labels.symlink_to(labels.rename(tmp_path / "blobs/9f86d0"))
    assert objects(read(tmp_path / path)[0]) == [("nut", NUT)] * COUNT


def test_panoptic_is_refused_by_name(tmp_path):
    labels = coco_set(tmp_path, [])
    panoptic = [{"image_id": 1, "file_name": "p0.png", "segments_info": [{"id": 7, "category_id": 1}]}]
    write_json(labels, json.loads(labels.read_text()) | {"annotations": panoptic})
    for path in (tmp_path, labels):
        with pytest.raises(UserError, match=r"labels\.json looks like panoptic COCO\. That format is not read"):
            read(path)
