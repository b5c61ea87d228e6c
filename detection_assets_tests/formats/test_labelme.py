import base64
import io
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detection_assets_tests.exports import (
    BOLT,
    HEIGHT,
    NUT,
    RESAVED,
    WIDTH,
    any_json,
    any_objects,
    corners,
    filled,
    masks,
    objects,
    photo,
    write_json,
)
from detection_assets_tests.support import read, write


def shape(kind, points, label="nut", **rest):
    return {"label": label, "points": points, "group_id": None, "shape_type": kind, "flags": {}} | rest


def export(folder, *shapes, name="a"):
    photo(folder, f"{name}.png")
    document = {"shapes": shapes, "imagePath": f"..\\shots\\{name}.png", "imageHeight": HEIGHT, "imageWidth": WIDTH}
    return write_json(folder / f"{name}.json", document)


def test_a_rectangle_may_be_drawn_from_any_corner(tmp_path):
    export(tmp_path, shape("rectangle", [[40, 20], [10, 44]]), shape("rectangle", corners(BOLT), "bolt"))
    assert objects(read(tmp_path)[0]) == [("nut", NUT), ("bolt", BOLT)]


def test_a_group_of_one_class_is_one_object(tmp_path):
    pieces = [shape("polygon", corners(box), group_id=0) for box in (NUT, BOLT)]
    export(tmp_path, *pieces, shape("polygon", corners(BOLT), "bolt", group_id=0))
    dataset, _ = read(tmp_path)
    assert objects(dataset) == [("nut", (10, 8, 84, 44)), ("bolt", BOLT)]
    assert np.array_equal(masks(dataset), [filled(NUT, BOLT), filled(BOLT)])


def test_a_circle_is_its_centre_and_a_point_on_its_edge(tmp_path):
    dataset, _ = read(export(tmp_path, shape("circle", [[40, 30], [52, 46]])))
    assert objects(dataset) == [("nut", (20, 10, 60, 50))]
    assert dataset.instances.area[0] == pytest.approx(math.pi * 400, rel=0.01)


def test_a_mask_lies_at_its_first_corner(tmp_path):
    png = io.BytesIO()
    Image.fromarray(np.array([[1, 0, 0], [1, 1, 1]], np.uint8)).save(png, "PNG")
    dataset, _ = read(export(tmp_path, shape("mask", [[5, 7], [7, 8]], mask=base64.b64encode(png.getvalue()).decode())))
    assert np.argwhere(masks(dataset)[0]).tolist() == [[7, 5], [8, 5], [8, 6], [8, 7]]


def test_an_ignored_region_is_a_crowd_and_a_line_is_no_object(tmp_path):
    ignored = shape("polygon", corners(BOLT), "__ignore__")
    export(tmp_path, shape("polygon", corners(NUT), flags={"rusty": True, "bent": False}), ignored, shape("line", []))
    dataset, problems = read(tmp_path)
    assert objects(dataset) == [("nut", NUT), ("nut", BOLT)]
    assert dataset.instances.is_crowd.tolist() == [False, True]
    assert list(dataset.instances.attributes[0]) == ["rusty"]
    assert problems.kind.tolist() == ["shape_without_area"]


def test_background_cuts_a_hole_in_what_was_drawn_before_it(tmp_path):
    hole = (20, 30, 25, 35)
    ring = shape("polygon", corners(NUT))
    export(tmp_path, ring, shape("rectangle", corners(hole), "_background_"), ring | {"label": "cap"})
    assert np.array_equal(masks(read(tmp_path)[0]), [filled(NUT) & ~filled(hole), filled(NUT)])


def test_a_path_that_leads_to_a_photo_decides_between_namesakes(tmp_path):
    export(tmp_path / "labels", shape("rectangle", corners(NUT)))
    (tmp_path / "labels/a.png").unlink()
    photo(tmp_path / "images")
    shot = photo(tmp_path / "shots")
    assert read(tmp_path)[0].images.path.tolist() == [str(shot)]


def test_a_damaged_file_sets_its_photo_aside_and_an_empty_one_is_background(tmp_path):
    export(tmp_path, shape("rectangle", corners(NUT)))
    export(tmp_path, name="empty")
    write(export(tmp_path, name="cut"), '{"version": "5.')
    dataset, problems = read(tmp_path)
    assert dataset.images.image_id.tolist() == ["a", "empty"]
    assert problems[["file", "kind"]].to_numpy().tolist() == [[str(tmp_path / "cut.json"), "unreadable_labels"]]


@pytest.mark.parametrize("change", RESAVED)
def test_a_resaved_file_gives_the_same(tmp_path, change):
    file = export(tmp_path, shape("rectangle", corners(NUT)))
    write(file.rename(tmp_path / "A.JSON"), RESAVED[change]((tmp_path / "A.JSON").read_text()))
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]


@given(any_objects, st.sampled_from(["rectangle", "polygon"]))
def test_any_boxes_are_read_as_drawn(drawn, kind):
    with tempfile.TemporaryDirectory() as folder:
        dataset, _ = read(export(Path(folder), *(shape(kind, corners(box), name) for name, box in drawn)))
    assert objects(dataset) == drawn


@given(st.sampled_from(["label", "points", "group_id", "shape_type", "flags"]), any_json)
def test_any_value_costs_at_most_its_own_shape(key, value):
    with tempfile.TemporaryDirectory() as folder:
        file = export(Path(folder), shape("polygon", corners(NUT)), shape("polygon", corners(BOLT)) | {key: value})
        dataset, problems = read(file)
    assert objects(dataset)[0] == ("nut", NUT)
    assert len(dataset.instances) == 2 or len(problems)
