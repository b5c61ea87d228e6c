"""A bundle as a plain folder, which needs no project."""

import re
from importlib.metadata import requires
from pathlib import Path

import pandas as pd

from detection_assets.errors import DamagedError, UserError
from detection_assets.inference.predictor import LAST_WEIGHTS_FILE
from detection_assets.release.bundle import Bundle
from detection_assets.settings.card import METRICS_FILE, Calibration
from detection_assets.store.atomic import publishing, withdraw
from detection_assets.store.seals import list_files, read_manifest, seal

REQUIREMENTS_FILE = "requirements.txt"

# All that `load`, `predict` and `serve` import, given an ONNX file
_SERVING_PACKAGES = (
    *("hotcoco", "httptools", "msgspec", "numpy", "onnxruntime", "pandas", "pillow", "pydantic"),
    *("python-multipart", "rich", "starlette", "typer", "uvicorn"),
)


def check_destination(folder: Path) -> None:
    """It must be new, empty, or an earlier export that has not been changed."""
    if folder.resolve() == Path.cwd():  # it would be replaced from under the shell
        raise UserError("An export is a folder of its own, so it cannot be the current one. Name a new one.")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        is_export = (folder / REQUIREMENTS_FILE).is_file() and read_manifest(folder).files == list_files(folder).files
    except DamagedError:
        is_export = False
    if not is_export or any(folder.rglob(".*")):
        raise UserError(f"{folder} already exists, and holds more than an earlier export. Choose another folder.")


def write_portable(bundle: Bundle, calibration: Calibration, metrics: pd.DataFrame | None, folder: Path) -> None:
    """The report stays behind, because it holds the dataset's photos."""
    folder = folder.resolve()
    check_destination(folder)
    with publishing(folder) as draft:
        bundle.copy_to(draft, calibration)
        for path in list(draft.rglob(LAST_WEIGHTS_FILE)):
            path.unlink()
        if metrics is not None:
            metrics.to_json(draft / METRICS_FILE, orient="records", double_precision=15)
        (draft / REQUIREMENTS_FILE).write_text("".join(f"{line}\n" for line in serving_requirements()))
        seal(draft)
        withdraw(folder)


def serving_requirements() -> list[str]:
    return [line for line in requires("detection-assets") or () if re.split(r"[^\w-]", line)[0] in _SERVING_PACKAGES]
