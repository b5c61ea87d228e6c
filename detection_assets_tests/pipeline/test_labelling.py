"""The weekly loop, with stand-ins for the networks."""

import json
from dataclasses import replace

import pytest

from detection_assets.commands import adding, diff, labelling
from detection_assets.errors import NoWeights, UserError
from detection_assets.pipeline.views import connect
from detection_assets.state.registry import Registry
from detection_assets_tests.sequences import actions
from detection_assets_tests.sequences.episodes import run
from detection_assets_tests.sequences.stand_ins import COLOURS
from detection_assets_tests.support import read, write


@pytest.fixture(autouse=True)
def in_the_project(world, monkeypatch):
    monkeypatch.chdir(world.root)


def sql(world, query):
    return connect(world.pipeline().project).execute(query).fetchall()


def spoil(world, split):
    photo = world.photo_in(split)
    name, *box = photo.labels[0]
    photo.labels = [("red" if name == "green" else "green", *box), *photo.labels[1:]]
    return photo, name


def test_prelabelled_photos_come_back_as_a_source_in_every_format(world, capsys):
    for photo in [*(world.new_photo(COLOURS[:2]) for _ in range(5)), replace(world.photos[1], suffix="jpg")]:
        write(world.root / "pool" / f"{photo.name}.{photo.suffix}", photo.encoded())
    for label_format in ("coco", "yolo", "voc", "cvat", "label_studio"):
        labelling.prelabel("d", world.root / "pool", world.root / label_format, label_format, 3, None)
        dataset, _ = read(world.root / label_format)
        assert (len(dataset.images), sorted(dataset.classes)) == (3, ["green", "red"])
        assert dataset.instances.image_id.nunique() == 3
    assert "1 of the 6 photos" in capsys.readouterr().out
    adding.add_source(world.root / "label_studio", "d", None, {})
    labelling.prelabel("d", world.root / "pool", world.root / "rest", "coco", None, None)
    assert len(read(world.root / "rest")[0].images) == 2
    with pytest.raises(UserError, match="labelled already"):
        labelling.prelabel("d", world.root / "voc", world.root / "none", "coco", None, None)


def test_a_wrong_label_in_train_is_suspected_until_it_is_dismissed(world):
    photo, truth = spoil(world, "train")
    run(world)
    wrong = "FROM suspects WHERE kind = 'wrong class' AND x2 - x1 > 15"  # the specks are not painted
    query = f"SELECT id, split, class_name {wrong} AND path LIKE '%{photo.name}.%'"
    [(suspect, *found)] = sql(world, query)
    assert found == ["train", truth]
    labelling.dismiss("d", [suspect])
    assert sql(world, query) == []
    photo.name, photo.suffix, photo.scale = "renamed_1", "jpg", 1.5
    run(world)
    assert sql(world, "SELECT count(*) FROM images WHERE path LIKE '%renamed_1%'") == [(1,)]
    assert sql(world, f"SELECT id {wrong} AND path LIKE '%renamed_1%'") == []
    with pytest.raises(UserError, match="has no suspect"):
        labelling.dismiss("d", [suspect])


def test_exported_suspects_that_come_back_untouched_change_nothing(world):
    labelling.export_suspects("d", world.root / "review", "label_studio", 5)
    adding.add_source(world.root / "review", "d", None, {})
    assert sql(world, "SELECT count(*) FROM images WHERE corrected_by = 'review'")[0][0] > 0
    [since] = diff.diffs.diff(world.pipeline(), [])
    assert since.diff.data.summary == "The images and labels are the same."


def test_without_the_encoder_the_run_goes_on_and_the_next_one_uses_it(world, monkeypatch, caplog):
    def offline(*_):
        raise NoWeights("no network")

    world.photos.append(world.new_photo(COLOURS[:2]))
    world.add_unlabelled_photo()
    with monkeypatch.context() as patch:
        patch.setattr("detection_assets.inference.embedding.embed", offline)
        poorer = run(world).cache.home("_suspects/findings/CURRENT").read_text()
    assert "by uncertainty alone" in caplog.text
    assert run(world).cache.home("_suspects/findings/CURRENT").read_text() != poorer


def test_diff_names_a_change_before_and_after_training_and_a_rejection_points_to_it(world, capsys):
    _, truth = spoil(world, "train")
    world.save()
    diff.diff("d", [], as_json=False)
    assert "to today's files\nImages: 1 relabelled. Labels: 1 renamed." in capsys.readouterr().out
    world.entry["gate"] = {"floors": [{"min": 1}]}
    rejection = Registry(run(world).state).releases()[-1]
    diff.diff("d", rejection.reason.split("detection-assets diff d ")[1].split(), as_json=True)
    [found] = json.loads(capsys.readouterr().out)
    assert found["new"]["version"] == rejection.version
    assert [(row["was"], row["split"], row["source"], row["labels"]) for row in found["data"]["labels"]] == [
        (truth, "train", "data", 1)
    ]
    overall = found["accuracy"]["overall"]
    assert overall["first"] == pytest.approx(found["new"]["val_ap"])
    assert overall["second"] == pytest.approx(found["old"]["val_ap"])
    diff.diff("d", [], as_json=True)
    assert json.loads(capsys.readouterr().out) == [found]


def test_masks_from_boxes_reach_training_alone_and_each_source_is_scored(world):
    actions.add_a_source(world)
    world.entry["sources"][-1]["masks_from_boxes"] = True
    data = run(world)
    train = data.train_subset(data.splits()).load()
    assert train.instances.rle.notna().all()
    assert sql(world, "SELECT count(rle) FROM instances WHERE class_name = 'blue'") == [(0,)]
    assert sql(world, "SELECT DISTINCT split, class_name FROM model_masks JOIN images USING (content_hash)") == [
        ("train", "blue")
    ]
    scored = "SELECT DISTINCT class_name FROM {} WHERE metric = '{}' AND class_name = 'blue'"
    assert sql(world, scored.format("metrics", "coco_mask_ap")) == []
    assert sql(world, scored.format("source_metrics", "coco_box_ap") + " AND source != 'data'") == [("blue",)]
    assert sql(world, "SELECT count(*) > 0 FROM metrics WHERE metric = 'coco_mask_ap'") == [(True,)]
