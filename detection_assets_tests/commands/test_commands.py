import json
import shutil
import subprocess

import pandas as pd
import pytest
from PIL import Image

from detection_assets.evaluation.scoring import look_up
from detection_assets.project import load_project
from detection_assets_tests.exports import NUT, coco_set, painted, photo, save, xywh
from detection_assets_tests.support import SCRIPTS, command, current, picture, read, voc_image, write, write_project


def failure(*arguments, **options):
    run = command(*arguments, **options)
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    return run.stderr


def test_add_prints_what_it_found_and_writes_the_entry(tmp_path):
    voc_image(tmp_path / "My Céll-set", "a")
    picture(tmp_path / "My Céll-set/test/b.jpg")
    assert "detection-assets init" in failure("add", "My Céll-set")
    command("init")
    printed = command("add", "My Céll-set").stdout
    assert "voc: 1 usable image, 1 object," in printed
    assert "`unlabelled: My Céll-set/test`" in printed
    entry = "  my_cell_set:\n    path: My Céll-set\n    models:\n      grid: {}\n      auto:\n        kind: auto\n"
    assert (tmp_path / "detection.yaml").read_text().endswith(entry)
    assert "already has" in failure("add", "My Céll-set")
    assert "No labels were recognised" in failure("add", "My Céll-set/test")


def test_convert_says_what_is_lost_and_overwrites_nothing(tmp_path, shapes):
    assert "cannot hold masks" in command("convert", shapes, "out", "--to", "voc").stdout
    assert len(read(tmp_path / "out")[0].images) == 60
    assert "already exists" in failure("convert", shapes, "out", "--to", "coco")


def test_sql(trained):
    query = "SELECT split, count(*) AS n, 0.5 AS half, "
    query += "min(created_at) IS NOT NULL AS dated FROM images, releases GROUP BY 1 ORDER BY 2 DESC LIMIT 1"
    assert json.loads(command("sql", query, "--json", project=trained).stdout) == [
        {"split": "train", "n": 42, "half": 0.5, "dated": True}
    ]
    assert "nothing" in failure("sql", "FROM nothing", project=trained)


def test_predict_in_every_form(trained, shapes, tmp_path):
    photo = write(tmp_path / "in/=1+1.jpg", (shapes / "train/synthetic_0003.jpg").read_bytes())
    run = command(
        "predict",
        "d",
        photo.parent,
        "--json",
        "--csv",
        "o.csv",
        "--coco",
        "o.json",
        "--draw",
        "drawn",
        "--min-score",
        0.02,
        project=trained,
    )
    rows, results = json.loads(run.stdout), json.loads((tmp_path / "o.json").read_text())
    assert set(current(trained, "grid/predictions").table("predictions")) | {"dataset", "model"} <= set(rows[0])
    assert pd.read_csv(tmp_path / "o.csv").image_id.tolist() == ["'=1+1"] * len(rows)
    assert [result["category_id"] for result in results] == [
        trained.dataset().class_ids[row["class_name"]] for row in rows
    ]
    size = list(Image.open(photo).size[::-1])
    assert [result["segmentation"] for result in results] == [{"size": size, "counts": row["rle"]} for row in rows]
    assert [result["bbox"] for result in results] == [
        pytest.approx([row["x1"], row["y1"], row["x2"] - row["x1"], row["y2"] - row["y1"]]) for row in rows
    ]
    assert (tmp_path / "drawn/=1+1.detections.jpg").exists()
    assert "broken.jpg cannot be read" in failure("predict", "d", write(tmp_path / "broken.jpg", ""), project=trained)
    assert "its models are grid" in failure("predict", "d", photo, "--model", "other", project=trained)


@pytest.fixture
def labels(tmp_path):
    voc_image(tmp_path / "labels", "a", size=(40, 40))
    return tmp_path / "labels"


def score(*arguments):
    return json.loads(command("score", *arguments, "--metric", "voc12_ap", "--iou", 0.5, "--json").stdout)[0]["value"]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ("cat .125 .125 .25 .25 .9", []),
        ("cat .99 .125 .125 .25 .25", []),
        ("0 .125 .125 .25 .25 .9", ["--names", "names.txt"]),
    ],
)
def test_score_reads_yolo_text(tmp_path, labels, row, options):
    write(tmp_path / "names.txt", "cat\n")
    assert score(labels, write(tmp_path / "found/a.txt", row).parent, *options) == 1


@pytest.mark.parametrize(
    ("name", "row", "message", "remedy"),
    [
        ("b", "cat .125 .125 .25 .25 .9", "the image 'b'", ["--skip-unknown"]),
        ("a", "dog .125 .125 .25 .25 .9", "the class 'dog'", ["--skip-unknown"]),
        ("a", "cat .5 .5 .5 .2 .2", "first or last", ["--score-column", "first"]),
    ],
)
def test_score_names_what_is_unclear_and_the_option_that_decides(tmp_path, labels, name, row, message, remedy):
    found = write(tmp_path / f"found/{name}.txt", row).parent
    error = failure("score", labels, found)
    assert message in error
    assert remedy[0] in error
    assert score(labels, found, *remedy) == 0


