"""A real server, on loopback."""

import http.client
import io
import json
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest
from PIL import Image

import detection_assets as da
from detection_assets_tests.support import SCRIPTS, command, copy_of, run_all, wait_for


@contextmanager
def serving(target):
    arguments = [SCRIPTS / "detection-assets", "serve", target, "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)/predict", server.stderr.readline())[1])
            assert [each.laddr for each in psutil.Process(server.pid).net_connections()] == [("127.0.0.1", port)]
            yield port
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


def ask(port, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


@pytest.fixture(scope="module")
def photo(shapes):
    return (shapes / "train/synthetic_0003.jpg").read_bytes()


@pytest.fixture(scope="module")
def port(trained):
    with serving(trained.store.root / "champions/d") as port:
        yield port


def test_a_body_and_a_form_get_what_predict_gives(trained, port, photo):
    model = da.load(trained.store.root / "champions/d")
    expected = model.predict(photo, min_score=0.02)
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n%s\r\n--b--\r\n' % photo
    for body, headers in [(photo, {}), (form, {"Content-Type": "multipart/form-data; boundary=b"})]:
        status, answer = ask(port, "/predict?min_score=0.02", body, headers)
        assert (status, answer["status"], answer["version"]) == (200, "found", model.version)
        assert [found["class_name"] for found in answer["detections"]] == expected.class_name.tolist()
        assert [found["x2"] for found in answer["detections"]] == pytest.approx(expected.x2.tolist(), abs=0.01)
    assert ask(port, "/predict?min_score=1", photo)[1]["status"] == "nothing found"
    assert ask(port, "/health") == (200, {"status": "ok", "version": model.version})
    assert ask(port, "/card")[1]["classes"] == model.card.classes


def test_bad_uploads_are_refused_with_their_cause(port, photo):
    huge = io.BytesIO()
    Image.new("1", (9000, 8000)).save(huge, "PNG")
    for path, body, headers, expected, cause in [
        ("/predict", b"", {}, 400, "it is empty"),
        ("/predict", photo[:900], {}, 400, "truncated"),
        ("/predict", huge.getvalue(), {}, 413, "64,000,000 pixels"),
        ("/predict", b"x", {"Content-Type": "multipart/form-data; boundary=b"}, 400, ""),
        ("/predict?min_score=nan", photo, {}, 400, "from 0 to 1"),
        ("/predict?conf=0.5", photo, {}, 400, "there is `min_score`"),
        ("/predict", b"", {"Content-Length": str(10**10)}, 413, "32 MiB"),  # before any of it has been sent
    ]:
        status, answer = ask(port, path, body, headers)
        assert (status, cause in answer["error"]) == (expected, True), answer


def test_an_endless_upload_is_cut_off(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n")
        connection.sendall(b"100000\r\n%s\r\n" % bytes(1 << 20) * 33)
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_port_that_is_taken_is_one_message(trained, port):
    assert command("serve", "d", "--port", port, project=trained).stderr.startswith("Error: Cannot listen on 127.0.0.1")


@pytest.mark.thorough
def test_twenty_clients_see_a_promotion_and_a_rollback_and_no_failure(trained, tmp_path, photo):
    data = copy_of(trained, tmp_path, tta=True)  # another version, without a training
    first = da.load("store/champions/d").version
    run_all(data, promote=False)
    seen = []
    stop = threading.Event()

    def client(port):
        while not stop.wait(0.3):
            status, answer = ask(port, "/predict", photo)
            assert status == 200
            seen.append(answer["version"])

    with serving("d") as port, ThreadPoolExecutor(20) as pool:
        clients = [pool.submit(client, port) for _ in range(20)]
        try:
            wait_for(lambda: first in seen, 60)
            assert command("promote", "d", "grid").returncode == 0
            second = da.load("store/champions/d").version
            wait_for(lambda: second in seen, 60)
            assert command("rollback", "d").returncode == 0
            wait_for(lambda: seen[-20:] == [first] * 20, 60)
        finally:
            stop.set()
        for each in clients:
            each.result()
    assert first != second


def test_a_damaged_replacement_leaves_the_model_in_service(trained, tmp_path, photo):
    shutil.copytree(trained.store.root / "champions/d", "bundle")
    card = (tmp_path / "bundle/card.json").read_text()
    with serving("bundle") as port:
        (tmp_path / "bundle/card.json").write_text("{")
        wait_for(lambda: ask(port, "/health")[1]["status"] == "outdated", 60)
        assert ask(port, "/predict", photo)[0] == 200
        (tmp_path / "bundle/card.json").write_text(card)
        wait_for(lambda: ask(port, "/health")[1]["status"] == "ok", 60)
