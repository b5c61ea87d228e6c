"""Commands on the project as a whole."""

import json
import shlex
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from detection_assets.commands.output import print_json, print_table
from detection_assets.errors import UserError
from detection_assets.settings.project import create_project, load_project
from detection_assets.store.artifacts import Store
from detection_assets.store.atomic import write_text

if TYPE_CHECKING:
    from detection_assets.pipeline.data import DatasetStages

MATERIALISE = "dagster asset materialize -m detection_assets.definitions --select"


def init(folder: Path) -> None:
    for path in create_project(folder):
        print(f"Wrote {path}")
    print("\nRun the demo:")
    if folder != Path():
        print(f"  cd {shlex.quote(str(folder))}")
    print('  export DAGSTER_HOME="$PWD"  # applies dagster.yaml, which turns telemetry off')
    print(f"  {MATERIALISE} '*'")


def sql(query: str, as_json: bool) -> None:
    import duckdb

    from detection_assets.store.views import connect

    project = load_project()
    try:
        result = connect(Store(project.output), project.model_names).execute(query)
        columns = [column[0] for column in result.description or ()]
        rows = [[float(value) if isinstance(value, Decimal) else value for value in row] for row in result.fetchall()]
    except duckdb.Error as error:
        raise UserError(str(error)) from None
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print_table(columns, rows)


def stages_of(name: str) -> "DatasetStages":
    from detection_assets.pipeline.data import DatasetStages

    project = load_project()
    if name not in project.datasets:
        raise UserError(f"The project has no dataset {name!r}; it has {', '.join(project.datasets) or 'none'}.")
    return DatasetStages(Store(project.output), name, project.datasets[name])


def baseline(name: str) -> None:
    from detection_assets.evaluation.gate import Baseline, read_baselines

    data = stages_of(name)
    gate = data.settings.gate
    if not gate.baseline:
        raise UserError(f"Name the file first: add `gate: {{baseline: baseline.json}}` to {name} in the project file.")
    entries = read_baselines(gate.baseline) if gate.baseline.exists() else {}
    for model in gate.models or data.settings.models:
        metrics = data.current(f"{model}/metrics")
        entries[f"{name}/{model}"] = Baseline.of(metrics.table("metrics"), metrics.facts["val_split"])
    write_text(
        gate.baseline, json.dumps({key: entry.model_dump() for key, entry in sorted(entries.items())}, indent=2) + "\n"
    )
    print(f"Wrote {gate.baseline}. Commit it, with the dataset's `splits:` file if the pipeline makes its splits.")
