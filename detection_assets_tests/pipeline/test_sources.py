import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detection_assets.commands import adding
from detection_assets.datasets.dataset import Dataset
from detection_assets.errors import UserError
from detection_assets.formats.registry import write_dataset
from detection_assets.geometry import rle
from detection_assets.geometry.turning import UNDONE_BY, turn_mask
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.views import connect
from detection_assets_tests.support import (
    encoded,
    picture,
    pixels,
    read,
    run_data,
    voc_image,
    voc_object,
    write,
    write_project,
)


def coco(folder, objects, categories, size=(40, 20), seed=None):
    """One image, `a`, with (category id, xywh) objects that have masks. Its photo is made unless it is there."""
    if not (folder / "a.png").exists():
        picture(folder / "a.png", size, seed)
    annotations = [
        {
            "image_id": "a",
            "category_id": key,
            "bbox": [x, y, w, h],
            "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
        }
        for key, (x, y, w, h) in objects
    ]
    document = {
        "images": [{"id": "a", "file_name": "a.png"}],
        "annotations": annotations,
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
    }
    write(folder / "labels.json", json.dumps(document))


def sql(data, query):
    run_data(data)
    return connect(data.project).execute(query).fetchall()


def sources(folder, *entries, **settings):
    return write_project(
        folder, sources=[{"path": each} if isinstance(each, str) else each for each in entries], **settings
    )


def test_formats_mix_and_colliding_ids_and_numbers_are_told_apart(tmp_path):
    coco(tmp_path / "masked", [(17, (0, 0, 4, 4))], {17: "cat"}, seed=1)
    voc_image(tmp_path / "boxed", "a", voc_object("Cat") + voc_object("dog", (21, 1, 30, 10)), seed=2)
    coco(tmp_path / "more/masked", [(17, (0, 0, 4, 4))], {17: "fox"}, seed=3)
    data = sources(tmp_path, "masked", "boxed", "more/masked")
    assert sql(data, "SELECT image_id, source, unknown_classes FROM images") == [
        ("a", "masked", ["dog", "fox"]),
        ("boxed/a", "boxed", ["fox"]),
        ("masked_2/a", "masked_2", ["cat", "dog"]),
    ]
    assert sql(data, "SELECT image_id, class_name, rle IS NOT NULL FROM instances") == [
        ("a", "cat", True),
        ("boxed/a", "cat", False),
        ("boxed/a", "dog", False),
        ("masked_2/a", "fox", True),
    ]
    assert data.dataset().class_ids == {"cat": 17, "dog": 18, "fox": 19}


def test_a_later_source_replaces_the_labels_of_its_classes_alone_and_the_split_stays(tmp_path):
    for name in "abcdef":
        voc_image(tmp_path / "first", name, voc_object("cat") + voc_object("dog", (21, 1, 30, 10)))
    before = dict(sql(write_project(tmp_path, path="first"), "SELECT image_id, split FROM images"))
    judged = next(name for name, split in before.items() if split == "val")
    voc_image(tmp_path / "fixes", judged, voc_object("cat", (3, 3, 12, 12)))
    data = sources(tmp_path, "first", {"path": "fixes", "split": "train"})
    assert dict(sql(data, "SELECT image_id, split FROM images")) == before
    assert sql(data, "SELECT image_id, source FROM images WHERE corrected_by = 'fixes'") == [(judged, "first")]
    assert sql(data, f"SELECT class_name, x1 FROM instances WHERE image_id = '{judged}' ORDER BY 1") == [
        ("cat", 2),
        ("dog", 20),
    ]
    assert sql(data, "SELECT count(*) FROM images WHERE unknown_classes IS NOT NULL") == [(0,)]


