import pytest
from ruamel.yaml import YAML

from detection_assets.errors import UserError
from detection_assets.formats.registry import write_dataset
from detection_assets_tests.exports import (
    BOLT,
    COUNT,
    NUT,
    WASHER,
    coco_set,
    objects,
    photo,
    segmentation,
    split_counts,
    xywh,
    yolo_row,
    yolo_set,
)
from detection_assets_tests.support import read, write

PHOTOS = ["day/cam0/a", "day/cam1/b", "dusk/c", "night/cam0/d"]


@pytest.mark.parametrize("line_end", ["\n", "\r"])
@pytest.mark.parametrize(
    "config",
    [
        "train: [images/day, images/dusk]\nval: images/night",
        "path: /home/other/set\ntrain:\n  - ../images/day\n  - images\\dusk\nval: images/night/",
        "train: autosplit_train.txt\nval: autosplit_val.txt",
        "train: [images/day, images/dusk]\nval: images/night\ntest: images/night",
    ],
)
def test_the_splits_are_those_that_the_yaml_gives(tmp_path, config, line_end):
    yolo_set(tmp_path, PHOTOS)
    for split, names in (("train", PHOTOS[:3]), ("val", PHOTOS[3:])):
        write(tmp_path / f"autosplit_{split}.txt", "".join(f"./images/{name}.png{line_end}" for name in names))
    write(tmp_path / "data.yaml", f"{config}\nnames: [nut]\n".replace("\n", line_end))
    dataset, problems = read(tmp_path)
    assert dataset.images.split.tolist() == ["train", "train", "train", "val"]
    assert objects(dataset) == [("nut", NUT)] * 4
    assert problems.empty


def test_val_that_repeats_train_is_dealt_afresh(tmp_path):
    yolo_set(tmp_path, ["train2017/a", "train2017/b"])
    write(tmp_path / "data.yaml", "train: images/train2017\nval: images/train2017\nnames: [nut]\n")
    dataset, problems = read(tmp_path)
    assert split_counts(dataset) == {}
    assert problems.message.tolist() == ["train and val list the same 2 photos, so val is dealt from them afresh"]


def test_the_yamls_path_chooses_between_versions_and_it_needs_no_names(tmp_path):
    for version, box in (("v1", NUT), ("v2", BOLT)):
        yolo_set(tmp_path / version, ["day/a", "night/b"], yolo_row(0, box))
    write(tmp_path / "data.yaml", "path: v2\ntrain: images/day\nval: images/night\nnc: 1\n")
    dataset, _ = read(tmp_path)
    assert objects(dataset) == [("0", BOLT)] * 2
    assert dataset.images.split.tolist() == ["train", "val"]


def test_one_splits_labels_find_their_photos_and_names(tmp_path):
    yolo_set(tmp_path, ["train/a", "val/b"])
    write(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [nut]\n")
    assert read(tmp_path / "labels/val")[0].instances[["image_id", "class_name"]].to_numpy().tolist() == [["b", "nut"]]


def test_a_small_quadrilateral_is_a_polygon(tmp_path):
    yolo_set(tmp_path, ["a"], "0 0.42 0.55 0.6 0.56 0.61 0.66 0.41 0.65\n")
    assert read(tmp_path)[0].has_masks


def test_names_stay_text(tmp_path):
    yolo_set(tmp_path, ["a"], "".join(yolo_row(number, NUT) for number in range(5)))
    write(tmp_path / "data.yaml", "names: [007, 1.10, null, true, no]\n")
    assert read(tmp_path)[0].instances.class_name.tolist() == ["007", "1.10", "null", "true", "no"]


def test_a_text_file_with_a_photo_of_its_stem_is_its_labels(tmp_path):
    yolo_set(tmp_path, ["test", "labels", "train", "classes", "a"])
    assert objects(read(tmp_path)[0]) == [("0", NUT)] * 5


@pytest.mark.parametrize("keypoints", [" 0.6 0.7 2 0.7 0.9 2", " 0.6 0.7 0.7 0.9", " 0.6 0.7 1 0 0 0 0.7 0.9 2"])
def test_keypoints_are_never_a_polygon(tmp_path, keypoints):
    yolo_set(tmp_path, range(COUNT), yolo_row(0, WASHER, keypoints))
    dataset, problems = read(tmp_path)
    assert objects(dataset) == [("0", WASHER)] * COUNT
    assert not dataset.has_masks
    assert problems.kind.tolist() == ["pose_rows"]


def test_rows_that_could_be_either_stop_and_the_yaml_decides(tmp_path):
    yolo_set(tmp_path, ["a"], yolo_row(0, NUT, " 0.2 0.4 0.3 0.6"))
    with pytest.raises(UserError, match=r"a\.txt could be polygons, or boxes with keypoints.*`kpt_shape`"):
        read(tmp_path)
    write(tmp_path / "data.yaml", "names: [nut]\n")
    assert read(tmp_path)[0].has_masks
    write(tmp_path / "data.yaml", "names: [nut]\nkpt_shape: [2, 2]\n")
    assert objects(read(tmp_path)[0]) == [("nut", NUT)]


def test_two_videos_with_the_same_frame_names_are_one_dataset(tmp_path):
    for video, box in (("a", NUT), ("b", BOLT)):
        photo(tmp_path / "obj_train_data" / video, "frame_0.png")
        write(tmp_path / "obj_train_data" / video / "frame_0.txt", yolo_row(0, box))
    write(tmp_path / "obj.names", "nut\n")
    write(tmp_path / "train.txt", "data/obj_train_data/a/frame_0.png\ndata/obj_train_data/b/frame_0.png\n")
    dataset, problems = read(tmp_path)
    assert dataset.instances.image_id.tolist() == ["a/frame_0", "b/frame_0"]
    assert objects(dataset) == [("nut", NUT), ("nut", BOLT)]
    assert problems.empty


def test_each_label_file_is_read_by_the_nearest_class_list(tmp_path):
    for folder, names in (("monday", "nut\nbolt\n"), ("tuesday", "bolt\nnut\n")):
        photo(tmp_path / folder, f"{folder}.png")
        write(tmp_path / folder / f"{folder}.txt", yolo_row(0, NUT))
        write(tmp_path / folder / "classes.txt", names)
    assert objects(read(tmp_path)[0]) == [("nut", NUT), ("bolt", NUT)]


def test_what_is_written_has_a_val_and_mixes_no_boxes_with_polygons(tmp_path):
    def annotations(number):
        return [{"segmentation": segmentation(NUT)}, *[{"bbox": xywh(BOLT)}] * (number == 0)]

    notes = write_dataset(read(coco_set(tmp_path / "in", annotations))[0], tmp_path / "out", "yolo")
    fields = [
        [len(row.split()) for row in (tmp_path / f"out/labels/p{n}.txt").read_text().splitlines()] for n in (0, 1)
    ]
    assert fields == [[5, 5], [9]]
    assert "1 objects beside bare boxes lose their masks" in notes[0]
    assert YAML().load(tmp_path / "out/data.yaml") == {
        "train": "images",
        "val": "images",
        "names": {0: "nut", 1: "bolt"},
    }
