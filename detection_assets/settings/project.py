"""The project file: where the output goes, the datasets, and their models."""

import os
import re
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from ruamel.yaml import YAML, YAMLError

from detection_assets.errors import UserError
from detection_assets.geometry.boxes import COCO_IOUS
from detection_assets.settings.base import Location, Settings, parse
from detection_assets.settings.models import AnyModelSettings, EnsembleSettings, GridSettings, NetworkSettings
from detection_assets.store.atomic import publishing

# A model's assets and report stand beside its dataset's, so it may not take these names.
RESERVED_NAMES = (
    "files",
    "annotations",
    "masks",
    "splits",
    "audit",
    "profile",
    "leaderboard",
    "champion",
    "suggestions",
)


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*", name):
        raise ValueError("a name is ASCII letters and digits, joined by single `_` or `-`")
    return name


def _check_distinct(named: dict[str, Any]) -> dict[str, Any]:
    seen: dict[str, str] = {}
    for name in named:  # Dagster turns `-` into `_`, and some file systems ignore case
        if (twin := seen.setdefault(name.lower().replace("-", "_"), name)) != name:
            raise ValueError(f"the names `{twin}` and `{name}` are too alike")
    return named


Name = Annotated[str, AfterValidator(_check_name)]


class Floor(Settings):
    """The least that a row of the `metrics` view may be."""

    min: float = Field(ge=0, le=1)
    metric: str = "coco_box_ap"
    iou: float | None = None
    class_name: str | None = None
    split: Literal["val", "test"] = "val"


class Gate(Settings):
    floors: list[Floor] = []
    baseline: Location | None = None
    max_drop: float = Field(0.02, ge=0, le=1)
    models: list[str] | None = None  # all of the dataset's, if unset


class DatasetSettings(Settings):
    path: Location | None = None
    source: Literal["voc2007", "voc2012", "voc2007+2012"] | None = None
    format: Literal["rle_csv", "voc", "yolo", "coco", "png_masks", "demo"] | None = None
    images: Location | None = None
    unlabelled: Location | None = None
    missing_labels: Literal["set_aside", "background"] | None = None
    rle_order: Literal["column", "row"] | None = None
    size_mismatch: Literal["set_aside", "rescale", "ignore"] = "set_aside"
    rename_classes: dict[str, str] = {}
    group_by: re.Pattern[str] | None = None
    splits: Location | None = None
    split_seed: int = 0
    duplicates: Literal["re_encoded", "identical"] = "re_encoded"
    max_dropped: float = Field(0.05, ge=0, le=1)
    iou_thresholds: list[Annotated[float, Field(gt=0, le=1)]] = Field(list(COCO_IOUS), min_length=1)
    precision_target: float | None = Field(None, gt=0, le=1)
    competition: Literal["imaterialist2019", "imaterialist2020", "none"] | None = None
    gate: Gate = Gate()
    schedule: str | None = None
    timezone: str = "UTC"
    watch: bool = False
    settle_seconds: float = Field(120, ge=0)
    models: Annotated[dict[Name, AnyModelSettings], AfterValidator(_check_distinct)] = {"grid": GridSettings()}

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if [bool(self.path), bool(self.source), self.format == "demo"].count(True) != 1:
            raise ValueError("give exactly one of `path`, `source` and `format: demo`")
        if unknown := set(self.gate.models or ()) - set(self.models):
            raise ValueError(f"`gate.models` names {min(unknown)}; the models are {', '.join(self.models)}")
        for name, model in self.models.items():
            members = model.members if isinstance(model, EnsembleSettings) else []
            if len(set(members) & set(self.networks)) < len(members):
                raise ValueError(f"the `members` of `{name}` must be different ones of {', '.join(self.networks)}")
        return self

    @property
    def networks(self) -> dict[str, NetworkSettings]:
        """The models that are trained, which is all but the ensembles."""
        return {name: model for name, model in self.models.items() if not isinstance(model, EnsembleSettings)}

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, OSError):
            raise ValueError("a time zone is an IANA name, such as `Europe/Paris`") from None
        return name

    def gate_of(self, model: str) -> Gate:
        return self.gate if model in (self.gate.models or self.models) else Gate()


class Executor(Settings):
    kind: Literal["in_process", "multiprocess", "celery"] = "in_process"
    processes: int = Field(2, ge=1)
    broker: str = Field("redis://127.0.0.1:6379/0", pattern=r"^(rediss?://|\$)")
    lost_after_seconds: int = Field(60, ge=4)  # of silence from a worker, until its step goes to another


def _kind_alone(value: Any) -> Any:
    return {"kind": value.replace("-", "_")} if isinstance(value, str) else value


class Project(Settings):
    output: Location = Field(Path("data/store"), validate_default=True)
    webhook: str | None = Field(None, pattern=r"^(https?://|\$)")  # a URL, or `$NAME` to keep it in the environment
    executor: Annotated[Executor, BeforeValidator(_kind_alone)] = Executor()
    datasets: Annotated[dict[Name, DatasetSettings], AfterValidator(_check_distinct)]

    @field_validator("datasets", mode="before")
    @classmethod
    def _empty_section(cls, datasets: Any) -> Any:
        return {} if datasets is None else datasets

    @model_validator(mode="after")
    def _no_clashes(self) -> Self:
        for name, dataset in self.datasets.items():
            for model in dataset.models:
                if model.lower() in RESERVED_NAMES:
                    raise ValueError(f"the model `{model}` of `{name}` takes the name of a dataset's asset")
            if dataset.path and dataset.path.is_relative_to(self.output):
                raise ValueError(f"the `path` of `{name}` lies inside `output`, which is never read as input")
        return self

    @property
    def model_names(self) -> dict[str, list[str]]:
        return {name: list(dataset.models) for name, dataset in self.datasets.items()}


def project_path() -> Path:
    return Path(os.environ.get("DETECTION_PROJECT") or "detection.yaml").expanduser().absolute()


def load_project(path: Path | None = None) -> Project:
    path = path or project_path()
    return parse(Project, _read_yaml(path), str(path), path.parent)


def append_dataset(path: Path, name: str, entry: dict[str, Any]) -> None:
    """Add a dataset's entry to the project file, keeping its comments and order."""
    document = _read_yaml(path)
    document["datasets"] = document.get("datasets") or {}
    document["datasets"][name] = entry
    parse(Project, document, str(path), path.parent)
    with publishing(path.resolve()) as draft:
        _yaml().dump(document, draft)


def create_project(folder: Path) -> list[Path]:
    """Write those of a new project's files that `folder` lacks, and return them."""
    if (folder / "detection.yaml").exists():
        raise UserError(f"{folder / 'detection.yaml'} already exists.")
    folder.mkdir(parents=True, exist_ok=True)
    starters = sorted(resources.files(__package__).joinpath("starter").iterdir(), key=lambda file: file.name)
    missing = {folder / file.name: file for file in starters if not (folder / file.name).exists()}
    for path, starter in missing.items():
        path.write_bytes(starter.read_bytes())
    return list(missing)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    return yaml


def _read_yaml(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"There is no project file at {path}. Run `detection-assets init`, or set DETECTION_PROJECT.")
    try:
        document = _yaml().load(path)
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} must be a YAML mapping with a `datasets` key.")
    return document
