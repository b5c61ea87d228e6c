"""Commands on the project as a whole."""

import json
import shlex
from decimal import Decimal
from pathlib import Path

from detection_assets.commands.output import print_json, print_table
from detection_assets.errors import UserError
from detection_assets.project import create_project, load_project
from detection_assets.store.atomic import write_text


def init(folder: Path) -> None:
    print(f"Wrote {', '.join(map(str, create_project(folder)))}")
    entering = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    print(f"Try the demo: {entering}detection-assets run demo")


def sql(query: str, as_json: bool) -> None:
    import duckdb

    from detection_assets.pipeline.views import connect

    try:
        result = connect(load_project()).execute(query)
        columns = [column[0] for column in result.description or ()]
        rows = [[float(value) if isinstance(value, Decimal) else value for value in row] for row in result.fetchall()]
    except duckdb.Error as error:
        raise UserError(str(error)) from None
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print_table(columns, rows)


def baseline(name: str) -> None:
    from detection_assets.evaluation.gate import read_baselines
    from detection_assets.pipeline.baseline import measure_baselines
    from detection_assets.pipeline.dataset import DatasetPipeline

    dataset = DatasetPipeline.open(name)
    path = dataset.settings.gate.baseline
    if not path:
        raise UserError(f"Name the file first: add `gate: {{baseline: baseline.json}}` to {name} in the project file.")
    entries = read_baselines(path) if path.exists() else {}
    entries |= measure_baselines(dataset)
    values = {key: entry.model_dump(exclude_none=True) for key, entry in sorted(entries.items())}
    write_text(path, json.dumps(values, indent=2) + "\n")
    print(f"Wrote {path}. Commit it, with the dataset's `splits:` file if the pipeline makes its splits.")
