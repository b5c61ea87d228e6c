"""What every asset shares: its key, its dataset's lock, readable failures and versioned results."""

import errno
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from detection_assets.errors import UserError
from detection_assets.pipeline.data import DatasetStages
from detection_assets.reports.drawing import data_url
from detection_assets.reports.pages import markdown_table
from detection_assets.store.artifacts import Artifact

Body = Callable[[dg.AssetExecutionContext], Any]


def identifier(name: str) -> str:
    return name.replace("-", "_")


def lock_key(data: DatasetStages) -> str:
    return f"{identifier(data.name)}_lock"


def explaining(body: Body, context: dg.AssetExecutionContext) -> Any:
    """Run an asset's body. A fault that the user can mend fails the step with its message alone."""
    try:
        return body(context)
    except UserError as error:
        message = str(error)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = (
            "The `output` folder's disk is full. Nothing that was published is harmed: free some space and run again."
        )
    raise dg.Failure(message, allow_retries=False)


def stage_asset(
    data: DatasetStages, stage: str, deps: Sequence[str], kinds: set[str], **options: Any
) -> Callable[[Body], dg.AssetsDefinition]:
    """Make `<dataset>/<stage>` from a function, whose docstring describes it. `deps` are stages of the same dataset."""

    def decorate(body: Body) -> dg.AssetsDefinition:
        @dg.asset(
            key=[data.name, *stage.split("/")],
            deps=[dg.AssetKey([data.name, *dep.split("/")]) for dep in deps],
            description=" ".join((body.__doc__ or "").split()),
            group_name=identifier(data.name),
            kinds=kinds,
            required_resource_keys={lock_key(data)},
            **options,
        )
        def asset(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
            return explaining(body, context)

        return asset

    return decorate


def result(
    artifact: Artifact, *facts: str, checks: Sequence[dg.AssetCheckResult] = (), **metadata: Any
) -> dg.MaterializeResult:
    """An artifact's materialisation, showing the named `facts`. Its fingerprint is the data version."""
    shown = {name: artifact.facts[name] for name in facts if name in artifact.facts} | metadata
    if "rows" in shown:
        shown["dagster/row_count"] = shown.pop("rows")
    shown |= {"reused": artifact.reused, "folder": artifact.folder}
    metadata = {
        name: dg.MetadataValue.path(value) if isinstance(value, Path) else value
        for name, value in shown.items()
        if value is not None
    }
    return dg.MaterializeResult(data_version=dg.DataVersion(artifact.version), metadata=metadata, check_results=checks)


def table(rows: Sequence[dict[str, Any]]) -> dg.MetadataValue | None:
    return dg.MetadataValue.md(markdown_table(rows)) if rows else None


def picture(path: Path) -> dg.MetadataValue:
    return dg.MetadataValue.md(f"![preview]({data_url(path.read_bytes())})")
