"""A project file's Dagster definitions."""

import dagster as dg

from detection_assets.orchestration import automation
from detection_assets.orchestration.building import explaining, lock_key
from detection_assets.orchestration.dataset_assets import data_assets, release_assets
from detection_assets.orchestration.executors import executor_for
from detection_assets.orchestration.locks import lock_resource
from detection_assets.orchestration.model_assets import model_assets
from detection_assets.pipeline.data import DatasetStages
from detection_assets.pipeline.model import ModelStages
from detection_assets.settings.project import Project
from detection_assets.store.artifacts import Store


def build_defs(project: Project) -> dg.Definitions:
    store = Store(project.output)
    datasets = [DatasetStages(store, name, settings) for name, settings in project.datasets.items()]
    assets = []
    for data in datasets:
        assets += data_assets(data)
        assets += [asset for name in data.settings.models for asset in model_assets(ModelStages(data, name))]
        assets += release_assets(data, project.webhook) if data.settings.models else []
    sensors = [automation.change_sensor(data) for data in datasets if data.settings.watch]
    in_process = project.executor.kind == "in_process"
    return dg.Definitions(
        assets=[*assets, _catalog(store, project, assets)],
        jobs=[automation.dataset_job(data) for data in datasets],
        schedules=[automation.dataset_schedule(data) for data in datasets if data.settings.schedule],
        sensors=[*sensors, *([automation.failure_sensor(project.webhook)] if project.webhook else [])],
        resources={lock_key(data): lock_resource(data) if in_process else None for data in datasets},
        executor=executor_for(project.executor, datasets),
    )


def _catalog(store: Store, project: Project, assets: list[dg.AssetsDefinition]) -> dg.AssetsDefinition:
    def write(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        from detection_assets.store.views import write_catalog

        path, rows = write_catalog(store, project.model_names)
        return dg.MaterializeResult(metadata={"path": dg.MetadataValue.path(path), **rows})

    @dg.asset(
        deps=[asset.key for asset in assets if asset.key.path[-1] in ("splits", "metrics", "champion", "suggestions")],
        kinds={"duckdb"},
        group_name="catalog",
    )
    def catalog(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        """Every view as a table in `catalog.duckdb`, for any SQL client."""
        return explaining(write, context)

    return catalog
