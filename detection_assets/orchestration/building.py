"""What every asset shares: its key, its dataset's lock, readable failures and versioned results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from detection_assets.errors import UserError
from detection_assets.logs import forwarding
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.reports.drawing import data_url
from detection_assets.reports.pages import markdown_table
from detection_assets.store.atomic import explaining_full_disk
from detection_assets.store.stage import Artifact

Body = Callable[[dg.AssetExecutionContext], Any]

# For a page that tells of what other steps decide. It cannot depend on them, since it must be written if they fail.
AFTER_THE_OTHERS = {"dagster/priority": "-1"}


def identifier(name: str) -> str:
    return name.replace("-", "_")


def lock_key(dataset: DatasetPipeline) -> str:
    return f"{identifier(dataset.name)}_lock"


def explaining(body: Body, context: dg.AssetExecutionContext, output: Path) -> Any:
    """Run an asset's body, logging to its step. A fault that the user can mend fails it with its message alone."""
    try:
        with forwarding(context.log), explaining_full_disk(output):
            return body(context)
    except UserError as error:
        message = str(error)
    raise dg.Failure(message, allow_retries=False)


def stage_asset(
    dataset: DatasetPipeline, stage: str, deps: Sequence[str], kinds: set[str], **options: Any
) -> Callable[[Body], dg.AssetsDefinition]:
    """Make `<dataset>/<stage>` from a function, whose docstring describes it. `deps` are stages of the same dataset."""

    def decorate(body: Body) -> dg.AssetsDefinition:
        @dg.asset(
            key=[dataset.name, *stage.split("/")],
            deps=[dg.AssetKey([dataset.name, *dep.split("/")]) for dep in deps],
            description=" ".join((body.__doc__ or "").split()),
            group_name=identifier("/".join([dataset.name, *stage.split("/")[:-1]])),
            kinds=kinds,
            required_resource_keys={lock_key(dataset)},
            **options,
        )
        def asset(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
            return explaining(body, context, dataset.store.root)

        return asset

    return decorate


def result(
    artifact: Artifact,
    *facts: str,
    checks: Sequence[dg.AssetCheckResult] = (),
    data_version: str | None = None,
    **metadata: Any,
) -> dg.MaterializeResult:
    """An artifact's materialisation, showing the named `facts`. By default, its key is the data version."""
    shown = {name: getattr(artifact.facts, name) for name in facts} | metadata
    if "rows" in shown:
        shown["dagster/row_count"] = shown.pop("rows")
    shown |= {"reused": artifact.reused, "folder": artifact.folder}
    metadata = {name: _shown(value) for name, value in shown.items() if value is not None}
    version = dg.DataVersion(data_version or artifact.key)
    return dg.MaterializeResult(data_version=version, metadata=metadata, check_results=checks)


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shown(item) for name, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.3g}") if abs(value) < 100 else float(round(value))
    return dg.MetadataValue.path(value) if isinstance(value, Path) else value


def page_links(dataset: DatasetPipeline, page: Path) -> dict[str, Any]:
    """A link that opens the page while `detection-assets ui` runs, and its path."""
    server = dataset.project.reports_url or f"http://127.0.0.1:{dataset.project.reports_port}"
    link = dg.MetadataValue.url(f"{server.rstrip('/')}/{dataset.name}/{page.name}")
    return {"open": link, "report": dg.MetadataValue.path(page)}


def table(rows: Sequence[dict[str, Any]]) -> dg.MetadataValue | None:
    return dg.MetadataValue.md(markdown_table(rows)) if rows else None


def picture(path: Path) -> dg.MetadataValue:
    return dg.MetadataValue.md(f"![preview]({data_url(path.read_bytes())})")
