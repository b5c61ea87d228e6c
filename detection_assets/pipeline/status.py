"""What is in service, what a run would do again, and what is running. It changes nothing, and waits for no run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from math import inf
from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from detection_assets.errors import Outdated, UserError
from detection_assets.evaluation.scoring import look_up
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.stages.evaluation import JUDGED_SPLITS, MetricFacts
from detection_assets.state.history import History
from detection_assets.state.registry import Registry, Release
from detection_assets.state.standings import appointment
from detection_assets.store.atomic import DRAFT_PREFIX
from detection_assets.store.root import Store
from detection_assets.store.tables import read_table


class VersionStatus(BaseModel):
    model: str
    version: str
    ap: dict[str, float]  # such as `val_box`
    decision: str | None = None  # the last one about it
    reason: str | None = None
    decided_at: datetime | None = None  # UTC
    report: Path | None = None


class Stale(BaseModel):
    asset: str  # the first of a chain that a run would make again
    reason: str


class DatasetStatus(BaseModel):
    dataset: str
    champion: VersionStatus | None
    path: Path | None  # of the bundle in service
    models: list[VersionStatus]  # as they were last measured
    former_champions: list[VersionStatus]  # the latest first
    stale: list[Stale]
    running: str | None


def status(dataset: DatasetPipeline) -> DatasetStatus:
    dataset = replace(dataset, store=Store(dataset.store.root, read_only=True))
    registry = Registry(dataset.state)
    releases = registry.releases()
    champion = champion_status(dataset)
    served = dict.fromkeys((release.model, release.version) for release in reversed(releases) if release.bundle)
    former = [key for key in served if not champion or key[1] != champion.version]
    return DatasetStatus(
        dataset=dataset.name,
        champion=champion,
        path=registry.link if champion else None,
        models=measured_models(dataset),
        former_champions=[_recorded(dataset, releases, *key) for key in former],
        stale=_stale(dataset),
        running=_running(dataset),
    )


def champion_status(dataset: DatasetPipeline) -> VersionStatus | None:
    registry = Registry(dataset.state)
    if not (champion := registry.champion()):
        return None
    releases = registry.releases()
    recorded = _recorded(dataset, releases, champion.model, champion.version)
    last = appointment(releases)
    return recorded.model_copy(update={"decision": last.decision, "reason": last.reason, "decided_at": last.created_at})


def measured_models(dataset: DatasetPipeline) -> list[VersionStatus]:
    releases = Registry(dataset.state).releases()
    measured = []
    for name in dataset.settings.models:
        with suppress(UserError):  # it has no metrics, or they are damaged
            metrics = dataset.cache.current(f"{name}/metrics", MetricFacts)
            today = {"ap": _headline(metrics.table("metrics"))}
            measured.append(_recorded(dataset, releases, name, metrics.facts.model).model_copy(update=today))
    return measured


def _recorded(dataset: DatasetPipeline, releases: list[Release], model: str, version: str) -> VersionStatus:
    history = History(dataset.state)
    metrics = history.metrics_of(model, version)
    last = next((each for each in reversed(releases) if each.version == version and each.decision != "updated"), None)
    return VersionStatus(
        model=model,
        version=version,
        ap={} if metrics is None else _headline(metrics),
        decision=last.decision if last else None,
        reason=last.reason if last else None,
        decided_at=last.created_at if last else None,
        report=dataset.reports.of_version(model, version),
    )


def _headline(metrics: pd.DataFrame) -> dict[str, float]:
    return {
        f"{split}_{shape}": ap
        for split in JUDGED_SPLITS
        for shape in ("box", "mask")
        if (ap := look_up(metrics[metrics.split == split], f"coco_{shape}_ap")) is not None
    }


def _stale(dataset: DatasetPipeline) -> list[Stale]:
    """The steps are taken on a read-only store, where the first that has work to do raises `Outdated`."""
    if not dataset.cache.was_built("files") or dataset.store.format() == 1:
        return [Stale(asset="files", reason="it has not been run")]
    steps: dict[str, tuple[Callable[[], object], str]] = {
        "files": (dataset.files, "photos or labels have changed"),
        "masks": (dataset.masks, "the settings for reading it have changed"),
        "splits": (dataset.splits, "the data or the settings for splitting it have changed"),
        "audit": (dataset.audited, "the data or the models have changed"),
    }
    if first := _first_stale(dataset, steps):
        return [first]
    stale: list[Stale] = []
    for name in dataset.settings.models:
        model = ModelPipeline(dataset, name)
        steps = {
            f"{name}/model": (model.require_current, "its data or its settings have changed"),
            f"{name}/metrics": (model.metrics, "its version, the labels or the settings for scoring have changed"),
            f"{name}/export": (model.export, "its version or its thresholds have changed"),
        }
        stale += filter(None, [_first_stale(dataset, steps)])
    unjudged = [model.model for model in measured_models(dataset) if not model.decision]
    if unjudged and not stale:
        return [Stale(asset="champion", reason=f"{', '.join(unjudged)} has not been judged")]
    return stale


def _first_stale(dataset: DatasetPipeline, steps: dict[str, tuple[Callable[[], object], str]]) -> Stale | None:
    for asset, (step, reason) in steps.items():
        if not dataset.cache.was_built(asset):
            return Stale(asset=asset, reason="it has not been run")
        try:
            step()
        except Outdated:
            return Stale(asset=asset, reason=reason)
        except UserError as error:
            return Stale(asset=asset, reason=str(error).removesuffix("."))
    return None


def _running(dataset: DatasetPipeline) -> str | None:
    if not dataset.state.is_running():
        return None
    step = next(dataset.cache.being_built(), "between two steps")
    model, _, stage = step.partition("/")
    if stage != "weights" or model not in dataset.settings.models:
        return step
    epochs = ModelPipeline(dataset, model).live_epochs
    started = max((draft.stat().st_mtime for draft in dataset.cache.home(step).glob(f"{DRAFT_PREFIX}*")), default=inf)
    done = len(read_table(epochs)) if epochs.exists() and epochs.stat().st_mtime > started else 0
    return f"training {model}, in epoch {done + 1}"
