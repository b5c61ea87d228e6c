"""The project file: where the output goes, the datasets, and their models."""

import itertools
import os
import re
import unicodedata
from importlib import resources
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from ruamel.yaml import YAML, CommentedMap, YAMLError

from detection_assets.datasets.archives import has_archive_suffix
from detection_assets.errors import UserError
from detection_assets.formats.registry import format_names
from detection_assets.geometry.boxes import COCO_IOUS
from detection_assets.models.ensemble import EnsembleSettings
from detection_assets.models.kinds import DEFAULT_KIND, AnyModelSettings
from detection_assets.settings.base import Location, Name, Settings, parse
from detection_assets.settings.datasets import (
    DEMO,
    ListingSettings,
    ReadingSettings,
    SourceSettings,
    SplitSettings,
    dataset_place,
)
from detection_assets.settings.gate import Gate
from detection_assets.settings.models import ModelSettings
from detection_assets.store.atomic import publishing
from detection_assets.store.buckets import Url
from detection_assets.store.fingerprints import fingerprint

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
    "suspects",
    "catalog",
)
_LABEL_SUFFIXES = (".json", ".csv", ".xml", ".yaml", ".yml", ".txt")


def _check_distinct(named: dict[str, Any]) -> dict[str, Any]:
    seen: dict[str, str] = {}
    for name in named:  # Dagster turns `-` into `_`, and some file systems ignore case
        if (twin := seen.setdefault(name.lower().replace("-", "_"), name)) != name:
            raise ValueError(f"the names `{twin}` and `{name}` are too alike")
    return named


class DatasetSettings(SplitSettings, ReadingSettings):
    sources: list[SourceSettings] | None = Field(None, min_length=1)
    masks_from_boxes: bool = False
    splits: Location | None = None
    renamed_from: Name | None = None
    max_dropped: float = Field(0.05, ge=0, le=1)
    iou_thresholds: list[Annotated[float, Field(gt=0, le=1)]] = Field(list(COCO_IOUS), min_length=1)
    precision_target: float | None = Field(None, gt=0, le=1)
    score_thresholds: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}
    max_latency_ms: float | None = Field(None, gt=0)
    gate: Gate = Gate()
    schedule: str | None = None
    timezone: str = "UTC"
    watch: bool = False
    settle_seconds: float = Field(120, ge=0)
    models: Annotated[dict[Name, AnyModelSettings], AfterValidator(_check_distinct)] = Field(
        {DEFAULT_KIND: {}}, validate_default=True
    )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.origins + bool(self.sources) != 1:
            raise ValueError("give exactly one of `path`, `sources`, `source` and `format: demo`")
        if self.sources and (own := [name for name in ListingSettings.model_fields if getattr(self, name)]):
            raise ValueError(f"`{own[0]}` belongs to one of the `sources`, and not beside them")
        names = [source.name for source in self.sources or () if source.name]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two sources are named `{twice[0]}`")
        _check_distinct(dict.fromkeys(names))
        for source in self.sources or ():
            self._known_format(source.format)
        if unknown := set(self.gate.models or ()) - set(self.models):
            raise ValueError(f"`gate.models` names {min(unknown)}; the models are {', '.join(self.models)}")
        for name, model in self.models.items():
            members = model.members if isinstance(model, EnsembleSettings) else []
            if len(set(members) & set(self.networks)) < len(members):
                raise ValueError(f"the `members` of `{name}` must be different ones of {', '.join(self.networks)}")
        return self

    @property
    def named_sources(self) -> dict[str, SourceSettings]:
        """Each with the settings that it takes from the dataset. A dataset without `sources` is its own one."""
        shared = {name: getattr(self, name) for name in SHARED_WITH_SOURCES}
        sources = [self._filled_in(source, shared) for source in self.sources or ()]
        named: dict[str, SourceSettings] = {}
        taken = {source.name.lower() for source in sources if source.name}
        for source in sources or [SourceSettings.model_construct(**shared)]:
            stem = dataset_name(source.path) if source.path else (source.source or DEMO).replace("+", "_")
            numbered = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            name = source.name or next(name for name in numbered if name not in taken)
            taken.add(name)
            named[name] = source
        return named

    @property
    def places(self) -> list[Path | Url]:
        """Wherever its files lie."""
        of_sources = [place for source in self.named_sources.values() for place in (source.path, source.images)]
        return [place for place in (*of_sources, self.unlabelled) if place]

    @property
    def renames(self) -> dict[str, str]:
        return {old: new for source in self.named_sources.values() for old, new in source.rename_classes.items()}

    def _filled_in(self, source: SourceSettings, shared: dict[str, Any]) -> SourceSettings:
        """The dataset's `rename_classes` follows the source's. Its `classes` declares nothing, and applies later."""
        inherited = {name: shared[name] for name in shared.keys() - source.model_fields_set - {"classes"}}
        renames = {old: self.rename_classes.get(new, new) for old, new in source.rename_classes.items()}
        classes = source.classes and [self.rename_classes.get(name, name) for name in source.classes]
        return source.model_copy(
            update=inherited | {"rename_classes": self.rename_classes | renames, "classes": classes}
        )

    @property
    def networks(self) -> dict[str, ModelSettings]:
        """The models that are trained, which is all but the ensembles."""
        return {name: model for name, model in self.models.items() if isinstance(model, ModelSettings)}

    @field_validator("format")
    @classmethod
    def _known_format(cls, name: str | None) -> str | None:
        if name not in (None, DEMO, *format_names()):
            raise ValueError(f"the formats are {', '.join(map(repr, [*format_names(), DEMO]))}")
        return name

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


