import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from detection_assets_tests import support

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DETECTION_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        unavailable("DETECTION_TEST_DATA does not name the folder of public datasets")
    return Path(folder).resolve()


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        unavailable("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        yield launched
        launched.close()


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, where Dagster's telemetry is off."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DETECTION_PROJECT", raising=False)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}\n")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Sixty of the demo's synthetic images. Tests that change them take a copy."""
    from detection_assets.formats import demo

    folder = tmp_path_factory.mktemp("shapes")
    demo.generate(folder, count=60)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, shapes):
    """A project with a briefly trained, exported and promoted `grid`, and a class named `<script>`."""
    folder = tmp_path_factory.mktemp("trained")
    renames = {"star": "<script>alert(1)</script>"}
    models = {"grid": {"image_size": 128, "epochs": 22}}
    data = support.write_project(folder, path=str(shapes), rename_classes=renames, models=models)
    support.run_all(data)
    return data
