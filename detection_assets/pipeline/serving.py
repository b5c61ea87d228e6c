"""Finding the model that a command asks for. Nothing is trained or measured here."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from detection_assets.errors import DamagedError, UserError
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.release.bundle import Bundle
from detection_assets.release.model import TrainedModel
from detection_assets.settings.card import Calibration
from detection_assets.stages.evaluation import MetricFacts
from detection_assets.stages.export import ExportFacts
from detection_assets.state.class_ids import ClassIds
from detection_assets.state.history import History
from detection_assets.state.registry import Registry, Release
from detection_assets.store.stage import Artifact

_SHORTEST_VERSION = 4  # of its first characters


@dataclass(frozen=True)
class Served:
    model: str
    bundle: Bundle  # which lacks ONNX if the version was never exported
    calibration: Calibration  # to use, in place of the bundle's own
    release: Release | None = None  # that put it in service, now or once

    @property
    def folder(self) -> Path:
        return self.bundle.folder

    @property
    def version(self) -> str:
        return self.bundle.model.version


def served(dataset: DatasetPipeline, name: str | None = None) -> Served:
    """The champion; the version of a named model that was last measured; or a version, by any name that is printed."""
    dataset.find_former_self()
    registry = Registry(dataset.state)
    name = name and name.strip().removeprefix(f"{dataset.name}/")
    if name in (None, "champion"):
        if not (champion := registry.champion()):
            raise UserError(
                f"{dataset.name} has no champion. "
                f"Run `detection-assets run {dataset.name}`, or name a model with `--model`."
            )
        return _released(registry, champion)
    assert name is not None
    if name in dataset.settings.models:
        metrics, measured = last_measured(ModelPipeline(dataset, name))
        return _cached(dataset, name, measured, metrics.facts.score_thresholds)
    return _version(dataset, name)


def last_measured(pipeline: ModelPipeline) -> tuple[Artifact[MetricFacts], TrainedModel]:
    """A model's current metrics, and the version that they are of. A later one may not have been measured yet."""
    metrics = pipeline.dataset.cache.current(f"{pipeline.name}/metrics", MetricFacts)
    for model in _kept(pipeline.dataset, pipeline.name):
        if model.version == metrics.facts.model:
            return metrics, model
    raise DamagedError(f"The weights of {pipeline.key} are missing or damaged. Materialise '*{pipeline.key}/metrics'.")


def version_called(dataset: DatasetPipeline, name: str) -> tuple[str, str]:
    """The model and the version that a name stands for, even if its weights have gone."""
    releases = [release for release in reversed(Registry(dataset.state).releases()) if release.bundle]
    if name == "champion" or name in dataset.settings.models or any(release.bundle == name for release in releases):
        found = served(dataset, name)
        return found.model, found.version
    kept = [(model, each.version) for model in dataset.settings.models for each in _kept(dataset, model)]
    measured = History(dataset.state).versions()
    known = dict.fromkeys([*((release.model, release.version) for release in releases), *kept, *measured])
    fitting = [key for key in known if _is_called(name, *key)]
    if len({version for _, version in fitting}) > 1:
        raise UserError(f"{name!r} could be {' or '.join(' '.join(key) for key in fitting)}. Give more of it.")
    if not fitting:
        raise UserError(
            f"{dataset.name} has no model or version {name!r}; its models are {', '.join(dataset.settings.models)}. "
            f"`detection-assets status {dataset.name}` lists the versions."
        )
    return fitting[0]


def _version(dataset: DatasetPipeline, name: str) -> Served:
    registry = Registry(dataset.state)
    releases = [release for release in reversed(registry.releases()) if release.bundle]
    if release := next((release for release in releases if release.bundle == name), None):
        return _released(registry, release)
    model, version = version_called(dataset, name)
    if release := next((release for release in releases if release.version == version), None):
        return _released(registry, release)
    if not (kept := next((each for each in _kept(dataset, model) if each.version == version), None)):
        raise UserError(f"{model} {version} was never in service, and its weights have been pruned from the cache.")
    if (metrics := History(dataset.state).metrics_of(model, version)) is None:
        raise UserError(f"{model} {version} has no thresholds yet. Run `detection-assets run {dataset.name}`.")
    return _cached(dataset, model, kept, _thresholds(metrics))


def _is_called(name: str, model: str, version: str) -> bool:
    """As in `3fa9c2`, `grid 3fa9c2`, `grid-3fa9c2` and `grid/3fa9c2`."""
    starts = [name, *(name.removeprefix(model + separator) for separator in " -/")]
    return any(len(start) >= _SHORTEST_VERSION and version.startswith(start.lower()) for start in starts)


def _thresholds(metrics: pd.DataFrame) -> dict[str, float]:
    rows = metrics[(metrics.metric == "score_threshold") & (metrics.split == "val")]
    return dict(zip(rows.class_name, rows.value, strict=True))


def _kept(dataset: DatasetPipeline, model: str) -> Iterator[TrainedModel]:
    return map(TrainedModel.of, dataset.cache.intact_artifacts(f"{model}/model"))


def _released(registry: Registry, release: Release) -> Served:
    bundle = registry.open(release)
    return Served(release.model, bundle, bundle.calibration, release)


def _cached(dataset: DatasetPipeline, name: str, model: TrainedModel, thresholds: dict[str, float]) -> Served:
    """Its verified export, if the cache has one, with today's ids."""
    bundle = Bundle(model, Calibration())
    for export in dataset.cache.intact_artifacts(f"{name}/export", ExportFacts):
        if export.facts.verified and export.facts.model == model.version:
            bundle = Bundle.open(export.folder, export.manifest)
            break
    changes: dict[str, object] = {"score_thresholds": {each: thresholds.get(each, 0.5) for each in model.card.classes}}
    if ids := dataset.state.read(ClassIds.FILE, ClassIds):
        changes["class_ids"] = {each: key for each, key in ids.classes.items() if each in model.card.classes}
        changes["attribute_ids"] = {each: key for each, key in ids.attributes.items() if each in model.card.attributes}
    return Served(name, bundle, bundle.calibration.model_copy(update=changes))