@pytest.mark.parametrize("turn", [None, *Image.Transpose])
def test_a_correction_on_a_turned_and_enlarged_copy_lands_on_the_original(tmp_path, turn):
    coco(tmp_path / "first", [(1, (30, 10, 5, 5))], {1: "cat"}, size=(80, 48))
    shape = np.zeros((48, 80), np.uint8)
    shape[4:12, 6:26] = 1
    photo, mask = (
        (image if turn is None else image.transpose(turn))
        for image in (
            Image.open(tmp_path / "first/a.png").resize((160, 96)),
            Image.fromarray(shape.repeat(2, 0).repeat(2, 1)),
        )
    )
    (tmp_path / "fixes").mkdir()
    photo.save(tmp_path / "fixes/a.png")
    left, top, right, bottom = mask.getbbox()
    coco(tmp_path / "fixes", [(1, (left, top, right - left, bottom - top))], {1: "cat"})
    [(*box, area, found)] = sql(sources(tmp_path, "first", "fixes"), "SELECT x1, y1, x2, y2, area, rle FROM instances")
    assert (box, area) == ([6, 4, 26, 12], 160)
    assert (pixels(found, 48, 80) == shape).all()


@given(st.integers(1, 8), st.integers(0, 1000))
def test_each_turn_is_undone(orientation, seed):
    mask = np.random.default_rng(seed).random((3, 5)) < 0.5
    mask[0, 0] = True
    size = (5, 3) if orientation > 4 else (3, 5)
    back = turn_mask(turn_mask(encoded(mask), orientation, 3, 5), UNDONE_BY[orientation], *size)
    assert rle.to_counts(back).tolist() == rle.to_counts(encoded(mask)).tolist()


def test_an_object_that_comes_back_unmoved_as_a_box_keeps_its_mask(tmp_path):
    coco(tmp_path / "first", [(1, (0, 0, 10, 10)), (1, (20, 0, 10, 10))], {1: "cat"})
    voc_image(tmp_path / "fixes", "a", voc_object("cat") + voc_object("cat", (25, 1, 35, 10)))
    found = sql(sources(tmp_path, "first", "fixes"), "SELECT x1, rle IS NOT NULL FROM instances")
    assert found == [(0, True), (24, False)]


def test_a_class_is_replaced_only_by_a_source_that_declares_it(tmp_path):
    voc_image(tmp_path / "first", "a", voc_object("cat"))
    voc_image(tmp_path / "fixes", "a", voc_object("dog"))
    data = sources(tmp_path, "first", "fixes")
    assert sql(data, "SELECT class_name FROM instances") == [("cat",), ("dog",)]
    assert sql(data, "SELECT kind FROM problems") == [("conflicting_labels",)]
    data = sources(tmp_path, "first", {"path": "fixes", "classes": ["cat", "dog"]})
    assert sql(data, "SELECT class_name FROM instances") == [("dog",)]


def test_a_tools_class_list_is_spelt_as_the_labels_are(tmp_path):
    voc_image(tmp_path / "data", "a", voc_object("braun bär"))
    write(tmp_path / "data/labelmap.txt", "braun  ba\u0308r:::\ndog:::\n")
    assert read(tmp_path / "data")[0].class_ids.keys() == {"braun bär", "dog"}


@pytest.mark.parametrize("label_format", ["coco", "yolo", "voc", "cvat", "label_studio"])
def test_deleting_the_last_object_of_a_class_in_a_tool_deletes_it(tmp_path, label_format):
    voc_image(tmp_path / "first", "a", voc_object("cat") + voc_object("dog", (21, 1, 30, 10)))
    dataset, _ = read(tmp_path / "first")
    write_dataset(Dataset(dataset.images, dataset.instances[:1], dataset.class_ids), tmp_path / "fixes", label_format)
    assert sql(sources(tmp_path, "first", "fixes"), "SELECT class_name FROM instances") == [("cat",)]


