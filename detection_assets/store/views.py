"""The SQL views over a store's current tables."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import duckdb
import pyarrow as pa

from detection_assets.store import tables
from detection_assets.store.artifacts import Store
from detection_assets.store.atomic import publishing

_DATASET, _MODEL = ["dataset"], ["dataset", "model"]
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

Models = Mapping[str, Iterable[str]]


def sources(store: Store, models: Models) -> list[tuple[str, list[str], Path]]:
    """Every table behind a view, as (view, its dataset's and model's names, file)."""
    found = [source for dataset in models for source in _sources(store, dataset, models[dataset])]
    history = sorted((store.root / "history").glob("*/*/[!.]*.parquet"))
    found += [("metric_history", list(path.parts[-3:-1]), path) for path in history]
    return [source for source in found if source[2].exists()]


def _sources(store: Store, dataset: str, models: Iterable[str]) -> Iterator[tuple[str, list[str], Path]]:
    annotations, masks, splits = (store.find(f"{dataset}/{name}") for name in ("annotations", "masks", "splits"))
    if masks and splits and splits.facts["masks"] != masks.version:
        splits = None  # made from older labels
    if masks:
        yield "images", [dataset], (splits or masks).folder / "images.parquet"
        yield "instances", [dataset], masks.folder / "instances.parquet"
    if annotations and masks and masks.facts["annotations"] != annotations.version:
        masks = splits = None
    if latest := splits or masks or annotations:  # each stage carries on its parent's problems
        yield "problems", [dataset], latest.folder / "problems.parquet"
    yield "releases", [dataset], store.root / "state" / dataset / "releases.parquet"
    if suggestions := store.find(f"{dataset}/suggestions"):
        yield "suggestions", [dataset], suggestions.folder / "suggestions.parquet"
    for model in models:
        yield "epochs", [dataset, model], store.home(f"{dataset}/{model}/model") / "epochs.parquet"
        for name in ("predictions", "metrics"):
            if artifact := store.find(f"{dataset}/{model}/{name}"):
                yield name, [dataset, model], artifact.folder / f"{name}.parquet"


def connect(store: Store, models: Models) -> duckdb.DuckDBPyConnection:
    """An in-memory database with every view, over the named datasets and their models."""
    connection = duckdb.connect()
    found = sources(store, models)
    for view, (owners, schema) in _VIEWS.items():
        empty = pa.schema([*((owner, pa.string()) for owner in owners), *schema]).empty_table()
        relation = connection.from_arrow(empty)
        for _, names, path in (source for source in found if source[0] == view):
            constants = [duckdb.ConstantExpression(name) for name in names]
            # DuckDB takes a path as a glob pattern.
            literal = "".join(f"[{letter}]" if letter in "[*?" else letter for letter in str(path))
            rows = connection.read_parquet(literal, hive_partitioning=False)
            relation = relation.union(rows.select(*constants, duckdb.StarExpression()))
        relation.create_view(view)
    return connection


def write_catalog(store: Store, models: Models) -> tuple[Path, dict[str, int]]:
    """Copy the views into `catalog.duckdb`. Returns its path and each table's row count."""
    target, rows = store.root / "catalog.duckdb", {}
    # Built aside and renamed in, because one open reader would block a writer.
    with publishing(target) as draft, connect(store, models) as connection:
        connection.execute(f"ATTACH {duckdb.ConstantExpression(str(draft))} AS published")
        for view in _VIEWS:
            rows[view] = connection.execute(f"CREATE TABLE published.{view} AS FROM {view}").fetchall()[0][0]
        connection.execute("DETACH published")
        target.with_suffix(".duckdb.wal").unlink(missing_ok=True)  # the old file's log would spoil the new one
    return target, rows
