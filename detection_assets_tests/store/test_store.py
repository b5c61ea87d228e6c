import errno
import os
import shutil
import subprocess
import sys

import duckdb
import pytest

from detection_assets.errors import UserError
from detection_assets.store import cache
from detection_assets.store.artifacts import MARKER, Store
from detection_assets.store.views import connect, write_catalog
from detection_assets_tests.support import voc_image, write, write_project

VIEWS = ["images", "instances", "problems", "epochs", "predictions", "metrics", "metric_history", "releases"]


def test_a_fingerprint_is_built_once_unless_forced(tmp_path):
    store, calls = Store(tmp_path / "s"), []

    def build(inputs, **options):
        return store.build("d/x", inputs, lambda folder: calls.append(1) or {"call": len(calls)}, **options)

    calls_seen = [build(1), build(1), build(2), build(1, force=True), build(1)]
    assert [artifact.facts["call"] for artifact in calls_seen] == [1, 1, 2, 3, 3]
    assert store.current("d/x").facts == {"call": 3}


def test_a_full_disk_leaves_what_was_published(tmp_path):
    store = Store(tmp_path / "s")
    good = store.build("d/x", 1, lambda folder: {"good": True})

    def fill(folder):
        write(folder / "half", "…")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        store.build("d/x", 2, fill)
    assert store.current("d/x").facts == {"good": True}
    assert [path.name for path in store.home("d/x").iterdir() if path.is_dir()] == [good.version]


def test_a_newer_store_is_refused(tmp_path):
    write(tmp_path / MARKER, '{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        Store(tmp_path)


def test_an_edit_is_seen_at_the_same_size_and_modification_time(tmp_path, monkeypatch):
    file = write(tmp_path / "a.txt", "1 .5 .5 .1 .1")
    before, first = file.stat(), cache.content_hashes(tmp_path / "cache", [str(file)])
    file.write_text("2 .5 .5 .1 .1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.content_hashes(tmp_path / "cache", [str(file)]) != first


def test_only_new_keys_are_worked_on(tmp_path):
    assert cache.cached(tmp_path / "c", {"a": "x"}, str.upper) == ({"a": "X"}, 1)
    assert cache.cached(tmp_path / "c", {"a": "ignored", "b": "y"}, str.upper) == ({"a": "X", "b": "Y"}, 1)


@pytest.mark.parametrize("view", VIEWS)
def test_views_exist_before_anything_is_materialised(tmp_path, view):
    assert connect(Store(tmp_path / "s"), {"d": ["m"]}).execute(f"SELECT dataset FROM {view}").fetchall() == []


def test_the_catalog_is_replaced_under_an_open_reader_and_a_stale_log(tmp_path):
    home = tmp_path / "it's [odd] k=v"
    voc_image(home / "data", "a")
    data = write_project(home, path="data")
    path, rows = write_catalog(data.store, {"d": []})
    assert rows["images"] == 0
    script = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); "
    script += "c.execute('CREATE TABLE mine AS SELECT 1'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        data.files(), data.annotations(), data.masks()
        write_catalog(data.store, {"d": []})
        user.kill()
    with duckdb.connect(path) as catalog:
        assert catalog.execute("SELECT dataset, image_id, width, split FROM images").fetchall() == [
            ("d", "a", 40, None)
        ]


def test_forcing_goes_on_after_earlier_attempts_are_pruned(tmp_path):
    store = Store(tmp_path / "s")
    attempts = [store.build("d/x", 1, lambda folder: {}, force=True) for _ in range(3)]
    shutil.rmtree(attempts[0].folder)
    assert store.build("d/x", 1, lambda folder: {}, force=True).version == f"{attempts[0].version}-0003"