def test_classes_keeps_some_and_the_emptied_images_and_names_a_typo(tmp_path):
    voc_image(tmp_path / "first", "a", voc_object("person") + voc_object("dog", (21, 1, 30, 10)))
    voc_image(tmp_path / "first", "b", voc_object("dog"))
    voc_image(tmp_path / "second", "c", voc_object("roo"))
    for data in (
        write_project(tmp_path, path="first", classes="Person"),
        sources(tmp_path, "first", classes=["person"]),
    ):
        assert sql(data, "SELECT image_id, class_name FROM images LEFT JOIN instances USING (image_id) ORDER BY 1") == [
            ("a", "person"),
            ("b", None),
        ]
    second = {"path": "second", "rename_classes": {"roo": "kangaroo"}}
    data = sources(tmp_path, {"path": "first", "classes": ["person"]}, second, rename_classes={"kangaroo": "animal"})
    assert sql(data, "SELECT class_name FROM instances") == [("person",), ("animal",)]
    with pytest.raises(UserError, match=r"names 'persn'.*Did you mean 'person'"):
        run_data(sources(tmp_path, {"path": "first", "classes": ["persn"]}, second))


def test_each_source_is_split_by_its_own_rules(tmp_path):
    for source, count in {"given/train": 3, "given/val": 2, "given/loose": 0, "dealt": 20, "extra": 4}.items():
        for number in range(count):
            voc_image(tmp_path / source, f"{source.replace('/', '_')[::-1]}{number}")
    data = sources(tmp_path, "given", "dealt", {"path": "extra", "split": "train"})
    assert sql(data, "SELECT source, split, count(*) FROM images GROUP BY ALL ORDER BY ALL") == [
        ("dealt", "test", 3),
        ("dealt", "train", 14),
        ("dealt", "val", 3),
        ("extra", "train", 4),
        ("given", "train", 3),
        ("given", "val", 2),
    ]


def test_a_large_source_does_not_hide_the_losses_of_a_small_one_inside_it(tmp_path):
    for number in range(30):
        voc_image(tmp_path / "large", f"p{number}")
    voc_image(tmp_path / "large/small", "a")
    voc_image(tmp_path / "large/small", "b", declared=(9, 9))
    [finding] = run_data(sources(tmp_path, "large", "large/small"))["audit"].facts.blocking
    assert finding.summary.startswith("in small, 1 of 2 images")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "a", "sources": [{"path": "b"}]}, "exactly one of"),
        ({"sources": [{"classes": ["a"]}]}, "exactly one of"),
        ({"sources": [{"path": "a"}], "images": "b"}, "`images` belongs to one of the `sources`"),
        ({"sources": [{"path": "a", "name": "x"}, {"path": "b", "name": "x"}]}, "two sources are named `x`"),
        ({"sources": [{"path": "a", "format": "cocoa"}]}, "the formats are"),
        ({"sources": [{"path": "store/a"}]}, "lies inside `output`"),
    ],
)
def test_faulty_sources_are_refused(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        write_project(tmp_path, **entry)


def test_add_to_turns_a_dataset_into_its_first_source_and_keeps_its_comments(tmp_path, capsys):
    for name in "abcd":
        voc_image(tmp_path / "first", name, voc_object("kat"))
    voc_image(tmp_path / "second", "a", voc_object("dog", (21, 1, 30, 10)))
    text = (
        "datasets:\n  d:\n    path: first  # from Monday\n    rename_classes: {kat: cat}\n    watch: true  # always\n"
    )
    write(tmp_path / "detection.yaml", text)
    adding.add_source(tmp_path / "second", "d", "dogs", {})
    printed = capsys.readouterr().out
    assert "It corrects 1 " in printed
    assert "It says nothing of cat." in printed
    saved = (tmp_path / "detection.yaml").read_text()
    assert "# from Monday" in saved
    assert "# always" in saved
    named = DatasetPipeline.open("d").settings.named_sources
    assert {name: source.rename_classes for name, source in named.items()} == {"first": {"kat": "cat"}, "dogs": {}}
    with pytest.raises(UserError, match="already the source dogs"):
        adding.add_source(tmp_path / "second", "d", None, {})
    with pytest.raises(UserError, match="does not exist"):
        adding.add_source(tmp_path / "third", "d", None, {})
    assert (tmp_path / "detection.yaml").read_text() == saved