SHARED_WITH_SOURCES = [name for name in SourceSettings.model_fields if name in DatasetSettings.model_fields]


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
    ui_url: str | None = Field(None, pattern=r"^https?://")  # for the webhook's links
    reports_url: str | None = Field(None, pattern=r"^https?://")  # of a server of `<output>/reports`
    executor: Annotated[Executor, BeforeValidator(_kind_alone)] = Executor()
    datasets: Annotated[dict[Name, DatasetSettings], AfterValidator(_check_distinct)]

    @property
    def reports_port(self) -> int:
        """On which `ui` serves the reports. Links outlive a process, so it follows from the store's place."""
        return 20_000 + int(fingerprint(str(self.output)), 16) % 10_000

    def with_dataset(self, name: str, settings: DatasetSettings) -> Self:
        return self.model_copy(update={"datasets": self.datasets | {name: settings}})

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
            paths = [source.path for source in dataset.named_sources.values()]
            if any(isinstance(path, Path) and path.is_relative_to(self.output) for path in paths):
                raise ValueError(f"the `path` of `{name}` lies inside `output`, which is never read as input")
        return self


def dataset_name(place: Path | Url) -> str:
    """The name that a dataset gets from its folder or archive."""
    if isinstance(place, Url):  # by its text alone, since every command reads the project file
        path: PurePath = place.path
        is_folder = not (has_archive_suffix(path) or path.suffix.lower() in _LABEL_SUFFIXES)
    else:
        path = dataset_place(place)
        is_folder = place.is_dir()
    name = path.name if is_folder else path.stem.removesuffix(".tar") if has_archive_suffix(path) else path.parent.name
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[A-Za-z0-9]+", plain)).lower() or "dataset"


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
    _write_yaml(path, document)


def with_source(path: Path, dataset: str, entry: dict[str, Any]) -> Any:
    """The project file's document, with one more source. A dataset that had none becomes its own first."""
    document = _read_yaml(path)
    own = document["datasets"][dataset]
    if own.get("sources"):
        own["sources"].append(entry)
    else:
        first = CommentedMap((key, own.pop(key)) for key in list(own) if key in SHARED_WITH_SOURCES)
        first.ca.items.update({key: own.ca.items.pop(key) for key in first if key in own.ca.items})
        own.insert(0, "sources", [first, entry])
    return document


def append_source(path: Path, dataset: str, entry: dict[str, Any]) -> None:
    _write_yaml(path, with_source(path, dataset, entry))


def create_project(folder: Path) -> list[Path]:
    """Write those of a new project's files that `folder` lacks, and return them."""
    if (folder / "detection.yaml").exists():
        raise UserError(f"{folder / 'detection.yaml'} already exists.")
    folder.mkdir(parents=True, exist_ok=True)
    starters = sorted(resources.files("detection_assets").joinpath("starter").iterdir(), key=lambda file: file.name)
    missing = {folder / file.name: file for file in starters if not (folder / file.name).exists()}
    for path, starter in missing.items():
        path.write_bytes(starter.read_bytes())
    return list(missing)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    return yaml


def _write_yaml(path: Path, document: Any) -> None:
    parse(Project, document, str(path), path.parent)
    with publishing(path.resolve()) as draft:
        _yaml().dump(document, draft)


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
