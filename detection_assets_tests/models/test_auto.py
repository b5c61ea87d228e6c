"""What `kind: auto` measures, and what it chooses from that."""

import random
from dataclasses import replace

import numpy as np
import pytest

from detection_assets.errors import UserError
from detection_assets.models.auto import starts
from detection_assets.models.auto.plan import plan
from detection_assets.models.auto.settings import AutoSettings
from detection_assets.models.auto.survey import ProbeResult, Survey, TrainStatistics
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.store.files import file_hash
from detection_assets.store.stage import keyed_fields
from detection_assets.training import probe
from detection_assets_tests.support import encoded, labelled, read, run_data, write_project

PHOTOS = {"images": 500, "objects": 2000, "classes": ["a"], "masks": False, "crowded_image": 10}
PHOTOS |= {"small_object": 0.05, "photo_size": 1000, "aspect": 0.75}
DECODER = {"checkpoint": starts.DETECTOR, "fine_tune": "decoder", "batch_size": 4}
FROZEN = {"size": "medium", "freeze_backbone": True}
SMALL = {"size": "small", "tta": True}
UNIFORM = {"similarity": 0.7}


def planned(asked=None, cpu_power=2, **facts):
    probed = {"similarity": 0.3, "detector_ap": 0.1} | {key: facts[key] for key in facts.keys() - PHOTOS}
    statistics = TrainStatistics(**{key: facts.get(key, value) for key, value in PHOTOS.items()})
    survey = Survey(data_version="", statistics=statistics, probe=ProbeResult(**probed), cpu_power=cpu_power)
    return plan(AutoSettings(**asked or {}).sized(gpu=False), survey)


@pytest.mark.parametrize(
    ("asked", "facts", "expected"),
    [
        ({}, {"detector_ap": 0.5, "small_object": 0.3}, DECODER | {"image_size": 640, "epochs": 3}),
        ({}, {"detector_ap": 0.5, "images": 50}, DECODER | {"image_size": 960, "epochs": 10}),
        ({}, {}, FROZEN | {"image_size": 640, "epochs": 24}),
        ({}, {"images": 50}, {"size": "medium", "image_size": 640, "epochs": 150, "batch_size": 4}),
        ({}, {"images": 50_000}, SMALL | {"image_size": 416, "epochs": 12}),
        ({}, UNIFORM, SMALL | {"image_size": 608, "epochs": 25}),
        ({"augment": ["colour"]}, UNIFORM, {"size": "small", "augment": ["colour"], "image_size": 608, "epochs": 25}),
        ({"minutes": 1}, {}, SMALL | {"image_size": 416, "minutes": 1, "epochs": 150}),
        ({"minutes": 1}, {"cpu_power": 32}, FROZEN | {"image_size": 640, "minutes": 1, "epochs": 150}),
        ({"minutes": 10}, UNIFORM, SMALL | {"image_size": 544, "minutes": 10, "epochs": 70}),
        ({"minutes": 10}, UNIFORM | {"cpu_power": 0.8}, SMALL | {"image_size": 416, "minutes": 10, "epochs": 70}),
        ({"minutes": 10, "epochs": 200}, UNIFORM, SMALL | {"image_size": 544, "minutes": 10, "epochs": 200}),
        ({"minutes": 10}, {"detector_ap": 0.5}, DECODER | {"image_size": 960, "minutes": 10, "epochs": 50}),
        ({"plan_for": "gpu"}, UNIFORM | {"images": 200}, SMALL | {"image_size": 960, "epochs": 70}),
        ({"minutes": 99}, UNIFORM | {"photo_size": 800}, SMALL | {"image_size": 800, "minutes": 99, "epochs": 70}),
        ({"minutes": 99}, UNIFORM | {"photo_size": 500}, SMALL | {"image_size": 640, "minutes": 99, "epochs": 70}),
        ({}, {"similarity": 0.9}, SMALL | {"image_size": 608, "epochs": 25}),
        ({}, {"similarity": 0.9, "images": 200}, SMALL | {"image_size": 640, "epochs": 57, "restart_after": 25}),
        ({"plan_for": "gpu"}, {}, {"size": "large", "image_size": 960, "epochs": 43}),
        ({"epochs": 2, "image_size": 96}, {}, {"size": "medium", "image_size": 96, "epochs": 2}),
        ({"tile": 512}, {"detector_ap": 0.9}, {"size": "small", "tile": 512, "epochs": 12}),
    ],
)
def test_the_plan(asked, facts, expected):
    assert keyed_fields(planned(asked, **facts).settings) == expected


