import tempfile
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np
import pytest
from hypothesis import given

from detection_assets.errors import UserError
from detection_assets.formats.registry import write_dataset
from detection_assets_tests.exports import (
    BOLT,
    HEIGHT,
    NUT,
    RESAVED,
    WIDTH,
    any_mask,
    any_objects,
    coco_set,
    filled,
    masks,
    objects,
    photo,
)
from detection_assets_tests.support import encoded, read, write

META = """<meta><task><labels>
<label><name>nut</name><attributes>
<attribute><name>rusty</name><input_type>checkbox</input_type></attribute>
<attribute><name>metal</name><input_type>select</input_type></attribute>
<attribute><name>note</name><input_type>text</input_type></attribute>
</attributes></label>
</labels></task></meta>"""


def box(corners, label="nut", extra="", inside=""):
    x1, y1, x2, y2 = corners
    return f'<box label={quoteattr(label)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}" {extra}>{inside}</box>\n'


def image(shapes, extra=""):
    return f'<image id="0" name="a.png" width="{WIDTH}" height="{HEIGHT}" {extra}>\n{shapes}</image>\n'


def export(folder, images):
    text = (
        f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n{META}{images}</annotations>'
    )
    return write(folder / "annotations.xml", text)


def read_shapes(folder, shapes):
    photo(folder / "images")
    return read(export(folder, image(shapes)))


@pytest.mark.parametrize(
    ("shape", "extent"),
    [
        (box((10.5, 20, 40, 44)), (10.5, 20, 40, 44)),
        (box((28, 27, 68, 37), extra='rotation="90.00"'), (43, 12, 53, 52)),
        ('<polygon label="nut" points="10.00,20.00;40.00,20.00;40.00,44.00;10.00,44.00"/>', NUT),
        ('<ellipse label="nut" cx="40" cy="30" rx="20" ry="10"/>', (20, 20, 60, 40)),
        ('<ellipse label="nut" cx="40" cy="30" rx="20" ry="10" rotation="90"/>', (30, 10, 50, 50)),
    ],
)
def test_shapes(tmp_path, shape, extent):
    assert objects(read_shapes(tmp_path, shape)[0]) == [("nut", extent)]


def test_a_masks_runs_go_along_the_rows_of_its_box(tmp_path):
    dataset, _ = read_shapes(tmp_path, '<mask label="nut" rle="0, 1, 2, 3" left="5" top="7" width="3" height="2"/>')
    assert np.argwhere(masks(dataset)[0]).tolist() == [[7, 5], [8, 5], [8, 6], [8, 7]]
    assert not dataset.instances.is_crowd.any()


def test_ticked_and_chosen_attributes_are_kept(tmp_path):
    values = {"rusty": "true", "metal": "brass", "note": "true"}
    inside = "".join(f'<attribute name="{name}">{value}</attribute>' for name, value in values.items())
    assert list(read_shapes(tmp_path, box(NUT, inside=inside))[0].instances.attributes[0]) == ["rusty", "metal=brass"]


def test_a_bad_shape_costs_only_itself(tmp_path):
    bad = '<mask label="nut" rle="1, 2" left="0" top="0" width="1000000" height="1000000"/><polygon label="nut"/>'
    dataset, problems = read_shapes(tmp_path, box(NUT) + bad + '<points label="nut" points="1,2"/><tag label="day"/>')
    assert objects(dataset) == [("nut", NUT)]
    assert problems.kind.tolist() == ["bad_shape", "bad_shape", "shape_without_area"]


def test_a_projects_subsets_are_splits_and_may_share_names(tmp_path):
    for subset in ("Train", "Validation"):
        photo(tmp_path / "images" / subset)
    dataset, _ = read(export(tmp_path, image(box(NUT), 'subset="Train"') + image(box(BOLT), 'subset="Validation"')))
    rows = dataset.objects_with_images()
    assert [(Path(row.path).parent.name, row.split, row.x1) for row in rows.itertuples()] == [
        ("Train", "train", 10),
        ("Validation", "val", 60),
    ]


def test_a_subset_in_which_nothing_is_drawn_is_not_background(tmp_path):
    for subset in ("Train", "Test"):
        photo(tmp_path / "images" / subset)
    dataset, problems = read(export(tmp_path, image(box(NUT), 'subset="Train"') + image("", 'subset="Test"')))
    assert len(dataset.images) == 1
    assert problems.kind.tolist() == ["unfinished_task"]


def test_a_cut_file_is_named(tmp_path):
    photo(tmp_path)
    file = export(tmp_path, image(box(NUT)))
    with pytest.raises(UserError, match=r"annotations\.xml cannot be read: it is not valid XML"):
        read(write(file, file.read_text()[:-20]).parent)


@pytest.mark.parametrize("change", RESAVED)
def test_a_resaved_file_gives_the_same(tmp_path, change):
    photo(tmp_path, "A.PNG")
    file = export(tmp_path, image(box(NUT)))
    write(file, RESAVED[change](file.read_text()))
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]


@given(any_objects)
def test_any_boxes_are_read_as_drawn(drawn):
    with tempfile.TemporaryDirectory() as folder:
        assert objects(read_shapes(Path(folder), "".join(box(corners, name) for name, corners in drawn))[0]) == drawn


@given(any_mask.filter(np.any))
def test_any_mask_that_is_written_is_read_back(mask):
    crowd = {"segmentation": {"size": [HEIGHT, WIDTH], "counts": encoded(filled(BOLT))}, "iscrowd": 1}
    annotations = [{"segmentation": {"size": [HEIGHT, WIDTH], "counts": encoded(mask)}}, crowd]
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(read(coco_set(Path(folder, "in"), annotations, names=["a.png"]))[0], Path(folder, "out"), "cvat")
        dataset, _ = read(Path(folder, "out"))
    assert np.array_equal(masks(dataset), [mask, filled(BOLT)])
    assert dataset.instances.is_crowd.tolist() == [False, True]
