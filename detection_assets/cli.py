"""The `detection-assets` command. Each imports its work when called, so that `--help` is instant."""

import gc
import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from detection_assets.errors import UserError, require_extra
from detection_assets.logs import console_logger, forwarding

app = typer.Typer(
    help="Labelled images in; detectors, mAP and reports out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Queue = StrEnum("Queue", ["dagster", "gpu"])
ScoreColumn = StrEnum("ScoreColumn", ["first", "last"])

Dataset = Annotated[str, Argument(help="A dataset's name in the project file.")]
Images = Annotated[Path | None, Option(help="The photos' folder, if they lie apart from the labels.")]
LabelFormat = Annotated[str | None, Option("--format", help="Where there are several, such as coco or yolo.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A dataset's setting, as in the project file.")
]
Json = Annotated[bool, Option("--json", help="Print a JSON array of rows.")]


def _options(images: Path | None, label_format: str | None, assignments: list[str] | None) -> dict[str, Any]:
    """The dataset's settings that the command line gives."""
    from detection_assets.settings.base import parse_assignments

    named = {"images": images, "format": label_format}
    return {key: value for key, value in named.items() if value} | parse_assignments(assignments or ())


@app.command()
def init(folder: Annotated[Path, Argument(metavar="[DIR]")] = Path()) -> None:
    """Start a project, with a demo dataset."""
    from detection_assets.commands import project

    project.init(folder)


@app.command()
def add(
    path: Annotated[Path, Argument(help="A dataset's folder, label file or archive.")],
    name: Annotated[str | None, Option(help="By default, the folder's name.")] = None,
    images: Images = None,
    label_format: LabelFormat = None,
    assignments: Assignments = None,
) -> None:
    """Inspect a dataset, print what was found, and add it to the project file."""
    from detection_assets.commands import datasets

    datasets.add(path, name, _options(images, label_format, assignments))


@app.command()
def convert(
    source: Annotated[str, Argument(help="A dataset's folder, label file or archive, or its name in the project.")],
    output: Annotated[Path, Argument(help="A new folder.")],
    to: Annotated[str, Option(help="coco, yolo, voc, rle_csv, cvat, label_studio or a plug-in's format.")],
    images: Images = None,
    label_format: LabelFormat = None,
    assignments: Assignments = None,
) -> None:
    """Write a dataset, photos and labels, in another format."""
    from detection_assets.commands import datasets

    datasets.convert(source, output, to, _options(images, label_format, assignments))


@app.command()
def splits(dataset: Dataset, output: Annotated[Path, Argument(help="The CSV to write.")]) -> None:
    """Export a dataset's splits, to commit and name under `splits:`."""
    from detection_assets.commands import datasets

    datasets.export_splits(dataset, output)


@app.command()
def sql(query: str, as_json: Json = False) -> None:
    """Query the store's views, which `SHOW TABLES` lists."""
    from detection_assets.commands import project

    project.sql(query, as_json)


@app.command()
def score(
    labels: Annotated[Path, Argument(help="Labels in any format that is read.")],
    predictions: Annotated[Path, Argument(help="COCO results, YOLO text, a Kaggle CSV, or `predict`'s output.")],
    iou: Annotated[list[float] | None, Option(min=0.001, max=1, help="A threshold; by default 0.50 to 0.95.")] = None,
    metric: Annotated[list[str] | None, Option(help="A metric; by default all that apply.")] = None,
    images: Images = None,
    label_format: LabelFormat = None,
    assignments: Assignments = None,
    names: Annotated[
        Path | None, Option(help="The classes that predictions number: a name a line, or a `data.yaml`.")
    ] = None,
    first_class: Annotated[int | None, Option(min=0, help="The number that predictions give the first class.")] = None,
    score_column: Annotated[
        ScoreColumn | None, Option(help="Where YOLO rows give their score, after the class.")
    ] = None,
    skip_unknown: Annotated[
        bool, Option("--skip-unknown", help="Leave out predictions of unknown images or classes.")
    ] = False,
    split: Annotated[str | None, Option(help="train, val or test, where the labels give splits.")] = None,
    against: Annotated[Path | None, Option(help="Other predictions, for a paired comparison.")] = None,
    report: Annotated[Path | None, Option(help="Write the HTML report here.")] = None,
    as_json: Json = False,
) -> None:
    """Evaluate anyone's predictions. No project is needed."""
    from detection_assets.commands import scoring

    reading = scoring.Reading(names, first_class, score_column, skip_unknown, split)
    wanted = scoring.Wanted(iou or [], metric or [], against, report, as_json)
    scoring.score(labels, _options(images, label_format, assignments), predictions, reading, wanted)


@app.command()
def predict(
    dataset: Dataset,
    images: Annotated[list[Path], Argument(help="Image files and folders.")],
    model: Annotated[str | None, Option(help="A model's name; by default the champion.")] = None,
    min_score: Annotated[float | None, Option(min=0, max=1, help="In place of the thresholds chosen on val.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or mps.")] = "auto",
    csv: Annotated[Path | None, Option(help="Write the rows as CSV here.")] = None,
    coco: Annotated[Path | None, Option(help="Write COCO results JSON here.")] = None,
    draw: Annotated[Path | None, Option(help="Write the images, with detections drawn, into this folder.")] = None,
    as_json: Json = False,
) -> None:
    """Detect objects in images."""
    from detection_assets.commands import serving

    serving.predict(dataset, images, model, min_score, device, serving.Outputs(as_json, csv, coco, draw))


@app.command()
def baseline(dataset: Dataset) -> None:
    """Write a dataset's current val AP into the file named by its `gate.baseline`."""
    from detection_assets.commands import project

    project.baseline(dataset)


@app.command()
def rollback(dataset: Dataset) -> None:
    """Put the previous champion back in service."""
    from detection_assets.commands import serving

    serving.rollback(dataset)


@app.command()
def worker(
    queue: Annotated[list[Queue] | None, Option(help="`gpu` trains and predicts. By default, both queues.")] = None,
) -> None:
    """Run steps for a project whose `executor` is celery, until stopped."""
    require_extra("celery", "dagster_celery", "redis")
    from detection_assets.orchestration.workers import work
    from detection_assets.project import load_project

    work(load_project().executor, queue or list(Queue))


def main() -> None:
    gc.set_threshold(1_000_000)  # label files make millions of objects, and none of them is garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name must not crash a terminal that lacks its letters
    try:
        with forwarding(console_logger()):
            app()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename or 'a file'}: {error.strerror or error}.")
