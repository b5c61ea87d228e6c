"""`prelabel`, a real Label Studio server, `add --to` and a retraining, on balloon. Datumaro reads the CVAT form."""

import argparse
import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from benchmarks.common import SCRIPTS, measured, project, real_data
from detection_assets import read
from detection_assets.geometry.boxes import XYXY
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline

NO_TELEMETRY = {"COLLECT_ANALYTICS": "0", "LATEST_VERSION_CHECK": "0", "SENTRY_DSN": "", "FRONTEND_SENTRY_DSN": ""}
NEW_BOX = [101, 52, 303, 254]
DATUMARO = """
import sys, datumaro
dataset = datumaro.Dataset.import_from(sys.argv[1], "cvat")
masks = [each.image.sum() for item in dataset for each in item.annotations if each.type.name == "mask"]
print(sum(item.media.has_data for item in dataset), len(masks), sum(masks))
"""


def command(*arguments):
    print(
        f"$ detection-assets {' '.join(map(str, arguments))}\n{measured(SCRIPTS / 'detection-assets', *arguments)[2]}"
    )


@contextmanager
def label_studio(program, data_folder, photos):
    """A server on loopback, as a function that calls its API."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex(20)

    def call(method, path, body=None):
        headers = {"Authorization": f"Token {token}", "Content-Type": "application/json"}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", content, headers, method=method)
        with urllib.request.urlopen(request) as response:
            return json.load(response) if "json" in response.headers["Content-Type"] else response.read()

    account = ["--username", "user@example.com", "--password", token, "--user-token", token]
    place = ["--internal-host", "127.0.0.1", "--port", str(port), "--data-dir", data_folder, "--no-browser"]
    files = {"LOCAL_FILES_SERVING_ENABLED": "true", "LOCAL_FILES_DOCUMENT_ROOT": str(photos)}
    start = [program, "start", "--enable-legacy-api-token", *account, *place]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(start, env=os.environ | NO_TELEMETRY | files, **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    call("GET", "/api/projects")
                    break
                time.sleep(1)
            yield call
        finally:
            server.terminate()


def corrected(call, batch):
    """In each task, the first object stays, the others go, and a box is drawn. Returns the export."""
    config = (batch / "label_config.xml").read_text()
    key = call("POST", "/api/projects", {"title": "balloons", "label_config": config})["id"]
    call("POST", "/api/storages/localfiles", {"project": key, "path": str(batch / "images")})
    call("POST", f"/api/projects/{key}/import", json.loads((batch / "tasks.json").read_text()))
    sizes = {Path(row.path).name: (row.width, row.height) for row in read(batch).images.itertuples()}
    for task in call("GET", f"/api/projects/{key}/export?exportType=JSON"):
        name = task["data"]["image"].rpartition("/")[2]
        assert call("GET", task["data"]["image"]) == (batch / "images" / name).read_bytes()
        width, height = sizes[name]
        x1, y1, x2, y2 = 100 * np.array(NEW_BOX) / [width, height, width, height]
        value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rectanglelabels": ["object"]}
        box = {"id": "drawn", "from_name": "rectangle", "to_name": "image", "type": "rectanglelabels", "value": value}
        [annotation] = task["annotations"]
        result = [*annotation["result"][:1], box | {"original_width": width, "original_height": height}]
        call("PATCH", f"/api/annotations/{annotation['id']}/", {"result": result})
    return call("GET", f"/api/projects/{key}/export?exportType=JSON")


def main(folder, options):
    balloon = real_data() / "balloon"
    data = project(folder, path=balloon / "train", models={"m": {"image_size": 256, "epochs": 25}})
    command("run")
    before = ModelPipeline(data, "m").current_model().version
    for label_format in ("label_studio", "cvat"):
        command("prelabel", "d", balloon, folder / label_format, "--to", label_format, "--top", 8)
    batch = folder / "label_studio"
    sent = read(batch).objects_with_images()
    by_datumaro = measured(options.datumaro_python, "-c", DATUMARO, folder / "cvat")[2].split()[-3:]
    assert list(map(int, by_datumaro)) == [8, len(sent), sent.area.sum()], by_datumaro
    print("Datumaro reads {} photos, and {} masks of {} pixels".format(*by_datumaro))

    with label_studio(options.label_studio, folder / "server", batch) as call:
        (folder / "downloads").mkdir()
        (folder / "downloads/export.json").write_text(json.dumps(corrected(call, batch)))
    command("add", folder / "downloads/export.json", "--to", "d", "--name", "week1", "--images", batch)
    back = DatasetPipeline.open("d").dataset().objects_with_images().query("source == 'week1'")
    assert np.allclose(back.loc[back.rle.isna(), XYXY], [NEW_BOX] * 8, rtol=0, atol=1e-6)
    assert set(back.rle.dropna()) == set(sent.drop_duplicates("image_id").rle)
    print(f"8 drawn boxes and {back.rle.count()} kept masks came back to the pixel")
    command("run")
    assert ModelPipeline(DatasetPipeline.open("d"), "m").current_model().version != before
    command("diff", "d")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label-studio", required=True, help="its program, in an environment of its own")
    parser.add_argument("--datumaro-python", required=True, help="an interpreter that has Datumaro")
    parser.add_argument("--keep", type=Path, help="a new folder for the project")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main((options.keep or Path(scratch)).resolve(), options)
