"""The SQL views over a project's current tables."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from detection_assets.errors import DamagedError
from detection_assets.pipeline.dataset import BOX_MASKS
from detection_assets.project import DatasetSettings, Project
from detection_assets.state.folder import State
from detection_assets.state.registry import Registry
from detection_assets.store import tables
from detection_assets.store.atomic import publishing
from detection_assets.store.cache import Cache
from detection_assets.store.root import Store
from detection_assets.store.stage import Artifact, Facts

logger = logging.getLogger(__name__)

_DATASET = ["dataset"]
_MODEL = ["dataset", "model"]
_VIEWS = {
    "images": (_DATASET, tables.IMAGES),
    "instances": (_DATASET, tables.INSTANCES),
    "problems": (_DATASET, tables.PROBLEMS),
    "epochs": (_MODEL, tables.EPOCHS),
    "predictions": (_MODEL, tables.PREDICTIONS),
    "metrics": (_MODEL, tables.METRICS),
    "source_metrics": (_MODEL, tables.SOURCE_METRICS),
    "metric_history": (_MODEL, tables.METRIC_HISTORY),
    "releases": (_DATASET, tables.RELEASES),
    "suggestions": (_DATASET, tables.SUGGESTIONS),
    "suspects": (_DATASET, tables.SUSPECTS),
    "model_masks": (_DATASET, tables.MODEL_MASKS),
}


class _Rows(NamedTuple):
    """Some of a view's rows."""

    view: str
    owners: list[str]  # the names of its dataset, and of its model
    rows: Path | pa.Table | DamagedError


def connect(project: Project, *, skip_damaged: bool = False) -> duckdb.DuckDBPyConnection:
    """An in-memory database with every view. Querying one that rests on a damaged table fails, and says why."""
    store = Store(project.output)
    parts = [part for name, settings in project.datasets.items() for part in _parts(store, name, settings)]
    for path in sorted((store.root / "history").glob("*/*/[!.]*.parquet")):
        parts.append(_Rows("metric_history", list(path.parts[-3:-1]), path))
    connection = duckdb.connect()
    for view, (owners, schema) in _VIEWS.items():
        relation = connection.from_arrow(
            pa.schema([*((owner, pa.string()) for owner in owners), *schema]).empty_table()
        )
        for part in (part for part in parts if part.view == view):
            try:
                relation = relation.union(_relation(connection, part, schema))
            except DamagedError as error:
                if skip_damaged:
                    logger.warning(f"The `{view}` table lacks the rows of {'/'.join(part.owners)}: {error}")
                else:
                    failure = duckdb.FunctionExpression("error", duckdb.ConstantExpression(str(error)))
                    nulls = [duckdb.ConstantExpression(None)] * len(relation.columns)
                    relation = relation.union(connection.sql("SELECT 1").filter(failure).select(*nulls))
        relation.create_view(view)
    return connection


def write_catalog(project: Project) -> tuple[Path, dict[str, int]]:
    """Copy the views into `catalog.duckdb`. Returns its path and each table's row count."""
    target = project.output / "catalog.duckdb"
    row_counts = {}
    # Built aside and renamed in, because one open reader would block a writer.
    # Damage that is left by now is another dataset's, whose own next run will mend it.
    with publishing(target) as draft, connect(project, skip_damaged=True) as connection:
        connection.execute(f"ATTACH {duckdb.ConstantExpression(str(draft))} AS published")
        for view in _VIEWS:
            row_counts[view] = connection.execute(f"CREATE TABLE published.{view} AS FROM {view}").fetchall()[0][0]
        connection.execute("DETACH published")
        target.with_suffix(".duckdb.wal").unlink(missing_ok=True)  # the old file's log would spoil the new one
    return target, row_counts


def _relation(connection: duckdb.DuckDBPyConnection, part: _Rows, schema: pa.Schema) -> duckdb.DuckDBPyRelation:
    """A column that an earlier release did not write is null."""
    if isinstance(part.rows, DamagedError):
        raise part.rows
    if isinstance(part.rows, Path):
        # DuckDB takes a path as a glob pattern.
        literal = "".join(f"[{letter}]" if letter in "[*?" else letter for letter in str(part.rows))
        try:
            rows = connection.read_parquet(literal, hive_partitioning=False)
        except duckdb.Error:
            raise DamagedError(f"{part.rows} is damaged.") from None
    else:
        rows = connection.from_arrow(part.rows)
    null = duckdb.ConstantExpression(None)
    columns = [duckdb.ColumnExpression(name) if name in rows.columns else null for name in schema.names]
    return rows.select(*map(duckdb.ConstantExpression, part.owners), *columns)


def _parts(store: Store, dataset: str, settings: DatasetSettings) -> Iterator[_Rows]:
    cache = Cache(store, dataset)

    def current(name: str) -> Artifact[Facts] | DamagedError | None:
        try:
            return cache.current(name, Facts) if cache.was_built(name) else None
        except DamagedError as error:
            return error

    def table(view: str, artifact: Artifact[Facts] | DamagedError | None, *model: str) -> Iterator[_Rows]:
        if isinstance(artifact, DamagedError):
            yield _Rows(view, [dataset, *model], artifact)
        elif artifact and (path := artifact.folder / f"{view}.parquet").exists():  # an earlier release had fewer
            yield _Rows(view, [dataset, *model], path)

    annotations = current("annotations")
    masks = current("masks")
    splits = current("splits")
    if _is_outdated(splits, masks):
        splits = None
    yield from table("images", splits or masks)
    yield from table("instances", masks)
    # Each stage carries on its parent's problems.
    yield from table("problems", annotations if _is_outdated(masks, annotations) else splits or masks or annotations)
    yield from table("model_masks", current(BOX_MASKS))
    yield from table("suspects", current("suspects"))
    if settings.unlabelled:
        yield from table("suggestions", current("suggestions"))
    for model in settings.models:
        yield from table("predictions", current(f"{model}/predictions"), model)
        metrics = current(f"{model}/metrics")
        yield from table("metrics", metrics, model)
        yield from table("source_metrics", metrics, model)
        if (epochs := cache.home(f"{model}/model") / "epochs.parquet").exists():
            yield _Rows("epochs", [dataset, model], epochs)
    try:
        yield _Rows(
            "releases", [dataset], tables.from_rows(Registry(State(store, dataset)).releases(), tables.RELEASES)
        )
    except DamagedError as error:
        yield _Rows("releases", [dataset], error)


def _is_outdated(child: Artifact[Facts] | DamagedError | None, parent: Artifact[Facts] | DamagedError | None) -> bool:
    """Whether it was made from an earlier version of its parent. Format 1 did not list parents."""
    if not (isinstance(child, Artifact) and isinstance(parent, Artifact) and child.manifest.parents):
        return False
    return parent.address not in child.manifest.parents
