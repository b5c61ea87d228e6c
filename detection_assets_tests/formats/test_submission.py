import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from detection_assets.datasets.dataset import Dataset, Dialect
from detection_assets.errors import UserError
from detection_assets.formats.results import read_predictions
from detection_assets.formats.submission import with_competition, write_submission
from detection_assets_tests.support import command, detected, encoded, read, write

IMAGES = pd.DataFrame({"image_id": ["a", "b"], "path": ["/x/a.jpg", "/x/b.jpg"], "width": 3, "height": 2})
FOUND = detected(
    [("a", "1", 0.5, 0, 0, 2, 2), ("a", "1", 0.9, 1, 0, 3, 1), ("a", "2", 0.7, 0, 0, 1, 1)],
    rle=[encoded(mask) for mask in ([[1, 1, 0], [1, 0, 0]], [[0, 1, 1], [0, 0, 0]], [[1, 0, 0], [0, 0, 0]])],
    attributes=[["x", "y"], [], []],
)
DATASET = Dataset(IMAGES, FOUND, {"1": 1, "2": 2}, {"x": 3, "y": 20})


def rows(tmp_path, dialect, found=FOUND, images=IMAGES, sample=None):
    write_submission(
        tmp_path / "s.csv",
        found,
        images,
        replace(DATASET, dialect=Dialect(**dialect)),
        sample and write(tmp_path / "sample.csv", sample),
    )
    return (tmp_path / "s.csv").read_text().splitlines()


@pytest.mark.parametrize(
    ("header", "dialect", "expected"),
    [
        ("ImageId,EncodedPixels", {"id_has_suffix": True}, ["a.jpg,3 1 5 1", "a.jpg,1 1", "a.jpg,2 1", "b.jpg,"]),
        ("id,rle_mask", {}, ["a,1 3 5 1", "b,"]),
        (
            "ImageId_ClassId,EncodedPixels",
            {"id_has_suffix": True},
            ["a.jpg_1,1 3 5 1", "a.jpg_2,1 1", "b.jpg_1,", "b.jpg_2,"],
        ),
        ("ImageId,ClassId,EncodedPixels", {}, ["a,1,1 3 5 1", "a,2,1 1", "b,1,", "b,2,"]),
        ("ImageId,EncodedPixels,ClassId", {}, ["a,3 1 5 1,1", "a,1 2,1_3_20", "a,1 1,2", "b,,"]),
        ("ImageId,EncodedPixels,ClassId,AttributesIds", {}, ["a,3 1 5 1,1,", 'a,1 2,1,"3,20"', "a,1 1,2,", "b,,,"]),
    ],
)
def test_dialects(tmp_path, header, dialect, expected):
    assert rows(tmp_path, dialect | {"header": header.split(",")}) == [header, *expected]


def test_sartorius_takes_its_samples_columns_and_order_and_rows(tmp_path):
    written = rows(tmp_path, {"rle_order": "row"}, sample="id,predicted\nb,\na,\n")
    assert written == ["id,predicted", "b,", "a,2 2", "a,1 1", "a,4 1"]
    with pytest.raises(UserError, match="line 2: c is not among"):
        rows(tmp_path, {}, sample="id,predicted\nc,\n")


@pytest.mark.parametrize(("year", "pixels"), [("2019", 512 * 512), ("2020", 682 * 1024)])
def test_imaterialist_is_rescaled_and_has_no_empty_row(tmp_path, year, pixels):
    whole = detected([("a", "2", 0.9, 0, 0, 3, 2)], rle=[encoded(np.ones((2, 3)))])
    assert rows(tmp_path, {"competition": f"imaterialist{year}"}, whole)[1:] == [f"a,1 {pixels},2", "b,1 1,1"]


@pytest.mark.parametrize("year", ["2019", "2020"])
def test_imaterialist_is_known_by_its_label_list(real_data, year):
    names = json.loads((real_data / f"fashion_samples/{year}/label_descriptions.json").read_text())
    ids = [{entry["id"]: entry["id"] for entry in names[kind]} for kind in ("categories", "attributes")]
    assert (
        with_competition(Dataset(IMAGES, FOUND, *ids, Dialect(header=["ImageId"])), None).dialect.competition
        == f"imaterialist{year}"
    )


def test_a_submission_of_the_labels_reads_back_and_scores_one(real_data, tmp_path):
    labels = real_data / "nuclei_test/stage1_solution.csv"
    dataset, _ = read(labels)
    assert write_submission(tmp_path / "s.csv", dataset.instances.assign(score=1.0), dataset.images, dataset) == 4152
    again = read_predictions(tmp_path / "s.csv", dataset)
    assert again[["image_id", "rle"]].to_numpy().tolist() == dataset.instances[["image_id", "rle"]].to_numpy().tolist()
    scored = json.loads(
        command("score", labels, "s.csv", "--metric", "kaggle_score", "--metric", "coco_mask_ap", "--json").stdout
    )
    assert [row["value"] for row in scored] == pytest.approx([1] * 33)
