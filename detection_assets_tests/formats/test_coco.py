import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from detection_assets.errors import UserError
from detection_assets_tests.support import boxes, command, encoded, picture, pixels, read, write

CATEGORIES = [{"id": 0, "name": "cat"}, {"id": 7, "name": "dog"}, {"id": 90, "name": "eel"}]


def write_coco(folder, annotations, name="labels.json", photo="a.jpg", **rest):
    picture(folder / photo, (10, 8))
    annotations = [{"id": number, "image_id": 0, "category_id": 7} | own for number, own in enumerate(annotations)]
    document = {"images": [{"id": 0, "file_name": photo, "width": 10, "height": 8}], "categories": CATEGORIES}
    return write(folder / name, json.dumps(document | {"annotations": annotations} | rest))


def test_a_short_ring_is_dropped_and_the_other_kept(tmp_path):
    write_coco(tmp_path, [{"segmentation": [[1, 1, 5, 5], [0, 0, 8, 0, 8, 8]]}])
    dataset, problems = read(tmp_path)
    assert dataset.instances.area.tolist() == [28]
    assert problems[["kind", "line"]].to_numpy().tolist() == [["short_polygon", 0]]


@pytest.mark.parametrize(
    "counts", [[5, 5], [100, -20], encoded(np.ones((3, 3))), "~~~", [1.5, 78.5], [2**63 - 1, 2**63 - 1, 82]]
)
def test_counts_that_do_not_fill_the_image_are_reported(tmp_path, counts):
    write_coco(tmp_path, [{"bbox": [1, 1, 2, 2]}, {"segmentation": {"size": [8, 10], "counts": counts}}])
    dataset, problems = read(tmp_path)
    assert boxes(dataset) == [[1, 1, 3, 3]]
    assert problems[["kind", "line"]].to_numpy().tolist() == [["bad_mask", 1]]


def test_holes_pieces_and_crowds_are_kept(tmp_path):
    mask = np.zeros((8, 10), np.uint8)
    mask[:3, :3], mask[1, 1], mask[6:, 8:] = 1, 0, 1
    plain = [0, 3, 5, 1, 1, 1, 5, 3, 51, 2, 6, 2]
    write_coco(
        tmp_path,
        [
            {"segmentation": {"size": [8, 10], "counts": encoded(mask)}},
            {"segmentation": {"size": [8, 10], "counts": plain}, "iscrowd": 1},
        ],
    )
    instances = read(tmp_path)[0].instances
    assert all((pixels(own, 8, 10) == mask).all() for own in instances.rle)
    assert instances[["area", "is_crowd"]].to_numpy().tolist() == [[12, False], [12, True]]


def test_one_class_mapping_across_splits_and_a_perfect_score(tmp_path):
    objects = [{"bbox": [1, 1, 4, 4], "category_id": key} for key in (0, 7, 90)]
    write_coco(tmp_path / "d/train", objects)
    val = write_coco(tmp_path / "d/valid", objects, categories=CATEGORIES[::-1])
    dataset, _ = read(tmp_path / "d")
    assert dataset.class_ids == {"cat": 0, "dog": 7, "eel": 90}
    assert dataset.instances.class_name.tolist() == ["cat", "dog", "eel"] * 2
    assert dataset.images[["image_id", "split"]].to_numpy().tolist() == [["train/0", "train"], ["valid/0", "val"]]
    results = write(tmp_path / "results.json", json.dumps([own | {"image_id": 0, "score": 0.9} for own in objects]))
    rows = json.loads(command("score", val, results, "--metric", "coco_box_ap", "--json").stdout)
    assert [row["value"] for row in rows] == pytest.approx([1] * 44)


def test_attributes_keep_their_ids(tmp_path):
    names = [{"id": key, "name": f"a{key}"} for key in (0, 234, 281, 340)]
    write_coco(tmp_path, [{"bbox": [1, 1, 4, 4], "attribute_ids": [0, 340]}], attributes=names)
    dataset, _ = read(tmp_path)
    assert dataset.attribute_ids == {"a0": 0, "a234": 234, "a281": 281, "a340": 340}
    assert list(dataset.instances.attributes[0]) == ["a0", "a340"]


def test_equal_file_names_in_two_folders_are_not_guessed(tmp_path):
    write_coco(tmp_path, [{"bbox": [1, 1, 4, 4]}])
    (tmp_path / "a.jpg").unlink()
    picture(tmp_path / "x/a.jpg"), picture(tmp_path / "y/a.jpg")
    assert read(tmp_path)[1].kind.tolist() == ["ambiguous_image"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"annotations": [', "not valid JSON.*line 1"),
        ('{"annotations":' + "[" * 10**5, "recursion limit"),
        ('{"annotations": []}', "needs `images`"),
    ],
    ids=range(3),
)
def test_an_unreadable_file_is_named(tmp_path, text, cause):
    write(tmp_path / "labels.json", text)
    with pytest.raises(UserError, match=f"labels.json.*{cause}"):
        read(tmp_path)


junk = st.recursive(
    st.none() | st.integers(-9, 9) | st.floats() | st.text("a1 ", max_size=3),
    lambda inner: st.lists(inner, max_size=7),
    max_leaves=12,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.sampled_from(["id", "image_id", "category_id", "bbox", "segmentation", "area", "iscrowd", "attribute_ids"]),
        junk,
    )
)
def test_a_junk_annotation_costs_only_itself(tmp_path, fields):
    write_coco(tmp_path, [{"bbox": [1, 1, 4, 4]}, {"bbox": [2, 2, 4, 4]} | fields])
    dataset, problems = read(tmp_path)
    assert boxes(dataset)[0] == [1, 1, 5, 5]
    assert len(dataset.instances) == 2 or len(problems)


@pytest.mark.parametrize("present", ["v1", "v2"])
def test_a_missing_photos_labels_never_land_on_its_namesake(tmp_path, present):
    images = [{"id": key, "file_name": f"v{key}/a.jpg"} for key in (1, 2)]
    objects = [{"image_id": key, "bbox": [key, 0, 1, 1]} for key in (1, 2)]
    write_coco(tmp_path, objects, photo=f"{present}/a.jpg", images=images)
    dataset, problems = read(tmp_path)
    assert dataset.instances.x1.tolist() == [int(present[1])]
    assert problems.kind.tolist() == ["missing_image"]


def test_roboflows_parent_category_is_no_class(tmp_path):
    categories = [{"id": 0, "name": "cat", "supercategory": "none"}, {"id": 7, "name": "cat", "supercategory": "cat"}]
    write_coco(tmp_path, [{"bbox": [1, 1, 4, 4]}], categories=categories)
    assert read(tmp_path)[0].class_ids == {"cat": 7}
