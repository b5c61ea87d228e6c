"""The backup of a project that the first release made. `benchmarks/upgrade.py` checks a whole store, cache and all."""

import json
import subprocess
import tarfile

import pytest

from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets_tests.support import command, materialise_command, run_data, write

COLUMNS = ["class_name", "score", "x1", "y1", "x2", "y2"]


@pytest.fixture
def expected(real_data, tmp_path, monkeypatch):
    """What that release read from it. The project is unpacked, and is the current folder."""
    with tarfile.open(real_data / "store_format_1/project.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "project")
    return json.loads((real_data / "store_format_1/expected.json").read_text())


def sql(query):
    return json.loads(command("sql", query, "--json").stdout)


def predicted():
    rows = json.loads(command("predict", "parts", "data/images/p1.png", "--json").stdout)
    return [{column: row[column] for column in COLUMNS} for row in rows]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_is_read_whole_without_being_written_to(expected, tmp_path):
    before = files_of(tmp_path / "project/store")
    detections = [pytest.approx(row, abs=1e-3) for row in expected["predictions_for_p1"]]
    assert predicted() == detections
    for engine in ("onnx", "torch"):
        found = Predictor("store/champions/parts", engine=engine).predict("data/images/p1.png")
        assert found[COLUMNS].to_dict("records") == detections
    assert sql("SELECT version, decision FROM releases") == expected["releases"]
    assert sql("SELECT count(*) AS rows FROM metric_history") == [{"rows": expected["history_rows"]}]
    assert files_of(tmp_path / "project/store") == before


def test_it_rolls_back(expected, tmp_path):
    first = expected["releases"][0]["version"]
    assert f"grid {first} again" in command("rollback", "parts").stdout
    assert (tmp_path / "project/store/champions/parts").resolve().name == f"grid-{first}"
    assert sql("SELECT version, decision FROM releases")[:2] == expected["releases"]
    assert predicted() != [pytest.approx(row, abs=1e-3) for row in expected["predictions_for_p1"]]


def test_a_run_on_its_backup_keeps_its_splits_history_and_champion(expected, tmp_path):
    store = tmp_path / "project/store"
    kept = files_of(store / "history") | files_of(store / "releases")
    (store / "detection-store.json").unlink()
    (store / "champions/parts").unlink()
    # Without a cache it trains again, and no luck of that training may beat the champion here.
    project = tmp_path / "project/detection.yaml"
    write(
        project, project.read_text().replace("    models:", "    gate: {floors: [{min: 1, metric: none}]}\n    models:")
    )
    run = subprocess.run(materialise_command("*parts/champion"), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert f"Starting from the champion, {expected['releases'][1]['version']}" in run.stderr
    assert {row["image_id"]: row["split"] for row in sql("FROM images")} == expected["splits"]
    assert kept.items() <= (files_of(store / "history") | files_of(store / "releases")).items()
    assert (store / "champions/parts").resolve().name == f"grid-{expected['releases'][1]['version']}"
    assert json.loads((store / "detection-store.json").read_text()) == {"format": 2}
    assert command("rollback", "parts").returncode == 0


def test_its_champion_takes_new_ids_and_is_checked_from_then_on(expected, tmp_path):
    labels = tmp_path / "project/data/labels.json"
    document = json.loads(labels.read_text())
    for entry in document["categories"]:
        entry["id"] += 10
    for entry in document["annotations"]:
        entry["category_id"] += 10
    write(labels, json.dumps(document))
    run_data(dataset := DatasetPipeline.open("parts"))
    assert [decision.decision for decision in promote_best(dataset)] == ["updated"]
    assert json.loads((tmp_path / "project/store/detection-store.json").read_text()) == {"format": 2}
    assert {row["image_id"]: row["split"] for row in sql("FROM images")} == expected["splits"]
    assert Predictor("store/champions/parts").card.class_ids == {"nut": 11, "bolt": 12}
    assert predicted() == [pytest.approx(row, abs=1e-3) for row in expected["predictions_for_p1"]]
    weights = tmp_path / f"project/store/releases/parts/grid-{expected['releases'][0]['version']}/weights.safetensors"
    write(weights, weights.read_bytes()[:-4] + b"1234")
    assert "weights.safetensors is damaged" in command("rollback", "parts").stderr