def test_no_predictions_still_give_a_report(tmp_path, labels):
    run = command("score", labels, write(tmp_path / "none.json", "[]"), "--report", "r.html", "--against", "none.json")
    assert "+0.0000" in run.stdout
    assert "<strong>0.000</strong>" in (tmp_path / "r.html").read_text()


def test_score_asks_which_split_was_predicted(tmp_path, labels):
    voc_image(labels, "b")
    write(labels / "ImageSets/Main/val.txt", "a"), write(labels / "ImageSets/Main/train.txt", "b")
    found = write(tmp_path / "found/a.txt", "cat .125 .125 .25 .25 .9").parent
    assert "no prediction in the labels' train split. Choose one with `--split`" in failure("score", labels, found)
    assert score(labels, found, "--split", "val") == 1


def test_score_names_a_mistyped_metric(tmp_path, labels):
    none = write(tmp_path / "none.json", "[]")
    assert "no metric 'coco_box_ap50'" in failure("score", labels, none, "--metric", "coco_box_ap50")


def test_convert_by_name_waits_for_a_run_to_end(tmp_path, labels):
    data = write_project(tmp_path, path="labels")
    arguments = [SCRIPTS / "detection-assets", "convert", "d", "out", "--to", "coco"]
    with data.state.locked("run"):
        converting = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
        assert converting.stderr.readline() == "Waiting for another run of d to end\n"
        assert not data.cache.was_built("files")
    converting.communicate()
    assert len(read(tmp_path / "out")[0].images) == 1


def test_add_never_says_to_train_what_the_audit_will_refuse(tmp_path):
    coco_set(tmp_path / "data", [{"bbox": xywh(NUT)}])
    command("init")
    assert "Train it" in command("add", "data", "--name", "whole").stdout
    (tmp_path / "data/images/p0.png").unlink()
    printed = command("add", "data", "--name", "part").stdout
    assert "its audit will refuse it:\n  labels_dropped: 1 of 12 images" in printed
    assert "Train it" not in printed


def test_add_refuses_implausible_labels_until_a_setting_decides(tmp_path):
    coco_set(tmp_path / "data", [{"bbox": [0.5, 0.5, 0.25, 0.25]}])
    command("init")
    assert "`box_format: cxcywh`" in failure("add", "data")
    assert "Train it" in command("add", "data", "--set", "box_format=cxcywh").stdout
    assert "  data:\n    path: data\n    box_format: cxcywh\n" in (tmp_path / "detection.yaml").read_text()


def test_add_writes_down_what_it_took_masks_to_mean(tmp_path):
    photo(tmp_path / "data/images")
    save(painted({NUT: 0}, ground=255), tmp_path / "data/masks/a.png")
    command("init")
    command("add", shutil.make_archive("Nuts", "zip", "data"))
    settings = load_project().datasets["nuts"]
    assert (settings.path.name, settings.mask_values, settings.mask_background) == ("Nuts.zip", "binary", ["255"])


def test_a_class_with_the_labels_id_and_another_name_is_scored_only_once_it_is_renamed(tmp_path):
    labels = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 40, "height": 20}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [2, 2, 10, 10]}],
    }
    found = [{"image_id": 1, "category_id": 1, "category_name": "pet", "score": 0.9, "bbox": [2, 2, 10, 10]}]
    files = [write(tmp_path / "labels.json", json.dumps(labels)), write(tmp_path / "found.json", json.dumps(found))]
    assert "--set 'rename_classes={old: new}'" in failure("score", *files)
    scored = command("score", *files, "--json", "--set", "rename_classes={cat: pet}")
    assert look_up(pd.DataFrame(json.loads(scored.stdout)), "coco_box_ap") == pytest.approx(1)


def test_whatever_predict_writes_is_scored_as_the_pipeline_scores_it_and_is_read_as_labels(trained, tmp_path):
    assert command("convert", "d", tmp_path / "labels", "--to", "coco", project=trained).returncode == 0
    outputs = ["--json", "--csv", "found.csv", "--coco", "results.json", "--model", "grid", "--min-score", 0]
    write(tmp_path / "rows.json", command("predict", "d", "labels/images/test", *outputs, project=trained).stdout)
    metrics = current(trained, "grid/metrics").table("metrics")
    for file in ("found.csv", "results.json", "rows.json"):
        scored = pd.DataFrame(json.loads(command("score", "labels", file, "--split", "test", "--json").stdout))
        for metric in ("coco_box_ap", "coco_mask_ap"):
            expected = look_up(metrics[metrics.split == "test"], metric)
            assert look_up(scored, metric) == pytest.approx(expected, abs=0.005)
    rows = pd.read_json(tmp_path / "rows.json")
    for file in ("found.csv", "results.json", "rows.json"):
        dataset, _ = read(tmp_path / file, images=tmp_path / "labels/images/test", plausible="stacked_objects")
        assert dataset.instances.class_name.value_counts().equals(rows.class_name.value_counts())
