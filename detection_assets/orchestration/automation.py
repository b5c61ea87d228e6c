"""Jobs, schedules and sensors: retraining with nobody watching."""

import json
import time
from typing import Any

import dagster as dg

from detection_assets.errors import UserError
from detection_assets.orchestration.building import identifier
from detection_assets.pipeline import webhook
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.stage import identity


def job_name(dataset: DatasetPipeline) -> str:
    return f"{identifier(dataset.name)}_job"


def dataset_job(dataset: DatasetPipeline) -> Any:
    selection = dg.AssetSelection.key_prefixes([dataset.name]) | dg.AssetSelection.assets("catalog")
    return dg.define_asset_job(
        job_name(dataset), selection, description=f"Bring {dataset.name} up to date, from its files to its champion."
    )


def _waiting(instance: dg.DagsterInstance, dataset: DatasetPipeline) -> dg.SkipReason | None:
    """One run in the queue is enough. Started runs do not count: a killed one stays so for ever."""
    waiting = instance.get_run_ids(
        dg.RunsFilter(job_name=job_name(dataset), statuses=[dg.DagsterRunStatus.QUEUED]), limit=1
    )
    return dg.SkipReason("A run is already waiting to start.") if waiting else None


def dataset_schedule(dataset: DatasetPipeline) -> dg.ScheduleDefinition:
    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return _waiting(context.instance, dataset) or dg.RunRequest()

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
        try:
            scans = [source.scan() for source in dataset.sources]
            content = fingerprint(identity(scans), dataset.settings.unlabelled and dataset.scan_unlabelled())
        except UserError as error:  # a run will fail with it, and so be seen, once it has lasted
            content = fingerprint(str(error))
        cursor = json.loads(context.cursor or "{}")
        if cursor.get("seen") != content:
            context.update_cursor(json.dumps(cursor | {"seen": content, "since": time.time()}))
            return dg.SkipReason("The files have changed; waiting for them to settle.")
        if cursor.get("launched") == content:
            return dg.SkipReason("Nothing has changed.")
        if time.time() - cursor["since"] < settle:
            return dg.SkipReason("Waiting for the files to settle.")
        context.update_cursor(json.dumps(cursor | {"launched": content}))
        return _waiting(context.instance, dataset) or dg.RunRequest()

    return changed


def failure_sensor(url: str) -> dg.SensorDefinition:
    @dg.run_failure_sensor(
        name="report_failures", default_status=dg.DefaultSensorStatus.RUNNING, minimum_interval_seconds=10
    )
    def report_failures(context: dg.RunFailureSensorContext) -> None:
        """Posts each failed run to the webhook."""
        causes = [getattr(event.event_specific_data, "error", None) for event in context.get_step_failure_events()]
        cause = next((error.message.strip() for error in causes if error), context.failure_event.message)
        run = context.dagster_run
        webhook.post(url, context.log, "failed", f"{run.job_name} failed: {cause}", job=run.job_name, run_id=run.run_id)

    return report_failures
