"""A bundle as a plain folder, which needs no project."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import requires
from pathlib import Path

import pandas as pd

from detection_assets.errors import DamagedError, UserError
from detection_assets.inference.predictor import LAST_WEIGHTS_FILE
from detection_assets.release.bundle import Bundle
from detection_assets.release.uploading import holds_only_an_export, upload
from detection_assets.settings.card import METRICS_FILE, Calibration
from detection_assets.store.atomic import publishing, withdraw
from detection_assets.store.buckets import Url
from detection_assets.store.seals import list_files, read_manifest, seal

REQUIREMENTS_FILE = "requirements.txt"

# All that `load`, `predict` and `serve` import, given an ONNX file
_SERVING_PACKAGES = (
    *("hotcoco", "httptools", "joblib", "msgspec", "numpy", "onnxruntime", "pandas", "pillow", "pydantic"),
    *("python-multipart", "rich", "starlette", "typer", "uvicorn"),
)


def check_destination(place: Path | Url) -> None:
    """It must be new, empty, or an earlier export that has not been changed."""
    if isinstance(place, Path) and place.resolve() == Path.cwd():  # it would be replaced from under the shell
        raise UserError("An export is a folder of its own, so it cannot be the current one. Name a new one.")
    if not (holds_only_an_export(place, REQUIREMENTS_FILE) if isinstance(place, Url) else _may_be_replaced(place)):
        raise UserError(f"{place} already exists, and holds more than an earlier export. Choose another folder.")


def _may_be_replaced(folder: Path) -> bool:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return True
    try:
        is_export = (folder / REQUIREMENTS_FILE).is_file() and read_manifest(folder).files == list_files(folder).files
    except DamagedError:
        return False
    return is_export and not any(folder.rglob(".*"))


def write_portable(bundle: Bundle, calibration: Calibration, metrics: pd.DataFrame | None, place: Path | Url) -> None:
    """The report stays behind, because it holds the dataset's photos."""
    check_destination(place)
    with _replacing(place) as draft:
        bundle.copy_to(draft, calibration)
        for path in list(draft.rglob(LAST_WEIGHTS_FILE)):
            path.unlink()
        if metrics is not None:
            metrics.to_json(draft / METRICS_FILE, orient="records", double_precision=15)
        (draft / REQUIREMENTS_FILE).write_text("".join(f"{line}\n" for line in serving_requirements()))
        seal(draft)


@contextmanager
def _replacing(place: Path | Url) -> Iterator[Path]:
    """Yield a free path. The folder made there takes the place."""
    if isinstance(place, Url):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, "export")
            upload(Path(scratch, "export"), place)
    else:
        with publishing(place.resolve()) as draft:
            yield draft
            withdraw(place.resolve())


def serving_requirements() -> list[str]:
    return [line for line in requires("detection-assets") or () if re.split(r"[^\w-]", line)[0] in _SERVING_PACKAGES]
