import pytest

from detection_assets.errors import UserError
from detection_assets_tests.exports import HEIGHT, NUT, WIDTH, coco_set, photo, xywh
from detection_assets_tests.support import read, run_data, write, write_project

CLASSES = [{"id": number + 1, "name": f"car {number}"} for number in range(60)]


def spread(number):
    return [{"bbox": [place * 18, 5, 10, 10], "category_id": number * 5 + place + 1} for place in range(5)]


@pytest.mark.parametrize(
    ("oddity", "annotations", "message"),
    [
        ("tiny_objects", [{"bbox": [10, 20, 0.3, 0.3]}], "12 of 12 objects are smaller than a pixel"),
        ("whole_images", [{"bbox": [0, 0, WIDTH, HEIGHT]}], "12 of 12 objects fill their images"),
        ("stacked_objects", [{"bbox": [16, 16, 32 + n / 10, 32]} for n in range(9)], "108 of 108 objects lie on top"),
        ("class_per_object", spread, "60 objects have 60 classes"),
    ],
)
def test_absurd_labels_stop_until_they_are_accepted(tmp_path, oddity, annotations, message):
    labels = coco_set(tmp_path / "data", annotations, categories=CLASSES)
    with pytest.raises(UserError, match=f"{message}.*`plausible: {oddity}`"):
        read(labels)
    [finding] = run_data(write_project(tmp_path, path="data"))["audit"].facts.blocking
    assert finding.name == "plausible"
    assert message in finding.summary
    assert not run_data(write_project(tmp_path, path="data", plausible=oddity))["audit"].facts.blocking


def test_a_file_that_gives_no_object_stops(tmp_path):
    header = "image_name,BoxesString\n"
    for number in range(11):
        photo(tmp_path / "images", f"p{number}.png")
    write(tmp_path / "train.csv", header + "p10,10 20 40 44\n")
    write(tmp_path / "val.csv", header + "".join(f"p{number},\n" for number in range(10)))
    with pytest.raises(UserError, match=r"val\.csv lists 10 images, but gives no object"):
        read(tmp_path)


def test_a_few_odd_objects_are_no_cause_to_stop(tmp_path):
    odd = [{"bbox": [0, 0, WIDTH, HEIGHT]}, {"bbox": [5, 5, 0.5, 0.5]}]
    assert len(read(coco_set(tmp_path, [{"bbox": xywh(NUT)}, *odd]))[0].instances) == 36
