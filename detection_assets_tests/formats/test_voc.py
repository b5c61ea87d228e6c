import pytest

from detection_assets_tests.support import boxes, picture, read, voc_image, voc_object, write

PART = "<part><name>hand</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"


@pytest.mark.parametrize(
    ("objects", "box", "kinds"),
    [
        (voc_object(box=(1, 1, 200, 50)), [0, 0, 200, 50], []),
        (voc_object(box=(0, 0, 5, 5)), [0, 0, 5, 5], []),
        (voc_object(box=(3, 45.7, 9, 48)), [2, 44.7, 9, 48], []),
        (voc_object(box=(3, "45,7", " 9\n", 48)), [2, 44.7, 9, 48], []),
        (voc_object(extra=PART), [0, 0, 10, 10], []),
        (voc_object().replace("</object>", PART + "</object>"), [0, 0, 10, 10], []),
        (voc_object(box=(190, 1, 230, 10)), [189, 0, 200, 10], ["clipped_box"]),
        (voc_object(box=(10, 10, 1, 1)), [0, 0, 10, 10], ["swapped_corners"]),
        (voc_object() * 2, [0, 0, 10, 10], ["repeated_object"]),
        (voc_object() + voc_object(box=(5, 5, 5, 5)), [0, 0, 10, 10], ["empty_box"]),
        (voc_object() + voc_object(box=(300, 5, 310, 9)), [0, 0, 10, 10], ["empty_box"]),
        (voc_object() + voc_object(box=("nan", 1, "", 2)), [0, 0, 10, 10], ["bad_object"]),
    ],
)
def test_boxes(tmp_path, objects, box, kinds):
    voc_image(tmp_path, "a", objects, size=(200, 50))
    dataset, problems = read(tmp_path)
    assert boxes(dataset) == [box]
    assert problems.kind.tolist() == kinds


def test_a_missing_size_is_the_images(tmp_path):
    voc_image(tmp_path, "a", declared=(0, 0))
    dataset, problems = read(tmp_path)
    assert dataset.images[["width", "height"]].to_numpy().tolist() == [[40, 20]]
    assert problems.kind.tolist() == ["missing_size"]


@pytest.mark.parametrize(
    ("rule", "expected"), [("set_aside", []), ("rescale", [[0, 0, 20, 5]]), ("ignore", [[0, 0, 10, 10]])]
)
def test_a_wrong_size_is_reported_with_both(tmp_path, rule, expected):
    voc_image(tmp_path, "a", size=(200, 50), declared=(100, 100))
    dataset, problems = read(tmp_path, size_mismatch=rule)
    assert boxes(dataset) == expected
    assert "100×100, but upright it is 200×50" in problems.message[0]


def test_difficult_and_numeric_names(tmp_path):
    voc_image(tmp_path, "a", voc_object("10") + voc_object("9", extra="<difficult>1</difficult>"))
    dataset, _ = read(tmp_path)
    assert dataset.instances[["class_name", "is_difficult"]].to_numpy().tolist() == [["10", False], ["9", True]]
    assert dataset.classes == ["9", "10"]


@pytest.mark.parametrize("filename", ["b.png", "a", "nothing.jpg", "../../a.png"])
def test_the_xml_files_stem_beats_its_filename(tmp_path, filename):
    voc_image(tmp_path, "a", head=f"<filename>{filename}</filename>")
    voc_image(tmp_path, "b", "")
    dataset, problems = read(tmp_path)
    assert dataset.objects_with_images().path.tolist() == [str(tmp_path / "JPEGImages/a.png")]
    assert problems.empty


def test_spellings_merge_and_typos_are_reported(tmp_path):
    names = ["person"] * 50 + ["personddd", "Person "]
    voc_image(tmp_path, "a", "".join(voc_object(name, (1, 1, 2 + x, 9)) for x, name in enumerate(names)), size=(60, 20))
    dataset, problems = read(tmp_path)
    assert dataset.instances.class_name.value_counts().to_dict() == {"person": 51, "personddd": 1}
    assert dict(zip(problems.kind, problems.line, strict=True)) == {"class_spelling": 52, "look_alike_class": 51}
    assert read(tmp_path, rename_classes={"personddd": "person"})[0].classes == ["person"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid XML"),
        ("<annotation><object>", "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "entities"),
        ("<html/>", "its root is <html>"),
        (f"<annotation><objects>{voc_object()}</objects></annotation>", "directly under"),
        (b"<annotation>" + b" " * (33 << 20) + b"</annotation>", "limit of 32 MiB"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_sets_its_image_aside(tmp_path, text, cause):
    voc_image(tmp_path, "good")
    write(voc_image(tmp_path, "bad"), text)
    dataset, problems = read(tmp_path, missing_labels="background")
    assert dataset.images.image_id.tolist() == ["good"]
    assert problems.file[0].endswith("bad.xml")
    assert cause in problems.message[0]


@pytest.mark.parametrize(
    "saved", [lambda xml: xml.encode("utf-16"), lambda xml: "\ufeff" + xml, lambda xml: "\r\n" + xml, str.upper]
)
def test_saved_variations(tmp_path, saved):
    file = voc_image(tmp_path, "a")
    write(file, saved(file.read_text()))
    assert boxes(read(tmp_path)[0]) == [[0, 0, 10, 10]]


def test_split_folders_with_equal_stems(tmp_path):
    xml = voc_image(tmp_path / "source", "a").read_text()
    for split in ("train", "valid"):
        picture(tmp_path / "d" / split / "0.jpg")
        write(tmp_path / "d" / split / "0.xml", xml)
    images = read(tmp_path / "d")[0].images
    assert images[["image_id", "split"]].to_numpy().tolist() == [["train/0", "train"], ["valid/0", "val"]]
    assert images.path[1].endswith("valid/0.jpg")


def test_a_stale_filename_takes_no_other_files_photo(tmp_path):
    voc_image(tmp_path, "a", head="<filename>b.png</filename>")
    voc_image(tmp_path, "b", voc_object("dog"))
    (tmp_path / "JPEGImages/a.png").unlink()
    assert read(tmp_path)[0].instances.class_name.tolist() == ["dog"]


def test_the_annotations_folder_alone_still_has_its_splits(tmp_path):
    for split in ("test", "train"):
        voc_image(tmp_path, split[:2])
        write(tmp_path / f"ImageSets/Main/{split}.txt", split[:2])
    assert read(tmp_path / "Annotations")[0].images.split.tolist() == ["test", "train"]
