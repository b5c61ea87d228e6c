import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest

from detection_assets.orchestration.project_defs import build_defs
from detection_assets.project import load_project
from detection_assets_tests.support import (
    TINY,
    command,
    current_model,
    materialise_command,
    voc_image,
    write,
    write_project,
)


def materialise(selection, *options):
    return subprocess.run([*materialise_command(selection), *options], capture_output=True, text=True)


def sql(query):
    return json.loads(command("sql", query, "--json").stdout)


def test_every_asset_is_described_and_nothing_imports_torch(tmp_path):
    write_project(tmp_path, path="data", unlabelled="new", models={"a-1": {}, "b": {"kind": "yolo_v1"}})
    specs = build_defs(load_project()).resolve_all_asset_specs()
    keys = {spec.key.to_user_string() for spec in specs}
    stages = ["targets", "model", "predictions", "metrics", "report", "export", "submission"]
    own = ["files", "annotations", "masks", "splits", "audit", "profile", "leaderboard", "champion", "suggestions"]
    own += ["suspects", "catalog"]
    assert keys == {
        "catalog",
        *(f"d/{stage}" for stage in own),
        *(f"d/{model}/{stage}" for model in ("a-1", "b") for stage in stages),
    }
    assert all(spec.description and spec.kinds for spec in specs)
    assert {spec.group_name for spec in specs if spec.key.path[0] == "d"} == {"d", "d/a_1", "d/b"}
    script = (
        "import sys, detection_assets.definitions, detection_assets.commands.scoring; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.thorough
def test_run_config_overrides_settings_and_forces_a_retrain(tmp_path, shapes):
    data = write_project(tmp_path, path=str(shapes), models={"m": TINY})
    defs = build_defs(load_project())

    def run(**config):
        selection = dg.AssetSelection.assets(["d", "m", "report"]).upstream()
        assert dg.materialize(
            defs.assets,
            resources=defs.resources,
            selection=selection,
            run_config={"ops": {"d__m__model": {"config": config}}},
        ).success
        return current_model(data, "m")

    first, changed = run(), run(epochs=2, image_size=96)
    assert (changed.provenance.training.epochs, changed.card.image_size) == (2, 96)
    assert (
        'Run overrides<td class="text">image_size: 96, epochs: 2' in (tmp_path / "store/reports/d/m.html").read_text()
    )
    assert run().version == first.version
    assert sql("SELECT epoch FROM epochs") == [{"epoch": 1}]
    assert run(force=True).version not in (first.version, changed.version)


def test_a_crippled_model_fails_ci_on_an_empty_store_with_its_report_written(tmp_path, trained, shapes):
    shutil.copytree(trained.store.root, tmp_path / "store", symlinks=True)
    entry = {
        "path": str(shapes),
        "rename_classes": trained.settings.rename_classes,
        "gate": {"baseline": "baseline.json"},
    }
    write_project(tmp_path, **entry, models={"grid": TINY})
    assert command("baseline", "d").returncode == 0
    shutil.rmtree(tmp_path / "store")
    run = materialise("*d/grid/report")
    assert run.returncode == 1
    assert "under its floor" in run.stderr
    assert "Gate failed" in (tmp_path / "store/reports/d/grid.html").read_text()


@pytest.mark.thorough
def test_two_runs_at_once_train_one_model(tmp_path, shapes):
    write_project(tmp_path, path=str(shapes), models={"m": TINY})
    dg.DagsterInstance.get()  # its first use creates its database
    runs = [subprocess.Popen(materialise_command("*d/m/metrics"), stderr=subprocess.PIPE, text=True) for _ in range(2)]
    with ThreadPoolExecutor() as readers:  # both at once, or the lock's holder could block on its full pipe
        logs = "".join(readers.map(lambda run: run.communicate()[1], runs))
    assert [run.returncode for run in runs] == [0, 0]
    assert logs.count("Epoch 1 of") == 1


def test_a_broken_annotation_fails_the_run_by_name_and_the_profile_is_still_written(tmp_path):
    for name in "abcd":
        file = voc_image(tmp_path / "data", name)
    write(file, "<annotation><object>")
    write_project(tmp_path, path="data")
    run = materialise("*")
    assert run.returncode == 1
    assert "d.xml: it is not valid XML" in run.stderr
    assert (tmp_path / "store/reports/d/profile.html").exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"path": "gone"}, "gone does not exist"), ({"path": ".", "epochs": 1}, "unknown key `epochs`")],
)
def test_a_bad_project_exits_non_zero_with_its_cause(tmp_path, entry, message):
    write(tmp_path / "detection.yaml", json.dumps({"datasets": {"d": entry}}))
    run = materialise("*")
    assert run.returncode != 0
    assert message in run.stderr
