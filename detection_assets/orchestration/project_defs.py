"""A project file's Dagster definitions."""

import dagster as dg

from detection_assets.orchestration import automation
from detection_assets.orchestration.building import explaining, identifier, lock_key
from detection_assets.orchestration.dataset_assets import data_assets, release_assets
from detection_assets.orchestration.executors import executor_for
from detection_assets.orchestration.locks import lock_resource
from detection_assets.orchestration.model_assets import model_assets
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.project import Project


def build_defs(project: Project) -> dg.Definitions:
    datasets = [DatasetPipeline.open(name, project) for name in project.datasets]
    assets = []
    for dataset in datasets:
        own = data_assets(dataset)
        own += [asset for name in dataset.settings.models for asset in model_assets(ModelPipeline(dataset, name))]
        own += release_assets(dataset) if dataset.settings.models else []
        # A job that held the project's `catalog` would depend on the other datasets.
        assets += [*own, _catalog(project, own, dataset.name)]
    sensors = [automation.change_sensor(dataset) for dataset in datasets if dataset.settings.watch]
    sensors += [automation.waiting_tick_sensor(dataset) for dataset in datasets if dataset.settings.schedule]
    in_process = project.executor.kind == "in_process"
    return dg.Definitions(
        assets=[*assets, _catalog(project, assets)],
        jobs=[automation.dataset_job(dataset) for dataset in datasets],
        schedules=[automation.dataset_schedule(dataset) for dataset in datasets if dataset.settings.schedule],
        sensors=[*sensors, *([automation.failure_sensor(project)] if project.webhook else [])],
        resources={lock_key(dataset): lock_resource(dataset) if in_process else None for dataset in datasets},
        executor=executor_for(project.executor, datasets),
    )


def _catalog(project: Project, assets: list[dg.AssetsDefinition], dataset: str | None = None) -> dg.AssetsDefinition:
    def write(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        from detection_assets.pipeline.views import write_catalog

        path, rows = write_catalog(project)
        return dg.MaterializeResult(metadata={"path": dg.MetadataValue.path(path), **rows})

    @dg.asset(
        key=[dataset, "catalog"] if dataset else "catalog",
        deps=[asset.key for asset in assets if asset.key.path[-1] in ("splits", "metrics", "suspects", "suggestions")],
        kinds={"duckdb"},
        group_name=identifier(dataset or "catalog"),
    )
    def catalog(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        """Every view as a table in `catalog.duckdb`, for any SQL client."""
        return explaining(write, context, project.output)

    return catalog
