import json

import numpy as np
import pytest

from detection_assets.errors import UserError
from detection_assets_tests.support import boxes, command, picture, pixels, read, write

MASK = [[0, 1, 0], [1, 0, 0]]


def read_csv(folder, text, names=("a.jpg",), size=(3, 2), **settings):
    for name in names:
        picture(folder / "images" / name, size)
    write(folder / "labels.csv", text)
    return read(folder, **settings)


@pytest.mark.parametrize(
    ("text", "image_id", "class_name"),
    [
        ("ImageId,EncodedPixels,Height,Width,ClassId,AttributesIds\na,2 2,2,3,7,", "a", "7"),
        ("ImageId,EncodedPixels\na.jpg,2 2", "a.jpg", "object"),
        ("ImageId_ClassId,EncodedPixels\na.jpg_1,\na.jpg_3,2 2", "a.jpg", "3"),
        ("id,annotation,width,height,cell_type\na,2 2,3,2,astro", "a", "astro"),
        ("id,rle_mask\na,2 2", "a", "object"),
        ("IMAGEID,encodedpixels\na,2 2", "a", "object"),
        ("\ufeffImageId;EncodedPixels\r\n\r\n;\r\n a ; 2 2 \r\n", "a", "object"),
        ('"ImageId"\t"EncodedPixels"\r"a"\t"2 2"\r', "a", "object"),
        ("My labels\n\nImageId;EncodedPixels\na;2 2", "a", "object"),
        (",ImageId,EncodedPixels,Height,Width,ClassId\n0,a,2 2,2.0,3.0,7.0", "a", "7"),
    ],
)
def test_every_dialect_gives_the_same_mask(tmp_path, text, image_id, class_name):
    dataset, problems = read_csv(tmp_path, text)
    [row] = dataset.instances.itertuples()
    assert (row.image_id, row.class_name, row.area) == (image_id, class_name, 2)
    assert pixels(row.rle, 2, 3).tolist() == MASK
    assert problems.empty


def test_ids_stay_text(tmp_path):
    dataset, _ = read_csv(tmp_path, "id,rle_mask\n0007,1 1\n1e5,1 1\nNA,1 1", ["0007.png", "1e5.png", "NA.png"])
    assert dataset.images.image_id.tolist() == ["0007", "1e5", "NA"]


@pytest.mark.parametrize(
    ("rows", "known"),
    [
        ("ClassId\na,1 1,10_3_20\na,2 1,10", [True, False]),
        ('ClassId,AttributesIds\na,1 1,10,"3,20"\na,2 1,10,', [True, True]),
    ],
)
def test_attributes_by_name(tmp_path, rows, known):
    names = {
        "categories": [{"id": 10, "name": "dress"}],
        "attributes": [{"id": 3, "name": "floral"}, {"id": 20, "name": "long"}],
    }
    write(tmp_path / "label_descriptions.json", json.dumps(names))
    dataset, _ = read_csv(tmp_path, "ImageId,EncodedPixels," + rows)
    assert dataset.instances.attributes.map(list).tolist() == [["floral", "long"], []]
    assert dataset.instances.attributes_known.tolist() == known
    assert (dataset.class_ids, dataset.attribute_ids) == ({"dress": 10}, {"floral": 3, "long": 20})


@pytest.mark.parametrize("row", ["a.jpg,", "a.jpg,-1", "a.jpg, -1", "a.jpg"])
def test_an_image_without_objects(tmp_path, row):
    dataset, problems = read_csv(tmp_path, f"ImageId,EncodedPixels\n{row}")
    assert (len(dataset.images), len(dataset.instances), len(problems)) == (1, 0, 0)


def test_bad_rows_are_reported_by_line_and_never_leave_background(tmp_path):
    dataset, problems = read_csv(
        tmp_path, "ImageId,EncodedPixels\na,6 1\n\na,6 2\na,0 1\nb,1 2 3\na,1,1", ["a.jpg", "b.jpg"]
    )
    assert boxes(dataset) == [[2, 1, 3, 2]]
    assert dataset.images.image_id.tolist() == ["a"]
    assert sorted(zip(problems.line, problems.kind, strict=True)) == [
        (4, "bad_mask"),
        (5, "bad_mask"),
        (6, "bad_mask"),
        (6, "no_usable_labels"),
        (7, "bad_row"),
    ]


