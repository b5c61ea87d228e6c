import copy
import gc
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import load_project
from detection_assets_tests import support

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # a worker holds PyTorch, Dagster and transformers, so each full collection is slow

# A shell's background job ignores SIGINT, and so would the processes that tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_manual.py", "test_sequences.py"))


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


@contextmanager
def server(command, port):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            support.wait_for(listening, 60)
            yield
        finally:
            process.send_signal(signal.SIGINT)


@pytest.fixture
def receiver():
    """A webhook's URL on loopback, and the bodies that are posted to it."""
    posts = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with support.serving(Hook) as url:
        yield url, posts


@pytest.fixture(scope="session")
def redis_url():
    if not shutil.which("redis-server"):
        unavailable("redis-server is not on the PATH")
    port = support.free_port()
    with server(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""], port):
        yield f"redis://127.0.0.1:{port}/0"


@pytest.fixture(scope="session")
def postgres_url():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        unavailable("PostgreSQL is not installed")
    port, root = support.free_port(), os.geteuid() == 0
    user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"] if root else []  # it refuses root
    with tempfile.TemporaryDirectory() as folder:
        if root:
            shutil.chown(folder, "postgres")
        subprocess.run([*user, initdb, "-D", folder, "-U", "dagster", "-A", "trust", "--no-sync"], check=True, cwd="/")
        postgres = [*user, Path(initdb).with_name("postgres"), "-D", folder, "-F", "-h", "127.0.0.1", "-k", ""]
        with server([*postgres, "-p", str(port)], port):
            yield f"postgresql://dagster@127.0.0.1:{port}/postgres"


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, where Dagster's telemetry is off."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DETECTION_PROJECT", raising=False)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}\n")


@contextmanager
def made_once(tmp_path_factory, name):
    """A folder that all workers share, and whether this one is the first to have it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(f"{folder}.lock"):
        is_new = not folder.exists()
        folder.mkdir(exist_ok=True)
        yield folder, is_new


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Sixty of the demo's synthetic images. Tests that change them take a copy."""
    from detection_assets.formats import demo

    with made_once(tmp_path_factory, "shapes") as (folder, is_new):
        if is_new:
            demo.generate(folder, count=60)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, shapes):
    """A project with a briefly trained, exported and promoted `grid`, and a class named `<script>`."""
    renames = {"star": "<script>alert(1)</script>"}
    models = {"grid": {"image_size": 128, "epochs": 22}}
    with made_once(tmp_path_factory, "trained") as (folder, is_new):
        if is_new:
            support.run_all(support.write_project(folder, path=str(shapes), rename_classes=renames, models=models))
    own = shutil.copytree(folder, tmp_path_factory.mktemp("trained") / "project", symlinks=True)
    return DatasetPipeline.open("d", load_project(own / "detection.yaml"))


@pytest.fixture
def trainings(monkeypatch):
    """The jobs that have been trained in this process, from now on."""
    from detection_assets.training import recipe

    jobs = []
    fit = recipe.fit
    monkeypatch.setattr(recipe, "fit", lambda job, *rest: jobs.append(job) or fit(job, *rest))
    return jobs


@pytest.fixture(scope="session")
def plugin_site(tmp_path_factory):
    """A folder into which pip has installed the manual's example package."""
    package = tmp_path_factory.mktemp("plugins")
    for name, text in support.manual_files("development.md").items():
        if name != "detection.yaml":
            support.write(package / "source" / name, text)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", package / "site"]
    subprocess.run([support.SCRIPTS / "pip", "install", *options, package / "source"], check=True)
    return package / "site"


@pytest.fixture
def plugins(plugin_site, monkeypatch):
    """The manual's example package is installed, for the processes that the test starts."""
    monkeypatch.setenv("PYTHONPATH", str(plugin_site), prepend=os.pathsep)


@pytest.fixture(scope="session")
def first_world(tmp_path_factory):
    """A world after its first run, and a copy of its folder."""
    from detection_assets_tests.sequences import stand_ins
    from detection_assets_tests.sequences.episodes import run
    from detection_assets_tests.sequences.world import World

    made = World(tmp_path_factory.mktemp("world"), random.Random(0), stand_ins.Machine())
    with stand_ins.standing_in(made.machine):
        run(made)
    return made, shutil.copytree(made.home, tmp_path_factory.mktemp("world") / "copy", symlinks=True)


@pytest.fixture
def world(first_world):
    """A small project with stand-ins for training, which has been run once. Its cache holds paths, so it stays put."""
    from detection_assets_tests.sequences import stand_ins

    made, folder = copy.deepcopy(first_world)
    shutil.rmtree(made.home)
    shutil.copytree(folder, made.home, symlinks=True)
    with stand_ins.standing_in(made.machine):
        yield made
