import csv
import json
import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detection_assets.errors import UserError
from detection_assets_tests.exports import BOLT, NUT, RESAVED, any_json, any_objects, objects, photo, write_json, xywh
from detection_assets_tests.support import read, write

OUTLINE = {"all_points_x": [10, 40, 40, 10], "all_points_y": [20, 20, 44, 44]}


def region(shape, **attributes):
    return {"shape_attributes": shape, "region_attributes": attributes}


def rect(box, **attributes):
    return region(dict(zip(("name", "x", "y", "width", "height"), ["rect", *xywh(box)], strict=True)), **attributes)


def entries(regions):
    return {"a.png123": {"filename": "a.png", "size": 123, "regions": regions, "file_attributes": {}}}


def export(folder, *regions):
    photo(folder)
    return write_json(folder / "via.json", entries(regions))


@pytest.mark.parametrize(
    "document",
    [
        entries({"0": rect(NUT, label="nut")}),
        entries([rect(NUT, label="nut")]),
        {"_via_settings": {}, "_via_img_metadata": entries([rect(NUT, label={"nut": True})]), "_via_attributes": {}},
    ],
    ids=["version 1", "version 2", "a project"],
)
def test_layouts(tmp_path, document):
    photo(tmp_path)
    write_json(tmp_path / "via.json", document)
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("change", RESAVED)
def test_the_csv(tmp_path, separator, change):
    photo(tmp_path)
    header = ["#filename", "file_size", "region_count", "region_id", "region_shape_attributes", "region_attributes"]
    row = ["a.png", 123, 1, 0, *map(json.dumps, rect(NUT, label="nut").values())]
    with (tmp_path / "via.csv").open("w") as file:
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows([header, row])
    write(tmp_path / "via.csv", RESAVED[change]((tmp_path / "via.csv").read_text()))
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]


@pytest.mark.parametrize(
    ("shape", "extent"),
    [
        ({"name": "polygon"} | OUTLINE, NUT),
        ({"name": "polyline", "all_points_x": [10, 40, 40, 10, 10], "all_points_y": [20, 20, 44, 44, 21]}, NUT),
        ({"name": "circle", "cx": 40, "cy": 30, "r": 20}, (20, 10, 60, 50)),
        ({"name": "ellipse", "cx": 40, "cy": 30, "rx": 20, "ry": 10, "theta": math.pi / 2}, (30, 10, 50, 50)),
    ],
)
def test_shapes(tmp_path, shape, extent):
    assert objects(read(export(tmp_path, region(shape)))[0]) == [("object", extent)]


def test_an_unclear_class_attribute_stops_and_the_setting_decides(tmp_path):
    export(tmp_path, rect(NUT, part="nut", finish="zinc"))
    with pytest.raises(UserError, match=r"the attributes finish, part\. .*`class_attribute`"):
        read(tmp_path)
    assert objects(read(tmp_path, class_attribute="part")[0]) == [("nut", NUT)]


def test_an_attribute_that_never_varies_is_not_taken_for_the_class(tmp_path):
    export(tmp_path, rect(NUT, name="not_defined", part="nut"), rect(BOLT, name="not_defined", part="bolt"))
    with pytest.raises(UserError, match="`class_attribute`"):
        read(tmp_path)


def test_a_photo_without_regions_is_not_background(tmp_path):
    photo(tmp_path, "b.png")
    write_json(export(tmp_path), entries([rect(NUT)]) | {"b.png1": {"filename": "b.png", "regions": []}})
    dataset, problems = read(tmp_path)
    assert dataset.images.image_id.tolist() == ["a"]
    assert problems.kind.tolist() == ["unlabelled_image"]


@pytest.mark.parametrize("change", RESAVED)
def test_a_resaved_file_gives_the_same(tmp_path, change):
    file = export(tmp_path, rect(NUT, Label="nut"))
    write(file, RESAVED[change](file.read_text()))
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]


@given(any_objects)
def test_any_boxes_are_read_as_drawn(drawn):
    with tempfile.TemporaryDirectory() as folder:
        assert objects(read(export(Path(folder), *(rect(box, kind=name) for name, box in drawn)))[0]) == drawn


@given(st.sampled_from(["name", "x", "width"]), any_json)
def test_any_value_costs_at_most_its_own_shape(key, value):
    spoilt = rect(BOLT)
    spoilt["shape_attributes"][key] = value
    with tempfile.TemporaryDirectory() as folder:
        dataset, problems = read(export(Path(folder), rect(NUT), spoilt))
    assert objects(dataset)[0] == ("object", NUT)
    assert len(dataset.instances) == 2 or len(problems)