def test_a_cell_of_several_megabytes(tmp_path):
    runs = " ".join(f"{start} 1" for start in range(1, 1_000_000, 2))
    assert read_csv(tmp_path, f"id,rle_mask\na,{runs}", size=(1000, 1000))[0].instances.area.tolist() == [500_000]


def test_a_declared_size_past_the_limit_allocates_nothing(tmp_path):
    dataset, problems = read_csv(
        tmp_path, "ImageId,EncodedPixels,Height,Width\na,1 1,1000000,1000000", size_mismatch="rescale"
    )
    assert dataset.images.empty
    assert problems.kind.tolist() == ["too_many_pixels"]


def test_too_many_objects_in_an_image(tmp_path):
    assert read_csv(tmp_path, "id,rle_mask\n" + "a,1 1\n" * 10_001)[1].kind.tolist() == ["too_many_objects"]


def test_masks_are_rescaled_when_asked(tmp_path):
    dataset, _ = read_csv(tmp_path, "id,rle_mask,height,width\na,2 2,2,3", size=(6, 4), size_mismatch="rescale")
    assert (pixels(dataset.instances.rle[0], 4, 6) == np.kron(MASK, np.ones((2, 2)))).all()


def test_row_major_by_setting(tmp_path):
    assert boxes(read_csv(tmp_path, "id,rle_mask\na,2 2", rle_order="row")[0]) == [[1, 0, 3, 1]]


def test_plainly_row_major_masks_are_read_so_and_add_says_it(tmp_path):
    runs = " ".join(f"{row * 70 + 11} 8" for row in range(5, 25))
    dataset, _ = read_csv(tmp_path / "d", f"id,annotation,width,height,cell_type\na,{runs},70,52,astro", size=(70, 52))
    assert boxes(dataset) == [[10, 5, 18, 25]]
    command("init")
    assert "plainly not column-major" in command("add", "d").stdout
    assert "rle_order: row" in (tmp_path / "detection.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "settings", "images"),
    [
        ("ImageId,EncodedPixels\na.jpg,1 1", {}, 1),
        ("ImageId,EncodedPixels\na.jpg,1 1", {"missing_labels": "background"}, 2),
        ("ImageId,ClassId,EncodedPixels\na.jpg,3,1 1", {}, 2),
        ("ImageId,ClassId,EncodedPixels\na.jpg,3,1 1", {"missing_labels": "set_aside"}, 1),
    ],
)
def test_an_image_with_no_row_is_background_only_in_severstal_or_when_asked(tmp_path, text, settings, images):
    picture(tmp_path / "test/c.jpg")
    write(tmp_path / "sample_submission.csv", "ImageId,EncodedPixels\nc.jpg,1 1")
    dataset, problems = read_csv(tmp_path, text, ["a.jpg", "b.jpg"], **settings)
    assert len(dataset.images) == images
    assert sorted(problems.kind) == ["unlabelled_folder"] + ["unlabelled_image"] * (2 - images)


def test_a_path_out_of_the_dataset_is_never_opened(tmp_path):
    outside = picture(tmp_path / "secret.jpg", (3, 2))
    dataset, problems = read_csv(tmp_path / "d", f"id,rle_mask\na,1 1\n../secret.jpg,1 1\n{outside},1 1")
    assert dataset.images.image_id.tolist() == ["a"]
    assert problems.kind.tolist() == ["missing_image"] * 2


def test_other_encodings_get_a_message(tmp_path):
    with pytest.raises(UserError, match=r"labels\.csv cannot be read: it is not UTF-8"):
        read_csv(tmp_path, "ImageId,EncodedPixels\na,1 1".encode("utf-16"))


def test_a_test_list_without_masks_is_unlabelled(tmp_path):
    for split, runs in (("train", "1 1"), ("test", "")):
        picture(tmp_path / split / f"{split[:2]}.jpg")
        write(tmp_path / f"{split}.csv", f"id,rle_mask\n{split[:2]},{runs}")
    dataset, problems = read(tmp_path)
    assert dataset.images.image_id.tolist() == ["tr"]
    assert "unlabelled_folder" in set(problems.kind)
