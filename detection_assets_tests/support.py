"""Builders that tests share."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pycocotools import mask as oracle

from detection_assets.datasets.dataset import Dataset
from detection_assets.formats.loading import load_dataset
from detection_assets.geometry.boxes import XYXY
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.project import load_project
from detection_assets.release.model import TrainedModel
from detection_assets.settings.datasets import ReadingSettings
from detection_assets.store.stage import Facts

# Learns almost nothing, in almost no time.
TINY = {"backbone": "test_resnet", "pretrained": False, "image_size": 64, "epochs": 1}
SCRIPTS = Path(sys.executable).parent


def thorough(*values):
    """A case that only `make thorough` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def picture(path, size=(40, 20), seed=None, **options):
    """A smooth random picture, unlike that of any other name or seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(list(path.name.encode()) if seed is None else seed)
    Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)).resize(size, Image.BICUBIC).save(path, **options)
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_video(path, frames, codec="ffv1", pixel_format="bgr0", rotation=0):
    """Lossless, at ten frames a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=10)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def voc_object(name="cat", box=(1, 1, 10, 10), extra=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>"


def voc_image(folder, name, objects=None, size=(40, 20), declared=None, seed=None, head=""):
    picture(folder / "JPEGImages" / f"{name}.png", size, seed)
    width, height = declared or size
    body = voc_object() if objects is None else objects
    xml = f"<annotation>{head}<size><width>{width}</width><height>{height}</height></size>{body}</annotation>"
    return write(folder / "Annotations" / f"{name}.xml", xml)


def read(path, **settings):
    return load_dataset(ReadingSettings(path=path, **settings))


def boxes(dataset):
    return dataset.instances[XYXY].round(6).to_numpy().tolist()


def pixels(mask, height, width):
    """A stored mask, decoded by pycocotools."""
    return oracle.decode({"size": [height, width], "counts": mask.encode()})


def encoded(array):
    return oracle.encode(np.asfortranarray(array, dtype=np.uint8))["counts"].decode()


def labelled(rows, images=None, size=100, **columns):
    """A dataset of (image_id, class_name, x1, y1, x2, y2) rows."""
    instances = pd.DataFrame(rows, columns=["image_id", "class_name", *XYXY])
    defaults = {"is_crowd": False, "is_difficult": False, "attributes_known": True, "stated_area": np.nan, "rle": None}
    defaults |= {"area": (instances.x2 - instances.x1) * (instances.y2 - instances.y1), "attributes": [[]] * len(rows)}
    ids = images or list(dict.fromkeys(instances.image_id))
    table = pd.DataFrame({"image_id": ids, "width": size, "height": size, "path": None})
    return Dataset(table, instances.assign(**defaults | columns), dict.fromkeys(sorted(set(instances.class_name))))


def detected(rows, **columns):
    """Detections from (image_id, class_name, score, x1, y1, x2, y2) rows."""
    table = pd.DataFrame(rows, columns=["image_id", "class_name", "score", *XYXY])
    return table.astype(dict.fromkeys(["score", *XYXY], float)).assign(
        **{"attributes": [[]] * len(rows), "rle": None} | columns
    )


def write_project(folder, project=None, **dataset):
    """A project of one dataset, `d`, whose pipeline is returned."""
    path = write(
        folder / "detection.yaml", json.dumps({"output": "store", "datasets": {"d": dataset}, **(project or {})})
    )
    return DatasetPipeline.open("d", load_project(path))


def run_data(data):
    """The artifacts from the files to the audit."""
    return {
        "files": data.files(),
        "annotations": data.annotations(),
        "masks": data.masks(),
        "splits": data.splits().splits,
        "audit": data.audit(),
    }


def stages_for(folder, path, **settings):
    """The stages of a tiny model, `m`, on data that has been audited."""
    data = write_project(folder, path=str(path), models={"m": TINY | settings})
    run_data(data)
    return ModelPipeline(data, "m")


class Killed(BaseException):
    """Ends a stage as a signal would."""


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


def manual_files(page):
    """The examples on a page of the manual whose first line names a file."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return dict(re.findall(r"```\w+\n# (\S+\.\w+)\n(.*?)```", text, re.DOTALL))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_model(data, name="grid"):
    """The artifacts from a model's targets to its metrics."""
    stages = ModelPipeline(data, name)
    made = {"targets": stages.targets().artifact} if name in data.settings.networks else {}
    made["model"] = stages.model().artifact
    made["predictions"] = stages.predictions().artifact
    made["metrics"] = stages.metrics().artifact
    return made


def run_all(data, promote=True):
    run_data(data)
    for name in data.settings.models:
        run_model(data, name)
        ModelPipeline(data, name).export()
    return promote_best(data) if promote else []


def copy_of(data, folder, **model):
    """A project like that of `data`, on a copy of its store, with changes to its model `grid`."""
    shutil.copytree(data.store.root, folder / "store", symlinks=True)
    entry = json.loads((data.store.root.parent / "detection.yaml").read_text())["datasets"]["d"]
    entry["models"]["grid"] |= model
    return write_project(folder, **entry)


def current(data, name):
    """An artifact as it stands, without taking any step."""
    return data.cache.current(name, Facts)


def current_model(data, name):
    return TrainedModel.of(current(data, f"{name}/model"))


def command(*arguments, project=None):
    """Run `detection-assets` as a user would."""
    environment = os.environ | (
        {"DETECTION_PROJECT": str(project.store.root.parent / "detection.yaml")} if project else {}
    )
    return subprocess.run(
        [SCRIPTS / "detection-assets", *map(str, arguments)], capture_output=True, text=True, env=environment
    )


def materialise_command(selection):
    return [SCRIPTS / "dagster", "asset", "materialize", "-m", "detection_assets.definitions", "--select", selection]


@contextmanager
def serving(handler):
    """An HTTP server on loopback, by its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
