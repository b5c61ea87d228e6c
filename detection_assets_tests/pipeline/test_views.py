import subprocess
import sys

import duckdb
import pytest

from detection_assets.pipeline.views import connect, write_catalog
from detection_assets_tests.support import current, run_data, voc_image, write, write_project

VIEWS = ["images", "instances", "problems", "epochs", "predictions", "metrics", "metric_history", "releases"]


@pytest.mark.parametrize("view", VIEWS)
def test_views_exist_before_anything_is_materialised(tmp_path, view):
    assert connect(write_project(tmp_path, path="data").project).execute(f"SELECT dataset FROM {view}").fetchall() == []


def test_the_catalog_is_replaced_under_an_open_reader_and_a_stale_log(tmp_path):
    home = tmp_path / "it's [odd] k=v"
    voc_image(home / "data", "a")
    data = write_project(home, path="data")
    path, rows = write_catalog(data.project)
    assert rows["images"] == 0
    script = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); "
    script += "c.execute('CREATE TABLE mine AS SELECT 1'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        data.files(), data.annotations(), data.masks()
        write_catalog(data.project)
        user.kill()
    with duckdb.connect(path) as catalog:
        assert catalog.execute("SELECT dataset, image_id, width, split FROM images").fetchall() == [
            ("d", "a", 40, None)
        ]


def test_only_the_view_of_a_damaged_table_fails_and_it_says_how_to_mend_it(tmp_path):
    voc_image(tmp_path / "data", "a")
    run_data(data := write_project(tmp_path, path="data"))
    write(current(data, "splits").folder / "images.parquet", "")
    connection = connect(data.project)
    with pytest.raises(duckdb.Error, match=r"images.parquet is damaged. Materialise '\*d/splits'"):
        connection.execute("SELECT count(*) FROM images").fetchall()
    assert connection.execute("SELECT count(*) FROM instances").fetchall() == [(1,)]
    run_data(data)
    assert connect(data.project).execute("SELECT count(*) FROM images").fetchall() == [(1,)]
