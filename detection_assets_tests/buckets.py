"""A real S3 server on loopback, behind a proxy that records requests and can spoil them."""

import http.client
import os
import subprocess
import tempfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import s3fs

from detection_assets_tests.support import free_port, serving, wait_for

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "the-key-id", "AWS_SECRET_ACCESS_KEY": "the-secret-key"}


def environment(endpoint):
    """With which a client asks nobody else for credentials."""
    return CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}


def client(port):
    key, secret = CREDENTIALS.values()
    return s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)


@contextmanager
def seaweedfs():
    """Yields the port of a server with one bucket, `bucket`."""
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    with tempfile.TemporaryDirectory() as folder:
        command = ["weed", "server", "-s3", "-ip=127.0.0.1", f"-dir={folder}", "-master.telemetry=false"]
        command += ["-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=100", "-s3.port.iceberg=0"]
        command += [f"-{part}.localSocket={folder}/{part}" for part in ("filer", "s3")]
        command += [f"-{name}={port}" for name, port in ports.items()]
        with subprocess.Popen(command, env=os.environ | CREDENTIALS, cwd=folder, stderr=subprocess.DEVNULL) as server:
            try:
                wait_for(lambda: _answers(ports["s3.port"]), 60)
                client(ports["s3.port"]).mkdir("bucket")
                yield ports["s3.port"]
            finally:
                server.kill()


def _answers(port):
    try:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/status")
        return connection.getresponse().status == 200
    except OSError:
        return False


class Proxy:
    def __init__(self):
        self.requests = []  # (method, path)
        self.fault = lambda method, path: None  # an HTTP status, or "cut" for half of the body

    @property
    def downloads(self):
        return [unquote(path) for method, path in self.requests if method == "GET" and "?" not in path]

    @property
    def listings(self):
        return [path for _, path in self.requests if "list-type" in path]

    @contextmanager
    def before(self, port):
        """Yields its URL."""
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"  # an upload waits for its `100 Continue`

            def forward(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                proxy.requests.append((self.command, self.path))
                fault = proxy.fault(self.command, self.path)
                if isinstance(fault, int):
                    self.send_error(fault)
                    return
                upstream = http.client.HTTPConnection("127.0.0.1", port)
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                content = response.read()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.send_header("Connection", "close")
                self.end_headers()
                self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
                upstream.close()

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

            def log_message(self, *_):
                pass

        with serving(Handler) as url:
            yield url
