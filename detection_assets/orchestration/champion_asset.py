"""`D/champion`, and telling Dagster when a command has changed what is in service."""

from typing import Any

import dagster as dg

from detection_assets.orchestration.building import page_links, stage_asset, table
from detection_assets.pipeline import webhook
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.pruning import prune
from detection_assets.pipeline.status import champion_status, measured_models
from detection_assets.reports.context import CHAMPION_PAGE
from detection_assets.reports.pages import markdown_text
from detection_assets.state.registry import Registry

_CHECK = "in_service"


def champion_asset(dataset: DatasetPipeline) -> dg.AssetsDefinition:
    exports = [f"{model}/export" for model in dataset.settings.models]
    check = dg.AssetCheckSpec(_CHECK, asset=[dataset.name, "champion"], description="A model is in service.")

    @stage_asset(dataset, "champion", exports, {"onnx"}, check_specs=[check])
    def champion(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        """The model in service. A challenger replaces it only when it is significantly better on val."""
        decisions = promote_best(dataset)
        for decision in decisions:
            webhook.announce(dataset, context.log, decision, context.run.run_id)
        release = Registry(dataset.state).champion()
        if not release:
            context.log.warning(f"No model of {dataset.name} is in service")
        elif not any(decision.bundle for decision in decisions):
            context.log.info(f"{release.model} {release.version} stays in service")
        return dg.MaterializeResult(
            data_version=dg.DataVersion(str(release.bundle) if release else "none"),
            metadata=_metadata(dataset) | {"pruned": prune(dataset)},
            check_results=[dg.AssetCheckResult(passed=bool(release), description=_why_none(dataset))],
        )

    return champion


def record_change(instance: dg.DagsterInstance, dataset: DatasetPipeline) -> None:
    release = Registry(dataset.state).champion()
    key = dg.AssetKey([dataset.name, "champion"])
    tags = {"dagster/data_version": str(release.bundle) if release else "none"}
    context = dataset.reports.context()
    events: list[Any] = [
        dg.AssetMaterialization(key, metadata=_metadata(dataset), tags=tags),
        dg.AssetCheckEvaluation(key, _CHECK, passed=bool(release), description=_why_none(dataset)),
    ]
    for latest in measured_models(dataset):
        service = context.standing(latest.version).sentence
        events.append(dg.AssetObservation([dataset.name, latest.model, "report"], metadata={"service": service}))
    for event in events:
        instance.report_runless_asset_event(event)


def _metadata(dataset: DatasetPipeline) -> dict[str, Any]:
    context = dataset.reports.context()
    rows = [
        {"latest": f"{each.model} {each.version}", "service": standing.state, "why": standing.why}
        for each in measured_models(dataset)
        if (standing := context.standing(each.version))
    ]
    models = {"models": table(rows)} if rows else {}
    if not (context.champion and (status := champion_status(dataset))):
        return {"champion": "none is in service", **models}
    page = dataset.reports.folder / CHAMPION_PAGE
    return {
        "champion": f"{status.model} {status.version}",
        "reason": context.champion.why,
        **{f"{name}_ap": round(ap, 3) for name, ap in status.ap.items()},
        **(page_links(dataset, page) if page.exists() else {}),
        "path": dg.MetadataValue.path(Registry(dataset.state).link),
        **models,
    }


def _why_none(dataset: DatasetPipeline) -> str | None:
    if Registry(dataset.state).champion():
        return None
    reasons = [f"{each.model}: {each.reason}." for each in measured_models(dataset) if each.reason]
    next_step = f"Improve a model, relax the `gate`, or run `detection-assets promote {dataset.name} MODEL`."
    return markdown_text(" ".join(["No model is in service.", *reasons, next_step]))
