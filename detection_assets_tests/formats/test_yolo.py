import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from detection_assets_tests.support import boxes, picture, read, write, write_project

ROW, BOX = "1 0.5 0.5 0.5 0.2", [10, 8, 30, 12]


def yolo_image(folder, text=ROW, name="a", split=""):
    picture(folder / split / "images" / f"{name}.jpg")
    return write(folder / split / "labels" / f"{name}.txt", text)


@pytest.mark.parametrize(
    "text",
    [
        ROW,
        f"\ufeff{ROW}\r\n\r\n",
        "1\t.5\t5e-1  0.5 0.2 ",
        "1.0 0,5 0,5 0,5 0,2",
        "1,0.5,0.5,0.5,0.2",
        "1, 0.5, 0.5, 0.5, 0.2",
        f"# c\n{ROW} # cat",
    ],
)
def test_saved_variations(tmp_path, text):
    yolo_image(tmp_path, text)
    dataset, problems = read(tmp_path)
    assert (boxes(dataset), dataset.classes, len(problems)) == ([BOX], ["1"], 0)


def test_bad_rows_are_reported_and_the_rest_kept(tmp_path):
    write(tmp_path / "obj.names", "cat\ndog\n")
    yolo_image(tmp_path, f"0 .5 .5 1.0371 .2\n0 320 240 50 50\n{ROW}\n2 .5 .5 .1 .1\n0 .5 .5 .1 .1 .9\ncat .5 .5 .1 .1")
    dataset, problems = read(tmp_path)
    assert boxes(dataset) == [[0, 8, 40, 12], BOX]
    assert dataset.instances.class_name.tolist() == ["cat", "dog"]
    assert dict(zip(problems.line, problems.kind, strict=True)) == {
        2: "pixel_units",
        4: "unknown_class",
        5: "bad_row",
        6: "bad_row",
    }


def test_empty_is_background_but_unreadable_and_missing_are_not(tmp_path):
    for name, text in {"a": ROW, "empty": "", "binary": b"\xff\xfe1", "words": "no idea"}.items():
        yolo_image(tmp_path, text, name)
    picture(tmp_path / "images/backlog.jpg")
    write(tmp_path / "labels/README.txt", "Labels for the project.")
    dataset, problems = read(tmp_path)
    assert dataset.images.image_id.tolist() == ["a", "empty"]
    assert sorted(problems.kind) == ["bad_row", "no_usable_labels", "unlabelled_image", "unreadable_labels"]


def test_no_mask_is_invented_for_a_box_among_polygons(tmp_path):
    yolo_image(tmp_path, f"0 0 0 .5 0 .5 .5 0 .5\n{ROW}")
    dataset, problems = read(tmp_path)
    assert boxes(dataset) == [[0, 0, 20, 10], BOX]
    assert dataset.instances.rle.notna().tolist() == [True, False]
    assert problems[["line", "kind"]].to_numpy().tolist() == [[2, "box_without_mask"]]


@pytest.mark.parametrize(
    ("config", "folders"),
    [
        ("train: ../train/images\nval: ../valid/images\nnames: [cat, no]", ("train", "valid")),
        ("path: C:\\Users\\x\\set\ntrain: train\\images\nval: val\\images\nnames: {0: cat, 1: no}", ("train", "val")),
    ],
)
@pytest.mark.parametrize("path", ["", "data.yaml"])
def test_data_yaml_with_paths_that_lead_nowhere(tmp_path, config, folders, path):
    write(tmp_path / "data.yaml", config)
    for name, folder in zip("ab", folders, strict=True):
        yolo_image(tmp_path, name=name, split=folder)
    dataset, _ = read(tmp_path / path)
    assert dataset.images.split.tolist() == ["train", "val"]
    assert dataset.class_ids == {"cat": 0, "no": 1}


def test_data_yaml_names_splits_that_folders_do_not(tmp_path):
    write(tmp_path / "data.yaml", "train: images/monday\nval: images/friday\nnames: [cat, dog]")
    for name in ("friday/a", "monday/b"):
        yolo_image(tmp_path, name=name)
    assert read(tmp_path)[0].images.split.tolist() == ["val", "train"]


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "/home/x/data/images/a.jpg\n", "valid.txt": "data/images/b.jpg\n"},
        {"train.csv": "img,label\na.jpg,a.txt\n", "val.csv": "b.jpg,b.txt\n"},
    ],
)
def test_lists_give_splits(tmp_path, files):
    yolo_image(tmp_path), yolo_image(tmp_path, name="b")
    for name, text in files.items():
        write(tmp_path / name, text)
    assert read(tmp_path)[0].images.split.tolist() == ["train", "val"]


def test_an_edit_at_the_same_size_changes_the_version(tmp_path):
    file, data = yolo_image(tmp_path / "d"), write_project(tmp_path, path=".")
    before = data.files().key
    assert data.files().key == before  # the store, inside the dataset, is not input
    write(file, ROW.replace("1", "2"))
    assert data.files().key != before


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(
        st.lists(st.sampled_from(["0", "1", ".5", "-3", "1e400", "nan", "x", "1.2", "-1e30"]), max_size=9), max_size=4
    )
)
def test_any_rows_give_boxes_inside_the_image(tmp_path, rows):
    yolo_image(tmp_path, "\n".join([ROW, *map(" ".join, rows)]))
    found = boxes(read(tmp_path)[0])
    assert found[0] == BOX
    assert all(0 <= x1 < x2 <= 40 and 0 <= y1 < y2 <= 20 for x1, y1, x2, y2 in found)


@pytest.mark.parametrize(("missing", "present"), [("train", "val"), ("val", "train")])
def test_a_label_without_its_photo_takes_none_from_another_split(tmp_path, missing, present):
    yolo_image(tmp_path, split=present)
    write(tmp_path / missing / "labels/a.txt", "0 .1 .1 .1 .1")
    dataset, problems = read(tmp_path)
    assert (boxes(dataset), problems.kind.tolist()) == ([BOX], ["missing_image"])


def test_pose_rows_and_names_beside_the_labels_folder(tmp_path):
    write(tmp_path / "data.yaml", "names: [cat, dog]\nkpt_shape: [2, 2]")
    yolo_image(tmp_path, f"{ROW} .1 .1 .9 .9")
    dataset, _ = read(tmp_path / "labels")
    assert (boxes(dataset), dataset.instances.class_name[0], dataset.has_masks) == ([BOX], "dog", False)


def test_a_mapping_named_labels_is_no_list_of_names(tmp_path):
    yolo_image(tmp_path)
    write(tmp_path / "labels.csv", "img,label\na.jpg,a.txt")
    assert read(tmp_path)[0].classes == ["1"]
