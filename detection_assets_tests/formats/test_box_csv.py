import csv
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detection_assets.errors import UserError
from detection_assets_tests.exports import BOLT, NUT, RESAVED, any_objects, objects, photo, split_counts
from detection_assets_tests.support import read, voc_image, write

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
TENSORFLOW = HEADER + "a.png,96,64,nut,10,20,40,44\n"
SPREADSHEET = {
    "semicolons": lambda text: text.replace(",", ";").replace("40", "40,0"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", ", "),
    "capitals": lambda text: text.replace(HEADER, HEADER.upper()),
    "sep line": lambda text: "sep=,\n" + text,
    "title": lambda text: "Nuts of March,,,,,,,\n" + text,
    "index": lambda text: "," + text.replace("a.png", "0,a.png"),
    "joined": lambda text: text + HEADER,
}


def read_csv(folder, text, name="labels.csv"):
    photo(folder / "images")
    write(folder / name, text)
    return read(folder)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TENSORFLOW, [("nut", NUT)]),
        ('"image","xmin","ymin","xmax","ymax","label"\n"a.png",10,20,40,44,"nut"\n', [("nut", NUT)]),
        ("label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\nnut,10,20,30,24,a.png\n", [("nut", NUT)]),
        ('image_id,width,height,bbox,source\na,96,64,"[10.0, 20.0, 30.0, 24.0]",usask_1\n', [("object", NUT)]),
        ("image_name,BoxesString,domain\na,10 20 40 44;60 8 84 28,0\n", [("object", NUT), ("object", BOLT)]),
        ("image_name,BoxesString,domain\na,no_box,0\n", []),
        ("Image_ID,class,xmin,ymin,width,height\na,nut,10,20,30,24\n", [("nut", NUT)]),
        ("image,name,xmin,ymin,xmax,ymax,width,height\na,nut,10,20,40,44,30,24\n", [("nut", NUT)]),
        ("image_id,label_name,xmin,ymin,xmax,ymax\na,nut,10,20,40,44\n", [("nut", NUT)]),
    ],
    ids=[
        "TensorFlow",
        "VoTT",
        "Make Sense",
        "Global Wheat 2020",
        "Global Wheat 2021",
        "no box",
        "a size",
        "the box's size",
        "pixels",
    ],
)
def test_dialects(tmp_path, text, expected):
    dataset, problems = read_csv(tmp_path, text)
    assert objects(dataset) == expected
    assert len(dataset.images) == 1
    assert problems.empty


def test_open_images(tmp_path):
    write(tmp_path / "class-descriptions-boxable.csv", "/m/01,Nut\n/m/02,Bolt\n")
    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf\n"
    rows = "a,xclick,/m/02,1,0.25,0.5,0.125,0.75,0,0\na,xclick,/m/02,1,0.5,1,0,0.5,0,1\n"
    dataset, _ = read_csv(tmp_path, header + rows, "validation-annotations-bbox.csv")
    assert objects(dataset) == [("Bolt", (24, 8, 48, 48)), ("Bolt", (48, 0, 96, 32))]
    assert dataset.instances.is_crowd.tolist() == [False, True]


def test_an_unknown_heading_never_merges_the_classes(tmp_path):
    with pytest.raises(UserError, match=r"no `class` column.*`class_attribute`, out of Species"):
        read_csv(tmp_path, TENSORFLOW.replace("class", "Species"))
    assert objects(read(tmp_path, class_attribute="species")[0]) == [("nut", NUT)]
    assert objects(read(tmp_path, class_attribute="none")[0]) == [("object", NUT)]


def test_a_split_column_tells_namesakes_apart(tmp_path):
    for split in ("train", "test"):
        photo(tmp_path / split)
    write(tmp_path / "labels.csv", "image,x1,y1,x2,y2,subset\na.png,10,20,40,44,test\na.png,60,8,84,28,train\n")
    rows = read(tmp_path)[0].objects_with_images()
    assert [(Path(row.path).parent.name, row.x1) for row in rows.itertuples()] == [("test", 10), ("train", 60)]


def test_beside_the_xml_that_it_was_made_from_the_xml_is_read(tmp_path):
    voc_image(tmp_path, "a")
    write(tmp_path / "labels.csv", TENSORFLOW)
    assert objects(read(tmp_path)[0]) == [("cat", (0, 0, 10, 10))]


def test_a_file_a_split(tmp_path):
    photo(tmp_path / "images", "b.png")
    write(tmp_path / "test_labels.csv", TENSORFLOW.replace("a.png", "b.png"))
    assert split_counts(read_csv(tmp_path, TENSORFLOW, "train_labels.csv")[0]) == {"train": 1, "test": 1}


@pytest.mark.parametrize("row", ["a.png,96,64,nut,10,20,40", "a.png,96,64,nut,1,2,x,4", "a.png,96,64,nut,1,5,2,3,4"])
def test_a_bad_row_is_reported_by_its_line(tmp_path, row):
    dataset, problems = read_csv(tmp_path, TENSORFLOW + row)
    assert objects(dataset) == [("nut", NUT)]
    assert problems[["line", "kind"]].to_numpy().tolist() == [[3, "bad_row"]]


@pytest.mark.parametrize("change", RESAVED | SPREADSHEET)
def test_a_resaved_file_gives_the_same(tmp_path, change):
    dataset, problems = read_csv(tmp_path, (RESAVED | SPREADSHEET)[change](TENSORFLOW))
    assert objects(dataset) == [("nut", NUT)]
    assert problems.empty


@given(any_objects, st.sampled_from(",;\t"), st.permutations(range(6)))
def test_any_boxes_are_read_in_any_order_of_columns(drawn, separator, order):
    rows = [["filename", "class", "xmin", "ymin", "xmax", "ymax"], *(["a.png", name, *box] for name, box in drawn)]
    with tempfile.TemporaryDirectory() as folder:
        photo(Path(folder))
        with Path(folder, "labels.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([row[column] for column in order] for row in rows)
        assert objects(read(Path(folder))[0]) == drawn
