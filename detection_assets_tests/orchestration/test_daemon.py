"""The real web server and daemon, as `make ui` starts them."""

import signal
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import dagster as dg
import pytest

from detection_assets.formats import demo
from detection_assets.project import create_project
from detection_assets.state.registry import Registry
from detection_assets_tests.support import (
    SCRIPTS,
    TINY,
    command,
    current_model,
    free_port,
    materialise_command,
    wait_for,
    write_project,
)


@contextmanager
def dagster_dev(folder):
    for path in create_project(folder / "starter"):
        if path.name != "detection.yaml":
            path.replace(folder / path.name)
    port = free_port()

    def ready():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/server_info").status == 200

    with subprocess.Popen([SCRIPTS / "dagster", "dev", "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            wait_for(ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.send_signal(signal.SIGINT)


def finished(count):
    runs = dg.DagsterInstance.get().get_runs()
    return len(runs) >= count and all(run.is_finished for run in runs) and [run.is_success for run in runs[::-1]]


def test_the_ui_launches_the_job_with_changed_epochs(tmp_path, shapes, browser):
    data = write_project(tmp_path, path=str(shapes), models={"m": TINY | {"kind": "yolo_v1"}})
    with dagster_dev(tmp_path) as url:
        page = browser.new_page(viewport={"width": 1800, "height": 1100})
        page.set_default_timeout(60_000)
        page.route("**/*", lambda route: route.continue_() if route.request.url.startswith(url) else route.abort())
        page.add_init_script("localStorage.setItem('communityNux', '1')")
        page.goto(f"{url}/locations/detection_assets.definitions/jobs/d_job")
        page.get_by_role("button", name="Materialize all").click(modifiers=["Shift"])
        editor = page.locator(".CodeMirror", has_text="d__m__model").last
        editor.evaluate(
            "({CodeMirror: editor}) => editor.setValue(editor.getValue().replace('epochs: 1', 'epochs: 2'))"
        )
        page.wait_for_timeout(2000)  # the editor reports changes after a pause
        page.get_by_role("button", name="Materialize").last.click()
        assert wait_for(lambda: finished(1)) == [True]
    assert current_model(data, "m").provenance.training.epochs == 2


@pytest.mark.thorough
def test_new_labels_retrain_and_promote_with_nobody_watching(tmp_path, receiver):
    url, posts = receiver
    demo.generate(tmp_path / "data", count=12)
    models = {"m": {"image_size": 96, "epochs": 4, "masks": False, "attributes": False}}
    data = write_project(tmp_path, {"webhook": url}, path="data", watch=True, settle_seconds=6, models=models)
    registry = Registry(data.state)

    def decisions():
        return [(release.model, release.decision) for release in registry.releases()]

    with dagster_dev(tmp_path):
        assert wait_for(lambda: finished(1)) == [True]
        first = registry.link.resolve()
        demo.generate(tmp_path / "data", count=140)
        assert wait_for(lambda: finished(2)) == [True, True]
        assert decisions() == [("m", "promoted")] * 2
        assert registry.link.resolve() != first

        (tmp_path / "data").rename(tmp_path / "unmounted")
        wait_for(lambda: len(posts) == 3)
    assert [post["event"] for post in posts] == ["promoted", "promoted", "failed"]
    assert "data does not exist" in posts[2]["text"]

    (tmp_path / "unmounted").rename(tmp_path / "data")
    assert command("rollback", "d").returncode == 0
    night = subprocess.run(materialise_command("*"), capture_output=True, text=True, check=True)
    assert "Epoch 1 of" not in night.stderr
    assert decisions()[2:] == [("m", "rolled_back")]
    assert registry.link.resolve() == first
