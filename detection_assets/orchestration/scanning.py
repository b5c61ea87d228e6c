"""Fingerprinting a dataset's files in a process of its own, since Dagster cuts a sensor off after a minute."""

import pickle
import subprocess
import sys
import time
from pathlib import Path

from filelock import FileLock

from detection_assets.errors import UserError
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.store.atomic import write_text
from detection_assets.store.cache import is_held
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.stage import identity

WAIT_SECONDS = 30


def scanned(dataset: DatasetPipeline) -> str | None:
    """The fingerprint, or None while the scan goes on. A later call then collects it."""
    result = _result_file(dataset)
    if not (result.exists() or is_held(result.with_suffix(".lock"))):
        scanner = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, start_new_session=True)
        assert scanner.stdin
        with scanner.stdin:
            pickle.dump(dataset, scanner.stdin)
    deadline = time.monotonic() + WAIT_SECONDS
    while not result.exists():
        if time.monotonic() > deadline:
            return None
        time.sleep(0.05)
    content = result.read_text("utf-8", "replace")
    result.unlink()
    return content


def _result_file(dataset: DatasetPipeline) -> Path:
    return dataset.cache.memos / "watched"


def _scan(dataset: DatasetPipeline) -> None:
    result = _result_file(dataset)
    dataset.store.claim()
    with FileLock(result.with_suffix(".lock")):
        try:
            scans = [source.scan() for source in dataset.sources]
            content = fingerprint(identity(scans), dataset.settings.unlabelled and dataset.scan_unlabelled())
        except UserError as error:  # a run will fail with it, and so be seen, once it has lasted
            content = fingerprint(str(error))
        write_text(result, content)


if __name__ == "__main__":
    _scan(pickle.load(sys.stdin.buffer))  # from `scanned`, just now
