import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detection_assets.errors import UserError
from detection_assets.formats import label_studio_brush
from detection_assets_tests.exports import (
    BOLT,
    HEIGHT,
    NUT,
    RESAVED,
    WIDTH,
    any_json,
    any_mask,
    any_objects,
    corners,
    filled,
    masks,
    objects,
    photo,
    write_json,
    xywh,
)
from detection_assets_tests.support import encoded, pixels, read, write

SIZE = {"original_width": WIDTH, "original_height": HEIGHT}


def result(kind, value, label="nut"):
    return SIZE | {"from_name": "label", "to_name": "image", "type": kind, "value": value | {kind: [label]}}


def rectangle(box, label="nut", rotation=0):
    percents = np.array(xywh(box)) * 100 / [WIDTH, HEIGHT, WIDTH, HEIGHT]
    value = dict(zip(("x", "y", "width", "height"), percents.tolist(), strict=True))
    return result("rectanglelabels", value | {"rotation": rotation}, label)


def task(*results, url="/data/upload/1/0a1b2c3d-a.png", **annotation):
    return {"data": {"image": url}, "annotations": [{"was_cancelled": False, "result": results} | annotation]}


def export(folder, *tasks):
    photo(folder)
    return write_json(folder / "project-1.json", tasks)


def test_a_rectangle_turns_about_its_first_corner(tmp_path):
    export(tmp_path, task(rectangle(NUT), rectangle((40, 10, 70, 20), rotation=90)))
    assert objects(read(tmp_path)[0]) == [("nut", NUT), ("nut", (30, 10, 40, 40))]


def test_a_polygon_is_in_percent(tmp_path):
    points = (np.array(corners(NUT)) * 100 / [WIDTH, HEIGHT]).tolist()
    dataset, _ = read(export(tmp_path, task(result("polygonlabels", {"points": points}))))
    assert np.array_equal(masks(dataset), [filled(NUT)])


def test_a_brush_is_coded_as_label_studio_codes_it():
    written = [0, 0, 0, 24, 57, 27, 252, 96, 22, 255, 231, 0, 0]  # by label-studio-sdk's `mask2rle`
    assert pixels(label_studio_brush.decode(written, 2, 3), 2, 3).tolist() == [[0, 1, 1], [1, 0, 0]]


def test_a_shape_and_its_labels_may_be_separate_results(tmp_path):
    shape = rectangle(NUT) | {"id": "r", "type": "rectangle"}
    del shape["value"]["rectanglelabels"]
    label = shape | {"type": "labels", "value": shape["value"] | {"labels": ["bolt"]}}
    choice = shape | {"type": "choices", "value": shape["value"] | {"choices": ["rusty"]}}
    dataset, _ = read(export(tmp_path, task(shape, label, choice)))
    assert objects(dataset) == [("bolt", NUT)]
    assert list(dataset.instances.attributes[0]) == ["rusty"]


@pytest.mark.parametrize("settings", [{}, {"missing_labels": "background"}])
def test_cancelled_and_unfinished_tasks_are_not_labels(tmp_path, settings):
    for name in ("cancelled", "draft", "empty"):
        photo(tmp_path, f"{name}.png")
    cancelled = task(rectangle(BOLT), url="cancelled.png", was_cancelled=True)
    unsent = [{"result": [rectangle(BOLT)]}]
    draft = {"data": {"image": "draft.png"}, "annotations": [], "drafts": unsent, "predictions": unsent}
    dataset, problems = read(
        export(tmp_path, task(rectangle(NUT)), cancelled, draft, task(url="empty.png")), **settings
    )
    assert dataset.images.image_id.tolist() == ["a", "empty"]
    assert objects(dataset) == [("nut", NUT)]
    assert problems.kind.tolist() == ["unfinished_task"] * 2


@pytest.mark.parametrize(("first", "box"), [({}, BOLT), ({"ground_truth": True}, NUT)])
def test_of_several_annotations_the_ground_truth_counts_or_else_the_latest(tmp_path, first, box):
    twice = task(rectangle(NUT), updated_at="2025-01-01T00:00:00Z", **first)
    twice["annotations"].append({"result": [rectangle(BOLT)], "updated_at": "2025-02-01T00:00:00Z"})
    assert objects(read(export(tmp_path, twice))[0]) == [("nut", box)]


@pytest.mark.parametrize(
    "url", ["/data/local-files/?d=my%20photos%5Ca.png", "s3://bucket/x/a.png", "https://host.invalid/a.png?key=1"]
)
def test_the_photo_is_found_by_the_end_of_its_url(tmp_path, url):
    assert objects(read(export(tmp_path, task(rectangle(NUT), url=url)))[0]) == [("nut", NUT)]


def test_a_taxonomys_leaf_is_a_class_and_a_second_control_gives_attributes(tmp_path):
    shape = rectangle(NUT) | {"id": "r"}
    del shape["value"]["rectanglelabels"]
    kind = shape | {"value": shape["value"] | {"taxonomy": [["part", "nut"]]}}
    finish = shape | {"value": shape["value"] | {"labels": ["zinc"]}}
    dataset, _ = read(export(tmp_path, task(shape, kind, finish)))
    assert objects(dataset) == [("nut", NUT)]
    assert list(dataset.instances.attributes[0]) == ["zinc"]


def test_regions_go_to_the_image_that_they_are_drawn_on(tmp_path):
    photo(tmp_path, "my photo (1).png")
    pair = task(rectangle(NUT))
    pair["data"] = {"before": "a.png", "image": "/data/upload/1/0a1b2c3d-my_photo_1.png"}
    assert read(export(tmp_path, pair))[0].instances.image_id.tolist() == ["my photo (1)"]
    pair["annotations"][0]["result"] += (rectangle(BOLT) | {"to_name": "before"},)
    with pytest.raises(UserError, match="tasks with several images each are not read"):
        read(export(tmp_path, pair))


def test_json_min_lists_a_region_under_each_of_its_controls(tmp_path):
    shape = rectangle(NUT)["value"] | SIZE
    del shape["rectanglelabels"]
    export(
        tmp_path,
        {"image": "a.png", "id": 1, "box": [shape], "label": [shape | {"labels": ["nut"]}], "annotation_id": 1},
    )
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]


@pytest.mark.parametrize("change", RESAVED)
def test_a_resaved_file_gives_the_same(tmp_path, change):
    file = export(tmp_path, task(rectangle(NUT), url="A.PNG"))
    write(file, RESAVED[change](file.read_text()))
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]


@given(any_objects)
def test_any_boxes_are_read_as_drawn(drawn):
    with tempfile.TemporaryDirectory() as folder:
        assert objects(read(export(Path(folder), task(*(rectangle(box, name) for name, box in drawn))))[0]) == drawn


@given(any_mask)
def test_any_brush_that_is_written_is_read_back(mask):
    written = label_studio_brush.encode(encoded(mask), HEIGHT, WIDTH)
    assert np.array_equal(pixels(label_studio_brush.decode(written, HEIGHT, WIDTH), HEIGHT, WIDTH), mask)


@given(st.sampled_from(["x", "width", "rotation", "rectanglelabels", "points", "rle"]), any_json)
def test_any_value_costs_at_most_its_own_shape(key, value):
    spoilt = rectangle(BOLT)
    spoilt["value"][key] = value
    with tempfile.TemporaryDirectory() as folder:
        dataset, problems = read(export(Path(folder), task(rectangle(NUT), spoilt)))
    assert objects(dataset)[0] == ("nut", NUT)
    assert len(dataset.instances) == 2 or len(problems)
