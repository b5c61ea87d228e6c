"""The worked example in the manual, installed and run as its reader would."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import detection_assets
from detection_assets.models.kinds import kind_names
from detection_assets_tests.support import command, manual_files, materialise_command, read, write


@pytest.mark.usefixtures("plugins")
def test_a_format_and_a_kind_from_another_package_go_from_labels_to_a_champion(tmp_path, shapes):
    assert "cannot hold masks" in command("convert", shapes, "data", "--to", "box_list").stdout
    with (tmp_path / "data/labels.boxes").open("a") as labels:
        labels.write("synthetic_0000.jpg disc 1 2 three 4\n")
    write(
        tmp_path / "detection.yaml",
        manual_files("development.md")["detection.yaml"].replace("datasets:", "output: store\ndatasets:"),
    )
    run = subprocess.run(materialise_command("*"), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    def sql(query):
        return [list(row.values()) for row in json.loads(command("sql", query, "--json").stdout)]

    assert sql("SELECT count(*) FROM instances") == [[len(read(shapes)[0].instances)]]
    assert sql("SELECT kind, message FROM problems") == [["bad_row", "a row needs a class and four numbers"]]
    assert sql("SELECT model, decision FROM releases") == [["small", "promoted"]]
    [[first], [last]] = sql("SELECT loss FROM epochs WHERE epoch IN (1, 30) ORDER BY epoch")
    assert last < 0.75 * first
    assert json.loads((tmp_path / "store/champions/parts/card.json").read_text())["network"] == {"width": 48}
    found = command("predict", "parts", shapes / "train/synthetic_0003.jpg", "--json", "--min-score", 0)
    assert json.loads(found.stdout)


def test_a_kind_that_is_not_installed_is_named(tmp_path):
    write(tmp_path / "detection.yaml", manual_files("development.md")["detection.yaml"])
    assert "there is no `kind` 'centres'; the kinds are 'grid'" in command("sql", "SELECT 1").stderr


def test_no_code_outside_models_names_a_kind():
    package = Path(detection_assets.__file__).parent
    kinds = "|".join(kind_names())
    named = re.compile(rf"""["'/]({kinds})["'/]|models\.({kinds})\b""")
    outside = [path for path in package.rglob("*.py") if not path.is_relative_to(package / "models")]
    assert len(outside) > 100
    assert [path.name for path in outside if named.search(path.read_text())] == []
