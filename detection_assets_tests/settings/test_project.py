from pathlib import Path

import pytest

from detection_assets.errors import UserError
from detection_assets.models.grid.settings import GridSettings
from detection_assets.project import append_dataset, create_project, load_project
from detection_assets_tests.support import write


def test_no_project_names_init():
    with pytest.raises(UserError, match="detection-assets init"):
        load_project()


def test_paths_start_at_the_project_file(tmp_path, monkeypatch):
    text = b"\xef\xbb\xbfdatasets:\r\n  2024: {path: ../x, rename_classes: {1: no}}\r\n"
    monkeypatch.setenv("DETECTION_PROJECT", str(write(tmp_path / "sub/p.yaml", text)))
    project = load_project()
    dataset = project.datasets["2024"]
    assert (project.output, dataset.path) == (tmp_path / "sub/data/store", tmp_path / "x")
    assert dataset.rename_classes == {"1": "no"}
    assert dataset.models == {"grid": GridSettings()}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{}", "exactly one of `path`"),
        ("{paht: x}", r"unknown key `paht` \(did you mean `path`\?\); the keys are path, source"),
        ("{path: x, format: xml}", "datasets.d.format: .*'rle_csv', 'voc'"),
        ("{path: x, models: {m: {kind: ssd}}}", "'grid', 'yolo_v1', 'mask_rcnn'"),
        ("{path: x, models: {m: {epochs: 0}}}", "epochs: .*greater than or equal to 1"),
        ("{path: x, models: {m: {image_size: 300}}}", "image_size: .*multiple of 32"),
        ("{path: x, models: {m: {devices: 3, batch_size: 8}}}", "multiple of `devices`"),
        ("{path: x, models: {m: {tta: true, augment: false}}}", "`tta` needs"),
        ("{path: x, models: {m: {weights: a.safetensors}}}", "`weights` needs the `backbone`"),
        ("{path: x, models: {m: {kind: huggingface}}}", "checkpoint: Field required"),
        ("{path: x, models: {m: {kind: huggingface, checkpoint: a/b, size: small}}}", "do not apply"),
        ("{path: x, models: {a: {}, m: {kind: ensemble, members: [a, b]}}}", "different ones of a"),
        ("{path: x, models: {a: {}, m: {kind: ensemble, members: [a, m]}}}", "different ones of a"),
        ("{path: x, models: {m: {search: {space: {seed: [1]}}}}}", "a budget"),
        ("{path: x, models: {m: {search: {trials: 2, space: {rate: [1]}}}}}", "cannot hold `rate`"),
        ("{path: x, models: {m: {search: {trials: 2, space: {image_size: [64, 70]}}}}}", "holds 70"),
        ("{path: x, models: {m: {search: {trials: 2, space: {seed: {min: 3, max: 1}}}}}}", "under `max`"),
        ("{path: x, models: {m: {weights: w.pt}}}", "safetensors"),
        ("{path: x, models: {m: {kind: yolo_v1, backbone: darknet, pretrained: true}}}", "no published weights"),
        ("{path: x, models: {masks: {}}}", "takes the name"),
        ("{path: x, models: {profile: {}}}", "takes the name"),
        ("{path: x, models: {a-b: {}, A_b: {}}}", "too alike"),
        ("{path: x, models: {../up: {}}}", "ASCII letters"),
        ("{path: data/store/x}", "inside `output`"),
        ("{path: x, group_by: '('}", "regular expression"),
        ("{path: x, timezone: Mars}", "IANA"),
        ("{path: x, gate: {models: [other]}}", "names other"),
        ("{path: x, path: y}", "duplicate key"),
        ("{path: [", "not valid YAML"),
    ],
)
def test_a_bad_project_names_the_key_and_the_choices(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        load_project(write(tmp_path / "detection.yaml", f"datasets:\n  d: {entry}\n"))


def test_a_run_can_swap_the_kind_of_budget():
    settings = GridSettings(minutes=5)
    changed = settings.overridden(settings.model_dump(mode="json") | {"epochs": 3})
    assert (changed.epochs, changed.minutes) == (3, None)


def test_a_run_changes_one_of_two_budgets_alone():
    changed = GridSettings(minutes=5, epochs=9).overridden({"epochs": 3})
    assert (changed.epochs, changed.minutes) == (3, 5)


def test_adding_keeps_comments_and_init_overwrites_nothing(tmp_path):
    create_project(tmp_path)
    append_dataset(tmp_path / "detection.yaml", "cells", {"path": "a: b"})
    assert "# synthetic shapes" in (tmp_path / "detection.yaml").read_text()
    assert load_project().datasets["cells"].path == tmp_path / "a: b"
    assert (tmp_path / "dagster.yaml").read_text() == "telemetry: {enabled: false}\n"
    with pytest.raises(UserError, match="already exists"):
        create_project(tmp_path)


def test_the_checkouts_project_is_the_starter(tmp_path):
    for path in create_project(tmp_path / "new"):
        assert path.read_text() == (Path(__file__).parents[2] / path.name).read_text()


@pytest.mark.parametrize(
    ("given", "gpu", "expected"),
    [
        ({}, False, ("mobilenetv4_conv_small.e2400_r224_in1k", 64)),
        ({"pretrained": False}, True, ("convnext_atto.d2_in1k", 96)),
        ({"size": "small", "channels": 32}, True, ("mobilenetv4_conv_small.e2400_r224_in1k", 32)),
        ({"size": "large", "backbone": "resnet18"}, False, ("resnet18", 128)),
    ],
)
def test_a_size_fills_in_what_is_unset(given, gpu, expected):
    sized = GridSettings(**given).sized(gpu=gpu)
    assert (sized.backbone, sized.channels) == expected


def test_a_search_leaves_a_runs_override_alone():
    settings = GridSettings(search={"space": {"seed": [1, 2], "epochs": [1, 2]}, "trials": 2})
    assert list(settings.overridden({"epochs": 5}).search.space) == ["seed"]
    assert settings.overridden({"epochs": 5, "seed": 7}).search is None