@pytest.mark.parametrize(
    ("facts", "kind", "segmenter"),
    [
        ({"detector_ap": 0.5, "segmenter_iou": 0.9, "small_object": 0.3}, "huggingface", (starts.SEGMENTER, 512)),
        ({"detector_ap": 0.1, "segmenter_iou": 0.9}, "grid", (starts.SEGMENTER, 1024)),
        ({"detector_ap": 0.5, "segmenter_iou": 0.6}, "grid", (None, 512)),
        ({"detector_ap": None, "crowded_image": 90}, "grid", (None, 512)),
    ],
)
def test_sam_makes_the_masks_only_where_it_fits_the_labels(facts, kind, segmenter):
    settings = planned(masks=True, **facts).settings
    assert (settings.kind, (settings.segmenter, settings.segmenter_size)) == (kind, segmenter)


def test_sam_is_too_heavy_for_tta():
    assert [planned(masks=True, segmenter_iou=iou, **UNIFORM).settings.tta for iou in (0.5, 0.9)] == [True, False]


def test_any_data_gets_valid_settings_that_keep_what_was_asked():
    chance = random.Random(0)
    options = [{"minutes": 0.01}, {"minutes": 1e4}, {"epochs": 1}, {"tile": 50}, {"image_size": 32}, {"masks": False}]
    for _ in range(500):
        asked = chance.choice(options) | {"seed": 5}
        made = planned(
            asked | {"plan_for": chance.choice(["cpu", "gpu"])},
            **{name: round(10 ** chance.uniform(0.1, 6)) for name in ("images", "photo_size")},
            **{name: chance.random() ** 3 for name in ("small_object", "aspect", "similarity", "detector_ap")},
            masks=True,
            segmenter_iou=chance.random(),
        )
        assert asked.items() <= dict(made.settings).items()
        assert [decision.subject for decision in made.decisions][:3] == ["Start", "Input size", "Budget"]


def test_a_setting_of_one_kind_is_refused(tmp_path):
    with pytest.raises(UserError, match="`learning_rate` depends on the kind"):
        write_project(tmp_path, path="data", models={"m": {"kind": "auto", "learning_rate": 0.1}})


def test_the_statistics_leave_crowds_out():
    rows = [("a", "cat", 0, 0, 10, 10), ("a", "cat", 0, 0, 10, 10), ("b", "dog", 0, 0, 10, 10)]
    statistics = TrainStatistics.of(labelled(rows, size=200, is_crowd=[False, False, True], rle=[None, None, "x"]))
    assert dict(statistics) == {
        "images": 2,
        "objects": 2,
        "classes": ["cat"],
        "masks": False,
        "crowded_image": 2,
        "small_object": 0.05,
        "photo_size": 200,
        "aspect": 1,
    }


def hashed(path):
    dataset, _ = read(path)
    images = dataset.images.assign(content_hash=dataset.images.path.map(file_hash))
    return dataset.of_images(images.sort_values("content_hash")[:12])


@pytest.mark.thorough
def test_the_probe_tells_photos_of_animals_from_blood_smears(real_data, monkeypatch):
    monkeypatch.setattr(probe, "DETECTOR_IMAGES", 4)
    raccoons = hashed(real_data / "raccoon")
    smears = hashed(real_data / "bccd")
    detector = starts.probed_detector(TrainStatistics.of(raccoons))
    assert probe.detector_ap(detector, smears) < 0.1 < 0.3 < probe.detector_ap(detector, raccoons)
    assert probe.similarity(starts.ENCODER, raccoons) < 0.6 < 0.9 < probe.similarity(starts.ENCODER, smears)
    assert probe.similarity(starts.ENCODER, smears.of_images(smears.images[:1])) == 1


def test_the_probe_tells_masks_of_whole_objects_from_stripes(shapes, monkeypatch):
    monkeypatch.setattr(probe, "SEGMENTER_IMAGES", 2)
    whole = hashed(shapes)
    sizes = whole.objects_with_images()[["height", "width"]].to_numpy()
    stripes = [encoded(np.indices(size)[0] % 9 < 3) for size in sizes]
    striped = replace(whole, instances=whole.instances.assign(rle=stripes))
    assert probe.segmenter_iou(starts.SEGMENTER, striped) < 0.5 < 0.8 < probe.segmenter_iou(starts.SEGMENTER, whole)


def test_it_trains_what_it_chose_and_its_report_says_why(tmp_path, shapes, monkeypatch):
    for name in ("DETECTOR_IMAGES", "SEGMENTER_IMAGES"):
        monkeypatch.setattr(probe, name, 1)
    monkeypatch.setattr("detection_assets.models.auto.plan.FAMILIAR_AP", 2)  # DETR would take minutes
    model = {"kind": "auto", "image_size": 64, "epochs": 1, "masks": False}
    data = write_project(tmp_path, path=str(shapes), models={"m": model})
    run_data(data)
    pipeline = ModelPipeline(data, "m")
    assert pipeline.targets().artifact.facts.image_size == 64
    assert pipeline.model().card.kind == "grid"
    page = pipeline.report()[1].read_text()
    assert "What auto chose" in page
    assert "The images are so alike" in page
