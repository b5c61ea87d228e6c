"""Executing a dataset's job from our own command, on the Dagster instance that the UI shows."""

import logging
import os
import threading
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import dagster as dg

from detection_assets.errors import UserError
from detection_assets.orchestration.automation import job_name
from detection_assets.orchestration.champion_asset import record_change
from detection_assets.orchestration.project_defs import build_defs
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import load_project, project_path

_TAG = "command"  # by which a run is found while it goes on
_POLL_SECONDS = 0.3


class Event(NamedTuple):
    """What happened in a run, in plain values."""

    kind: Literal["materialised", "failed", "crashed", "warning", "info"]
    asset: str  # within its dataset, such as `grid/model`; empty outside any step
    text: str = ""  # a message
    metadata: Mapping[str, Any] = {}
    seconds: float = 0  # since its step started


def use_project_home() -> None:
    """Without DAGSTER_HOME, runs are kept in the project's folder. Telemetry is off, whatever `dagster.yaml` says."""
    os.environ["DAGSTER_HOME"] = os.environ.get("DAGSTER_HOME") or str(project_path().parent)
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    if not Path(os.environ["DAGSTER_HOME"]).expanduser().is_dir():
        raise UserError(f"DAGSTER_HOME names {os.environ['DAGSTER_HOME']}, which is not a folder.")


def dataset_job(name: str) -> dg.JobDefinition:
    """Each process of a run builds the job by calling this."""
    project = load_project()
    return build_defs(project).resolve_job_def(job_name(DatasetPipeline.open(name, project)))


def execute(
    dataset: DatasetPipeline,
    models: Collection[str],
    configs: Mapping[str, Mapping[str, Any]],
    listener: Callable[[Event], None],
) -> bool:
    """Run the job with these of its models. `configs` holds each asset's run config. Returns whether it succeeded."""
    job = dg.build_reconstructable_job(__name__, dataset_job.__name__, (dataset.name,))
    layer = job.get_definition().asset_layer
    asset_names = {key: "/".join(key.path[1:]) for key in layer.executable_asset_keys}
    steps = {key.to_python_identifier(): name for key, name in asset_names.items()}
    selection = [key for key in asset_names if len(key.path) < 3 or key.path[1] in models]
    run_config = {"ops": {step: {"config": configs[asset]} for step, asset in steps.items() if configs.get(asset)}}
    tags = {_TAG: uuid.uuid4().hex[:12]}
    with _instance() as instance, _following(instance, tags, steps, listener):
        subset = selection if len(selection) < len(asset_names) else None
        return dg.execute_job(job, instance, run_config, tags, asset_selection=subset).success


def show_champion(dataset: DatasetPipeline) -> None:
    """Let the UI know of a change that no run made."""
    use_project_home()
    with _instance() as instance:
        record_change(instance, dataset)


def _instance() -> dg.DagsterInstance:
    home = os.path.expanduser(os.environ["DAGSTER_HOME"])
    return dg.DagsterInstance.local_temp(home, overrides={"telemetry": {"enabled": False}})  # it is kept


@contextmanager
def _following(
    instance: dg.DagsterInstance, tags: dict[str, str], steps: dict[str, str], listener: Callable[[Event], None]
) -> Iterator[None]:
    """Pass on the run's events from its log, which is where they meet under every executor."""
    ended = threading.Event()

    def follow() -> None:
        cursor = None
        starts: dict[str, float] = {}
        last_look = False
        while not last_look:
            last_look = ended.wait(_POLL_SECONDS)
            for run_id in instance.get_run_ids(dg.RunsFilter(tags=tags)):
                page = instance.get_records_for_run(run_id, cursor)
                cursor = page.cursor
                for entry in (record.event_log_entry for record in page.records):
                    step = entry.step_key or ""
                    if entry.dagster_event and entry.dagster_event.is_step_start:
                        starts[step] = entry.timestamp
                    if step and step not in starts and not entry.dagster_event and entry.level == logging.ERROR:
                        continue  # Dagster's word that a step is left out, because another has failed
                    if event := _translated(entry, steps.get(step, "")):
                        listener(event._replace(seconds=entry.timestamp - starts.get(step, entry.timestamp)))

    follower = threading.Thread(target=follow)
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join()


def _translated(entry: dg.EventLogEntry, asset: str) -> Event | None:
    event = entry.dagster_event
    if not event:
        kinds: dict[int, Any] = {logging.INFO: "info", logging.WARNING: "warning", logging.ERROR: "failed"}
        return Event(kinds[entry.level], asset, entry.user_message) if entry.level in kinds else None
    data: Any = event.event_specific_data
    if event.is_step_materialization:
        metadata = {name: value.value for name, value in data.materialization.metadata.items()}
        return Event("materialised", asset, metadata=metadata)
    if not (error := getattr(data, "error", None)) or event.is_job_failure:
        return None
    if error.cls_name in ("DagsterAssetCheckFailedError", "DagsterExecutionInterruptedError"):
        return None  # the step has logged why, or the user knows
    if error.cls_name == "Failure":
        return Event("failed", asset, data.user_failure_data.description)
    return Event("crashed", asset, (error.cause or error).to_string())
