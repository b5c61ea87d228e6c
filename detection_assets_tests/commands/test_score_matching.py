"""How `score` matches predictions with labels. Every prediction of an object here is exact."""

import json

import pytest

from detection_assets.commands.scoring import Reading, Wanted, score
from detection_assets.errors import UserError
from detection_assets_tests.exports import BOLT, COUNT, NUT, coco_set, photo, write_json, xywh, yolo_row, yolo_set
from detection_assets_tests.support import write


@pytest.fixture
def ap(tmp_path, capsys):
    def measured(predictions="found", names=None, first_class=None, **options):
        reading = Reading(
            names and write(tmp_path / "names.txt", names), first_class, "last", skip_unknown=False, split=None
        )
        wanted = Wanted([], ["coco_box_ap"], against=None, report=None, as_json=True)
        score(tmp_path / "labels", options, tmp_path / predictions, reading, wanted)
        return pytest.approx(json.loads(capsys.readouterr().out)[0]["value"])

    return measured


def own_box(number):
    return (number * 8, 10, number * 8 + 8, 40)


def test_a_name_is_never_taken_for_an_id_nor_the_reverse(tmp_path, ap):
    names = [f"{(number + 5) % COUNT + 1}.png" for number in range(COUNT)]  # every stem is another photo's id
    coco_set(tmp_path / "labels", lambda number: [{"bbox": xywh(own_box(number))}], names=names)
    for number, name in enumerate(names):
        write(tmp_path / "found" / name.replace(".png", ".txt"), yolo_row(0, own_box(number), " 0.9"))
    results = [{"image_id": n + 1, "category_id": 1, "bbox": xywh(own_box(n)), "score": 0.9} for n in range(COUNT)]
    write_json(tmp_path / "found.json", results)
    assert ap(names="nut\n") == 1
    assert ap("found.json") == 1


def test_yolo_classes_count_from_0_past_roboflows_parent_category(tmp_path, ap):
    categories = [{"id": 0, "name": "parts", "supercategory": "none"}]
    categories += [{"id": key, "name": name, "supercategory": "parts"} for key, name in ((1, "nut"), (2, "bolt"))]
    coco_set(tmp_path / "labels", [{"bbox": xywh(NUT)}, {"bbox": xywh(BOLT), "category_id": 2}], categories=categories)
    for number in range(COUNT):
        write(tmp_path / f"found/p{number}.txt", yolo_row(0, NUT, " 0.9") + yolo_row(1, BOLT, " 0.9"))
    assert ap() == 1


def test_class_numbers_with_two_meanings_need_names(tmp_path, ap):
    coco_set(tmp_path / "labels", [{"bbox": xywh(BOLT), "category_id": 2}], names=["a.png"])
    write(tmp_path / "found/a.txt", yolo_row(1, BOLT, " 0.9"))
    with pytest.raises(UserError, match=r"could be the labels' ids, or count their classes from 0.*`--names`"):
        ap()
    assert ap(names="nut\nbolt\n") == 1


def test_a_photo_without_a_yolo_file_is_background(tmp_path, ap):
    yolo_set(tmp_path / "labels", ["a"])
    photo(tmp_path / "labels/images", "b.png")
    write(tmp_path / "found/a.txt", yolo_row(0, NUT, " 0.8"))
    write(tmp_path / "found/b.txt", yolo_row(0, NUT, " 0.9"))
    assert ap() == 0.5


def test_an_ignored_object_is_scored_as_pycocotools_scores_it(tmp_path, ap):
    coco_set(tmp_path / "labels", [{"bbox": xywh(NUT)}, {"bbox": xywh(BOLT), "ignore": 1}], names=["a.png"])
    write(tmp_path / "found/a.txt", yolo_row(0, NUT, " 0.9"))
    assert ap() == 51 / 101


def test_fractions_without_their_photos_are_never_scored_as_pixels(tmp_path, ap):
    write(tmp_path / "labels/a.txt", yolo_row(0, NUT))
    write_json(tmp_path / "found.json", [{"image_id": "a", "category_id": 0, "bbox": xywh(NUT), "score": 0.9}])
    with pytest.raises(UserError, match="pass `--images`"):
        ap("found.json")
    assert ap("found.json", images=photo(tmp_path / "photos").parent) == 1


def test_ultralytics_json_counts_classes_from_1_and_drops_a_names_zeros(tmp_path, ap):
    yolo_set(tmp_path / "labels", ["000042"], yolo_row(0, NUT) + yolo_row(1, BOLT))
    results = [
        {"image_id": 42, "category_id": key, "bbox": xywh(box), "score": 0.9} for key, box in ((1, NUT), (2, BOLT))
    ]
    write_json(tmp_path / "found.json", results)
    write(tmp_path / "labels/data.yaml", "names: [nut, bolt]\n")
    assert ap("found.json") == 1
    write(tmp_path / "labels/data.yaml", "names: [nut, bolt, washer]\n")
    with pytest.raises(UserError, match=r"or count their classes from 1.*`--first-class`"):
        ap("found.json")
    assert ap("found.json", first_class=1) == 1


def test_an_unused_background_category_takes_no_place(tmp_path, ap):
    categories = [{"id": 0, "name": "_background_"}, {"id": 1, "name": "nut"}]
    coco_set(tmp_path / "labels", [{"bbox": xywh(NUT)}], names=["a.png"], categories=categories)
    write(tmp_path / "found/a.txt", yolo_row(0, NUT, " 0.9"))
    assert ap() == 1


def test_a_listed_folder_of_negatives_is_background(tmp_path, ap):
    yolo_set(tmp_path / "labels", ["val/a"])
    photo(tmp_path / "labels/images/negatives", "b.png")
    write(tmp_path / "labels/data.yaml", "val: [images/val, images/negatives]\nnames: [nut]\n")
    write(tmp_path / "found/a.txt", yolo_row(0, NUT, " 0.8"))
    write(tmp_path / "found/b.txt", yolo_row(0, NUT, " 0.9"))
    assert ap() == 0.5


@pytest.mark.parametrize(("bbox", "message"), [([0.6, 0.1, 0.25, 0.3], "are fractions"), (BOLT, "are these corners")])
def test_predictions_in_another_convention_are_refused(tmp_path, ap, bbox, message):
    coco_set(tmp_path / "labels", [{"bbox": xywh(BOLT)}])
    results = [{"image_id": number + 1, "category_id": 1, "bbox": bbox, "score": 0.9} for number in range(COUNT)]
    write_json(tmp_path / "found.json", results)
    with pytest.raises(UserError, match=message):
        ap("found.json")
