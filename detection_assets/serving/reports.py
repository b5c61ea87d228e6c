"""The reports over HTTP on loopback, since a browser follows no link from Dagster's UI to a file.

Run as a module, it serves a store's until the process that started it ends.
"""

import os
import sys
import threading
import time
from pathlib import Path

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.staticfiles import StaticFiles


def serve_reports(folder: Path, port: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    app = TrustedHostMiddleware(StaticFiles(directory=folder), ["127.0.0.1", "localhost"])
    uvicorn.run(
        app, host="127.0.0.1", port=port, log_level="error", lifespan="off", headers=[("Cache-Control", "no-cache")]
    )


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    serve_reports(Path(sys.argv[1]), int(sys.argv[2]))
