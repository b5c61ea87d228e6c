import numpy as np
import pytest
from PIL import Image

from detection_assets.errors import UserError
from detection_assets.formats.registry import write_dataset
from detection_assets.geometry.boxes import XYXY
from detection_assets_tests.support import encoded, read, run_data, write_project


@pytest.mark.parametrize(
    ("path", "images", "objects", "dropped", "splits"),
    [
        ("bccd", 364, 4886, 2, {"train": 205, "val": 87, "test": 72}),
        ("aquarium", 638, 4815, 2, {"train": 448, "val": 127, "test": 63}),
        ("nuclei", 538, 16_667, 0, {}),
        ("nuclei_test/stage1_solution.csv", 65, 4152, 0, {}),
        ("nuclei_test/stage1_test", 65, 4152, 0, {}),
        ("balloon", 74, 305, 0, {"train": 61, "val": 13}),
        ("airbus_sample", 3, 5, 7, {}),
        ("fashion_samples/fashionpedia", 2, 12, 0, {}),
        ("voc_mapping_csv/8examples.csv", 8, 16, 0, {}),
        ("voc_mapping_csv/full_lists/test.csv", 3, 5, 2 * 4949, {}),
    ],
)
def test_published_counts(real_data, path, images, objects, dropped, splits):
    dataset, problems = read(real_data / path)
    assert (len(dataset.images), len(dataset.instances), (problems.action == "dropped").sum()) == (
        images,
        objects,
        dropped,
    )
    assert dataset.images.split.value_counts().to_dict() == splits


def test_every_nuclei_mask_decodes_to_its_png(real_data):
    dataset, _ = read(real_data / "nuclei_test/stage1_solution.csv")
    for image_id, rows in dataset.instances.groupby("image_id"):
        files = (real_data / "nuclei_test/stage1_test" / image_id / "masks").iterdir()
        assert sorted(rows.rle) == sorted(encoded(np.asarray(Image.open(file).convert("L")) > 0) for file in files)


def test_raccoons_csv_is_within_a_pixel_of_its_xml(real_data):
    def in_order(name, **settings):
        return read(real_data / name, **settings)[0].objects_with_images().sort_values(["path", *XYXY])

    rows = in_order("raccoon_csv", images=real_data / "raccoon")
    xml = in_order("raccoon")
    assert len(rows) == 217
    assert rows.path.tolist() == xml.path.tolist()
    assert np.abs(rows[XYXY].to_numpy() - xml[XYXY].to_numpy()).max() == 1


def test_several_label_sets_are_listed(real_data):
    with pytest.raises(UserError, match=r"(?s)2 label sets.*rle_csv: .*stage1_solution.csv.*png_masks: .*stage1_test"):
        read(real_data / "nuclei_test")


def test_airbus_fails_its_audit_and_gets_its_profile(real_data, tmp_path):
    data = write_project(tmp_path, path=str(real_data / "airbus_sample"))
    assert "labels_dropped" in [finding.name for finding in run_data(data)["audit"].facts.blocking]
    assert "missing_image" in data.profile()[1].read_text()


@pytest.mark.parametrize("other", ["yolo_format", "coco_format_v1", "coco_format_v2"])
def test_three_formats_agree(real_data, other):
    folder = real_data / "voc2012_three_formats"
    voc, theirs = (
        read(folder / "gts" / name, images=folder / "images")[0].objects_with_images()
        for name in ("pascalvoc_format", other)
    )
    assert (len(voc), len(theirs), voc.is_difficult.sum()) == (273, 273, 38)
    pairs = voc.reset_index().merge(theirs, on=["path", "class_name"])
    gaps = np.abs(pairs[[f"{c}_x" for c in XYXY]].to_numpy() - pairs[[f"{c}_y" for c in XYXY]].to_numpy()).max(axis=1)
    assert (pairs.assign(gap=gaps).groupby("index").gap.min() <= 1.01).sum() == 273


@pytest.mark.parametrize(
    ("path", "written", "columns", "loses"),
    [
        ("bccd", "voc", ["is_difficult"], None),
        ("bccd", "yolo", [], None),
        ("bccd", "cvat", ["is_difficult"], None),
        ("bccd", "label_studio", [], None),
        ("balloon", "label_studio", ["rle"], None),
        ("fashion_samples/fashionpedia", "cvat", ["rle", "attributes", "is_crowd"], None),
        ("fashion_samples/fashionpedia", "label_studio", ["rle", "attributes"], None),
        ("bccd", "coco", [], None),
        ("fashion_samples/fashionpedia", "coco", ["rle", "attributes", "is_crowd"], None),
        ("fashion_samples/fashionpedia", "rle_csv", ["rle", "attributes"], None),
        ("fashion_samples/fashionpedia", "yolo", ["rle"], "attributes"),
        ("fashion_samples/fashionpedia", "voc", [], "masks"),
        ("nuclei_test/stage1_solution.csv", "rle_csv", ["rle"], None),
    ],
)
def test_read_write_read_is_the_identity(real_data, tmp_path, path, written, columns, loses):
    def comparable(dataset):
        rows = dataset.objects_with_images().fillna({"split": ""})
        rows = rows.assign(photo=rows.path.str.rpartition("/")[2], attributes=rows.attributes.map(tuple)).round(3)
        return sorted(rows[["photo", "split", "class_name", *XYXY, *columns]].itertuples(index=False))

    original, _ = read(real_data / path)
    notes = write_dataset(original, tmp_path / "out", written)
    again, problems = read(tmp_path / "out")
    assert comparable(again) == comparable(original)
    assert set(problems.kind) <= {"same_splits"}  # YOLO's `val:` where the labels give none
    assert (loses in notes[0]) if loses else not notes
