"""What `DATASET|BUNDLE` names. A bundle needs no project, and only the packages that serving imports."""

from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from detection_assets.errors import UserError
from detection_assets.inference.predictor import Predictor
from detection_assets.serving.service import Service
from detection_assets.settings.card import CARD_FILE, Calibration


class Target(NamedTuple):
    folder: Path
    calibration: Calibration | None = None  # in place of the card's
    dataset: str | None = None
    model: str | None = None


def find_target(name: str, model: str | None = None) -> Target:
    if _is_bundle(name):
        if model:
            raise UserError(f"`--model` chooses among a dataset's models, and {name} is a bundle.")
        return Target(Path(name).expanduser())
    from detection_assets.pipeline.dataset import DatasetPipeline
    from detection_assets.pipeline.serving import served

    found = served(DatasetPipeline.open(name), model)
    return Target(found.folder, found.calibration, name, found.model)


def service(name: str, device: str) -> Service:
    return Service(lambda: Predictor(find_target(name).folder, device=device), _watcher(name))


def _watcher(name: str) -> Callable[[], object]:
    """A cheap function whose result changes whenever what `name` stands for may have."""
    if _is_bundle(name):
        file = Path(name, CARD_FILE).expanduser().absolute()
    else:
        from detection_assets.pipeline.dataset import DatasetPipeline
        from detection_assets.state.registry import Registry

        file = Registry(DatasetPipeline.open(name).state).file

    def stamp() -> object:
        with suppress(OSError):
            status = file.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    return stamp


def _is_bundle(name: str) -> bool:
    """A dataset of that name comes first. `./name` always means the folder."""
    has_projects = find_spec("pyarrow") and find_spec("duckdb")
    if Path(name).name != name or not has_projects:
        return True
    return Path(name, CARD_FILE).is_file() and name not in _dataset_names()


def _dataset_names() -> list[str]:
    from detection_assets.project import load_project, project_path

    return list(load_project().datasets) if project_path().exists() else []
