"""The SQL views over a project's current tables."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from detection_assets.errors import DamagedError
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
    "metric_history": (_MODEL, tables.METRIC_HISTORY),
    "releases": (_DATASET, tables.RELEASES),
    "suggestions": (_DATASET, tables.SUGGESTIONS),
}


class _Source(NamedTuple):
    """Some of a view's rows."""

    view: str
    owners: list[str]  # the names of its dataset, and of its model
    rows: Path | pa.Table | DamagedError


def connect(project: Project, *, skip_damaged: bool = False) -> duckdb.DuckDBPyConnection:
    """An in-memory database with every view. Querying one that rests on a damaged table fails, and says why."""
    store = Store(project.output)
    sources = [source for name, settings in project.datasets.items() for source in _sources(store, name, settings)]
    for path in sorted((store.root / "history").glob("*/*/[!.]*.parquet")):
        sources.append(_Source("metric_history", list(path.parts[-3:-1]), path))
    connection = duckdb.connect()
    for view, (owners, schema) in _VIEWS.items():
        relation = connection.from_arrow(
            pa.schema([*((owner, pa.string()) for owner in owners), *schema]).empty_table()
        )
        for source in (source for source in sources if source.view == view):
            try:
                relation = relation.union(_relation(connection, source, schema))
            except DamagedError as error:
                if skip_damaged:
                    logger.warning(f"The `{view}` table lacks the rows of {'/'.join(source.owners)}: {error}")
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


def _relation(connection: duckdb.DuckDBPyConnection, source: _Source, schema: pa.Schema) -> duckdb.DuckDBPyRelation:
    """A column that an earlier release did not write is null."""
    if isinstance(source.rows, DamagedError):
        raise source.rows
    if isinstance(source.rows, Path):
        # DuckDB takes a path as a glob pattern.
        literal = "".join(f"[{letter}]" if letter in "[*?" else letter for letter in str(source.rows))
        try:
            rows = connection.read_parquet(literal, hive_partitioning=False)
        except duckdb.Error:
            raise DamagedError(f"{source.rows} is damaged.") from None
    else:
        rows = connection.from_arrow(source.rows)
    null = duckdb.ConstantExpression(None)
    columns = [duckdb.ColumnExpression(name) if name in rows.columns else null for name in schema.names]
    return rows.select(*map(duckdb.ConstantExpression, source.owners), *columns)


def _sources(store: Store, dataset: str, settings: DatasetSettings) -> Iterator[_Source]:
    cache = Cache(store, dataset)

    def current(name: str) -> Artifact[Facts] | DamagedError | None:
        try:
            return cache.current(name, Facts) if cache.was_built(name) else None
        except DamagedError as error:
            return error

    def table(view: str, artifact: Artifact[Facts] | DamagedError | None, *model: str) -> Iterator[_Source]:
        if artifact:
            rows = artifact.folder / f"{view}.parquet" if isinstance(artifact, Artifact) else artifact
            yield _Source(view, [dataset, *model], rows)

    annotations = current("annotations")
    masks = current("masks")
    splits = current("splits")
    if _is_outdated(splits, masks):
        splits = None
    yield from table("images", splits or masks)
    yield from table("instances", masks)
    # Each stage carries on its parent's problems.
    yield from table("problems", annotations if _is_outdated(masks, annotations) else splits or masks or annotations)
    if settings.unlabelled:
        yield from table("suggestions", current("suggestions"))
    for model in settings.models:
        yield from table("predictions", current(f"{model}/predictions"), model)
        yield from table("metrics", current(f"{model}/metrics"), model)
        if (epochs := cache.home(f"{model}/model") / "epochs.parquet").exists():
            yield _Source("epochs", [dataset, model], epochs)
    try:
        yield _Source(
            "releases", [dataset], tables.from_rows(Registry(State(store, dataset)).releases(), tables.RELEASES)
        )
    except DamagedError as error:
        yield _Source("releases", [dataset], error)


def _is_outdated(child: Artifact[Facts] | DamagedError | None, parent: Artifact[Facts] | DamagedError | None) -> bool:
    """Whether it was made from an earlier version of its parent. Format 1 did not list parents."""
    if not (isinstance(child, Artifact) and isinstance(parent, Artifact) and child.manifest.parents):
        return False
    return parent.address not in child.manifest.parents
