"""Jobs, schedules and sensors: retraining with nobody watching."""

import json
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import dagster as dg

from detection_assets.errors import UserError
from detection_assets.orchestration.building import identifier
from detection_assets.orchestration.scanning import scanned
from detection_assets.pipeline import webhook
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import Project
from detection_assets.store.atomic import discard, write_text

_START_UP = timedelta(minutes=1)  # from a run's start until it holds its dataset


def job_name(dataset: DatasetPipeline) -> str:
    return f"{identifier(dataset.name)}_job"


def dataset_job(dataset: DatasetPipeline) -> Any:
    selection = dg.AssetSelection.key_prefixes([dataset.name])
    return dg.define_asset_job(
        job_name(dataset), selection, description=f"Bring {dataset.name} up to date, from its files to its champion."
    )


def _is_busy(instance: dg.DagsterInstance, dataset: DatasetPipeline) -> bool:
    """Whether a run holds the dataset or is about to. Dagster's own word will not do: a killed run stays started."""
    status = dg.DagsterRunStatus
    waiting = dg.RunsFilter(job_name=job_name(dataset), statuses=[status.QUEUED])
    starting = dg.RunsFilter(
        job_name=job_name(dataset),
        statuses=[status.NOT_STARTED, status.STARTING, status.STARTED],
        updated_after=datetime.now(UTC) - _START_UP,
    )
    return dataset.state.is_running() or any(instance.get_run_ids(runs, limit=1) for runs in (waiting, starting))


def _waiting_tick(dataset: DatasetPipeline) -> Path:
    """A file that stands for all the ticks that came during a run."""
    return dataset.cache.memos / "waiting_tick"


def waiting_tick_sensor(dataset: DatasetPipeline) -> dg.SensorDefinition:
    @dg.sensor(
        name=f"{identifier(dataset.name)}_waiting_tick",
        job_name=job_name(dataset),
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Starts one run for the ticks that came during another, unless that one was terminated.",
    )
    def waiting_tick(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        marker = _waiting_tick(dataset)
        if not marker.exists():
            return dg.SkipReason("No tick is waiting.")
        if _is_busy(context.instance, dataset):
            return dg.SkipReason("A tick waits for the present run to end.")
        since = datetime.fromtimestamp(marker.stat().st_mtime, UTC)
        discard(marker)
        ended = dg.RunsFilter(
            statuses=[dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED], updated_after=since
        )
        if any(_is_of(run, dataset) for run in context.instance.get_runs(ended)):
            return dg.SkipReason("The run was terminated, so the waiting tick is dropped.")
        return dg.RunRequest()

    return waiting_tick


def _is_of(run: dg.DagsterRun, dataset: DatasetPipeline) -> bool:
    return run.job_name == job_name(dataset) or any(key.path[0] == dataset.name for key in run.asset_selection or ())


def dataset_schedule(dataset: DatasetPipeline) -> dg.ScheduleDefinition:
    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if _is_busy(context.instance, dataset):
            write_text(_waiting_tick(dataset), "")
            return dg.SkipReason("A run is going on. One more will start when it ends.")
        discard(_waiting_tick(dataset))
        return dg.RunRequest()

    try:
        return dg.ScheduleDefinition(
            name=f"{identifier(dataset.name)}_schedule",
            job_name=job_name(dataset),
            cron_schedule=dataset.settings.schedule,
            execution_timezone=dataset.settings.timezone,
            execution_fn=tick,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
    except dg.DagsterInvalidDefinitionError:
        raise UserError(
            f"datasets.{dataset.name}.schedule: {dataset.settings.schedule!r} is not a cron line, such as '0 2 * * *'."
        ) from None


def change_sensor(dataset: DatasetPipeline) -> dg.SensorDefinition:
    settle = dataset.settings.settle_seconds

    @dg.sensor(
        name=f"{identifier(dataset.name)}_changed",
        job_name=job_name(dataset),
        minimum_interval_seconds=round(min(max(settle / 2, 1), 60)),
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Starts a run once the files' content has changed, and has then stopped changing.",
    )
    def changed(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if not (content := scanned(dataset)):
            return dg.SkipReason("The files are still being read.")
        cursor = json.loads(context.cursor or "{}")
        if cursor.get("seen") != content:
            context.update_cursor(json.dumps(cursor | {"seen": content, "since": time.time()}))
            return dg.SkipReason("The files have changed; waiting for them to settle.")
        if cursor.get("launched") == content:
            return dg.SkipReason("Nothing has changed.")
        if time.time() - cursor["since"] < settle:
            return dg.SkipReason("Waiting for the files to settle.")
        if _is_busy(context.instance, dataset):
            return dg.SkipReason("The files have changed; waiting for the present run to end.")
        context.update_cursor(json.dumps(cursor | {"launched": content}))
        return dg.RunRequest()

    return changed


def failure_sensor(project: Project) -> dg.SensorDefinition:
    @dg.run_failure_sensor(
        name="report_failures", default_status=dg.DefaultSensorStatus.RUNNING, minimum_interval_seconds=10
    )
    def report_failures(context: dg.RunFailureSensorContext) -> None:
        """Posts each failed run to the webhook."""
        causes = [getattr(event.event_specific_data, "error", None) for event in context.get_step_failure_events()]
        cause = next((error.message.strip() for error in causes if error), context.failure_event.message)
        run = context.dagster_run
        webhook.post(project, context.log, "failed", f"{run.job_name} failed: {cause}", run.run_id, job=run.job_name)

    return report_failures
