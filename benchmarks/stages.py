"""Every stage and command as users run them, on the synthetic demo's images, and on ten times as many.

Other numbers of images can be given as arguments.
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import SCRIPTS, materialise, measured, project, step_seconds
from detection_assets.formats import demo


def empty_run(folder, assets):
    """What Dagster alone takes."""
    definitions = folder / "empty.py"
    definitions.write_text(
        "import dagster as dg\n"
        f"assets = [dg.asset(name=f'a{{n}}')(lambda: None) for n in range({assets})]\n"
        "defs = dg.Definitions(assets, executor=dg.in_process_executor)\n"
    )
    return measured(SCRIPTS / "dagster", "asset", "materialize", "-f", definitions, "--select", "*")[0]


def timings(folder, count):
    demo.generate(folder / "data", count=count)
    data = project(folder, path="data", models={"m": {"image_size": 128, "epochs": 2}})
    whole, _, _ = measured(*materialise("*"))
    seconds = step_seconds()
    seconds |= {"the whole run": whole, "a run with nothing changed": measured(*materialise("*"))[0]}
    seconds["as many empty assets"] = empty_run(folder, len(step_seconds()))
    retrained = {"ops": {"d__m__model": {"config": {"epochs": 1}}}}
    measured(*materialise("*d/m/export"), "--config-json", json.dumps(retrained))
    seconds["export, after retraining"] = step_seconds()["export"]
    photo, coco = data.dataset().images.path[0], folder / "coco"
    demo.generate(folder / "new", count=count // 3, seed=1)
    commands = {
        "--help": ["--help"],
        "sql": ["sql", "SELECT count(*) FROM instances"],
        "predict, one image": ["predict", "d", photo],
        "predict, every image": ["predict", "d", Path(photo).parent, "--coco", folder / "found.json"],
        "score": ["score", folder / "data", folder / "found.json"],
        "convert": ["convert", "d", coco, "--to", "coco"],
        "suspects, after retraining": ["suspects", "d"],
        "diff": ["diff", "d"],
        "prelabel": ["prelabel", "d", folder / "new", folder / "chosen", "--to", "coco", "--top", "50"],
        "add": ["add", folder / "data", "--name", "again"],
        "add --to": ["add", folder / "new", "--to", "d"],
    }
    return seconds | {name: measured(SCRIPTS / "detection-assets", *words)[0] for name, words in commands.items()}


if __name__ == "__main__":
    columns = {}
    for count in map(int, sys.argv[1:] or (300, 3000)):
        with tempfile.TemporaryDirectory() as folder:
            columns[f"{count} images"] = timings(Path(folder), count)
    print(pd.DataFrame(columns).round(2).to_string())
