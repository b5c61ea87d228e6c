import pytest

from detection_assets.errors import UserError
from detection_assets_tests.exports import NUT, objects, painted, photo, save, yolo_set
from detection_assets_tests.support import read, write


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("labels/a.txt", "Car 0.00 0 -1.5 10 20 40 44 1.6 1.6 3.2 2.4 1.7 9.5 -1.6\n", "KITTI text"),
        ("labels/a.txt", "10 20 40 20 40 44 10 44 plane 0\n", "DOTA text"),
        ("annotations/a.txt", "10,20,30,24,1,4,0,0\n", "VisDrone text"),
        ("gt/gt.txt", "1,1,10,20,30,24,1,1,1.0\n", "MOT text"),
        ("labels.csv", "a.png,10,20,40,44,nut\n", "RetinaNet's CSV"),
        ("ann/a.png.json", '{"objects": [{"classTitle": "nut"}]}', "Supervisely JSON"),
        ("a.json", '[{"image": "a.png", "annotations": [{"label": "nut", "coordinates": {}}]}]', "Create ML JSON"),
        ("annotations.xml", '<annotations><version>1.1</version><track id="0"/></annotations>', "CVAT XML for video"),
        ("train.tfrecord", "\0", "TFRecord"),
    ],
)
def test_a_known_format_that_is_not_read_is_named(tmp_path, file, text, name):
    photo(tmp_path / "data/images")
    write(tmp_path / "data" / file, text)
    with pytest.raises(UserError, match=f"{file} looks like {name}. That format is not read"):
        read(tmp_path / "data")


def test_masks_whose_values_have_meanings_of_their_own_are_refused_unless_asked_for(tmp_path):
    photo(tmp_path / "image_2", "000030_10.png")
    save(painted({NUT: 26}), tmp_path / "instance/000030_10.png")
    with pytest.raises(UserError, match="looks like KITTI segmentation"):
        read(tmp_path)
    assert objects(read(tmp_path, format="png_masks")[0]) == [("object", NUT)]


def test_photos_and_videos_that_are_not_read_are_reported(tmp_path):
    yolo_set(tmp_path, ["a"])
    for name in ("b.gif", "c.GIF", "d.mp4"):
        write(tmp_path / "images" / name, "")
    dataset, problems = read(tmp_path)
    assert objects(dataset) == [("0", NUT)]
    assert problems.message.tolist() == [
        "GIF is not read, so 2 such files are skipped",
        "MP4 is not read, so 1 such files are skipped",
    ]


def test_detections_that_lie_in_a_dataset_are_not_its_labels(tmp_path):
    yolo_set(tmp_path, ["a"])
    write(tmp_path / "found.csv", "path,class_name,score,x1,y1,x2,y2\na.png,bolt,0.9,1,2,3,4\n")
    assert objects(read(tmp_path)[0]) == [("0", NUT)]
    assert objects(read(tmp_path / "found.csv")[0]) == [("bolt", (1, 2, 3, 4))]
