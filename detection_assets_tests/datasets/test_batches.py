"""Large datasets take other paths than small ones: in parts, in bulk, or from memos. The results must be the same."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detection_assets.datasets import duplicates
from detection_assets.datasets.images import inspect_image
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.stages import copies
from detection_assets_tests.support import TINY, picture, read, run_data, voc_image, write, write_project


def coco(folder, annotations, names=("cat", "dog", "flock")):
    images = [{"id": key, "file_name": picture(folder / f"{key}.png").name} for key in range(14)]
    categories = [{"id": key, "name": name} for key, name in enumerate(names)]
    write(folder / "labels.json", json.dumps({"images": images, "categories": categories, "annotations": annotations}))
    return folder


def shuffled_boxes(count):
    chance = random.Random(0)
    return [
        {
            "id": key,
            "image_id": chance.randrange(12),
            "category_id": (category := chance.randrange(3)),
            "bbox": [chance.choice([-4, 1, 2.5]), chance.randrange(3), 9, chance.choice([0, 8, 8, 8, 8, 8])],
            "area": chance.choice([0, 70.5]),
            "iscrowd": int(category == 2 or key % 9 == 0),
        }
        for key in range(count)
    ]


def assert_same(first, second):
    (first, first_problems), (second, second_problems) = first, second
    pd.testing.assert_frame_equal(first.instances, second.instances)
    assert first.images.image_id.tolist() == second.images.image_id.tolist()
    problems = [sorted(map(str, each.drop(columns="file").to_numpy())) for each in (first_problems, second_problems)]
    assert problems[0] == problems[1]


def test_objects_that_are_decoded_in_parts_come_out_as_from_one(tmp_path, monkeypatch):
    annotations = [each | {"attribute_ids": [each["id"] % 2]} for each in shuffled_boxes(120)]
    folder = coco(tmp_path / "data", annotations)
    whole = read(folder)
    facts = run_data(write_project(tmp_path / "a", path=str(folder), max_dropped=1))["splits"].facts
    assert {"repeated_object", "crowd_flag", "clipped_box", "empty_box"} <= set(whole[1].kind)
    monkeypatch.setattr("detection_assets.datasets.annotations._FLUSH_ROWS", 25)
    assert_same(read(folder), whole)
    assert run_data(write_project(tmp_path / "b", path=str(folder), max_dropped=1))["splits"].facts == facts


def overlapping_sources(folder):
    """Three that share photos and classes, with masks, attributes, crowds and empty images."""
    chance = random.Random(0)
    layouts = {"a": (range(20), ["cat", "dog"]), "b": (range(14, 28), ["Dog", "fox"]), "c": ([15, 2, 26], ["cat"])}
    for source, (photos, names) in layouts.items():
        size = (240, 120) if source == "c" else (120, 60)
        images = [
            {"id": key, "file_name": picture(folder / source / f"{key}.png", size, seed=photo).name}
            for key, photo in enumerate(photos)
        ]
        annotations = []
        for key in range(3 * len(images)):
            x, y = chance.randrange(100), chance.randrange(45)
            annotations.append(
                {"image_id": chance.randrange(len(images)), "category_id": chance.randrange(len(names))}
                | {"bbox": [x, y, 14, 10], "segmentation": [[x, y, x + 14, y, x + 7, y + 10]]}
                | {"attribute_ids": [0, 1][: key % 3], "iscrowd": int(key % 11 == 0)}
            )
        categories = [{"id": key, "name": name} for key, name in enumerate(names)]
        document = {"images": images, "categories": categories, "annotations": annotations}
        write(folder / source / "labels.json", json.dumps(document))
    return [{"path": str(folder / source)} for source in layouts]


def merged_profiled_and_targets(folder, sources, tile):
    data = write_project(folder, sources=sources, models={"m": TINY | {"tile": tile}})
    run_data(data)
    targets = ModelPipeline(data, "m").targets().artifact.folder
    tables = [data.masks().table(name).to_json() for name in ("images", "instances", "problems")]
    page = data.profile()[1].read_text()
    return tables, page, {path.name: path.read_bytes() for path in targets.glob("*.[np][pa]*")}


@pytest.mark.parametrize("tile", [None, 32])
def test_merging_the_profile_and_the_targets_come_out_of_parts_as_from_one(tmp_path, monkeypatch, tile):
    sources = overlapping_sources(tmp_path)
    whole = merged_profiled_and_targets(tmp_path / "whole", sources, tile)
    assert {"masks.npy", "unknown.npy", "crowds.parquet"} <= whole[2].keys()
    monkeypatch.setattr("detection_assets.datasets.annotations._FLUSH_ROWS", 25)
    monkeypatch.setattr("detection_assets.datasets.streaming.PART_OBJECTS", 4)
    assert merged_profiled_and_targets(tmp_path / "parts", sources, tile) == whole


def test_plain_coco_boxes_are_read_in_bulk_as_they_are_one_by_one(tmp_path):
    annotations = shuffled_boxes(60)
    one_by_one = [each | {"note": ""} for each in annotations]
    assert_same(read(coco(tmp_path / "a", annotations)), read(coco(tmp_path / "b", one_by_one)))


def test_plain_yolo_files_are_read_in_bulk_as_they_are_row_by_row(tmp_path):
    texts = ["0 0.5 0.5 0.2 0.2", "1 0.1 0.5 1. 0.25 \r\n0 1 1 0 0\r\n", "", "2 0.5 0.5 0.2 0.2\n1 0.3 0.3 0.1 0.1\n"]
    for folder, gap in (("plain", " "), ("spaced", "  ")):
        write(tmp_path / folder / "classes.txt", "cat\ndog\n")
        for number, text in enumerate(texts):
            picture(tmp_path / folder / f"{number}.png")
            write(tmp_path / folder / f"{number}.txt", text.replace(" ", gap))
    plain = read(tmp_path / "plain")
    assert plain[0].instances.class_name.tolist() == ["cat", "dog", "dog"]
    assert_same(plain, read(tmp_path / "spaced"))


@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    mode=st.sampled_from(["L", "RGB", "CMYK"]),
    options=st.fixed_dictionaries({}, optional={"progressive": st.just(True), "comment": st.binary(max_size=5000)}),
    orientation=st.sampled_from([None, 1, 6]),
    cut=st.sampled_from([None, None, 2, 100, -40]),
)
def test_a_jpegs_header_is_what_pillow_finds(tmp_path_factory, size, mode, options, orientation, cut):
    path = tmp_path_factory.getbasetemp() / "header.jpg"
    exif = Image.Exif()
    if orientation:
        exif[274] = orientation
    Image.new(mode, size).save(path, **options, **({"exif": exif} if orientation else {}))
    path.write_bytes(path.read_bytes()[:cut])
    assert inspect_image(str(path))[:2] == inspect_image(path)[:2]  # only a path as text takes the short way


@pytest.mark.parametrize("column", ["x1", "class_name", "is_difficult"])
def test_a_digest_follows_its_own_splits_objects_alone(tmp_path, column):
    files = {f"p{number}": voc_image(tmp_path / "data", f"p{number}") for number in range(14)}
    data = write_project(tmp_path, path="data", max_dropped=1)
    before = run_data(data)["splits"]
    file = files[before.table("images").query("split == 'test'").image_id.iloc[0]]
    edits = {
        "x1": ("<xmin>1<", "<xmin>2<"),
        "class_name": ("cat", "dog"),
        "is_difficult": ("<bndbox>", "<difficult>1</difficult><bndbox>"),
    }
    write(file, file.read_text().replace(*edits[column]))
    after = run_data(data)["splits"].facts.digests
    changed = {part for part, digest in before.facts.digests.items() if after[part] != digest}
    assert changed == ({"val/labels", "test/labels"} if column == "class_name" else {"test/labels"})


def test_a_new_frame_is_compared_in_detail_only_with_the_others(tmp_path, monkeypatch):
    scene = np.array(Image.open(picture(tmp_path / "scene.png", (320, 240))))
    compared = []

    def frame(number):
        pixels = scene.copy()
        pixels[100:104, 30 * number : 30 * number + 4] ^= 0x50
        voc_image(tmp_path / "data", f"f{number}", size=(320, 240))
        Image.fromarray(pixels).save(tmp_path / f"data/JPEGImages/f{number}.png")

    def counting(files, matches):
        compared.append(len(matches))
        return duplicates.same_in_detail(files, matches)

    monkeypatch.setattr(copies, "same_in_detail", counting)
    data = write_project(tmp_path, path="data")
    for numbers in (range(4), [4]):
        list(map(frame, numbers))
        run_data(data)
    assert compared == [6, 4]
