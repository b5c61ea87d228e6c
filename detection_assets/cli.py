"""The `detection-assets` command. Each imports its work when called, so that `--help` is instant."""

import io
import sys
from contextlib import AbstractContextManager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from detection_assets import bars
from detection_assets.errors import UserError, require_extra
from detection_assets.garbage import collect_rarely
from detection_assets.logs import console_logger, forwarding
from detection_assets.store.buckets import as_place

app = typer.Typer(
    help="Labelled images in; detectors, mAP and reports out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Queue = StrEnum("Queue", ["dagster", "gpu"])
ScoreColumn = StrEnum("ScoreColumn", ["first", "last"])

_WRITTEN_FORMATS = "coco, yolo, voc, rle_csv, cvat, label_studio or a plug-in's format."

Dataset = Annotated[str, Argument(help="A dataset's name in the project file.")]
Images = Annotated[str | None, Option(metavar="PATH", help="The photos' folder, if they lie apart from the labels.")]
LabelFormat = Annotated[str | None, Option("--format", help="Where there are several, such as coco or yolo.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A dataset's setting, as in the project file.")
]
Target = Annotated[str, Argument(metavar="DATASET|BUNDLE", help="A dataset's name, or a folder that `export` wrote.")]
Model = Annotated[str | None, Option(help="A model's name, or a version. By default, the champion.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Json = Annotated[bool, Option("--json", help="Print a JSON array of rows.")]


def _bars() -> AbstractContextManager[None]:
    from rich.console import Console

    return bars.showing(Console(stderr=True))


def _options(images: str | None, label_format: str | None, assignments: list[str] | None) -> dict[str, Any]:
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
    path: Annotated[str, Argument(help="A dataset's folder, label file or archive, or its s3:// or gs:// URL.")],
    name: Annotated[str | None, Option(help="By default, the folder's name.")] = None,
    to: Annotated[str | None, Option(metavar="DATASET", help="Make it one more source of this dataset.")] = None,
    images: Images = None,
    label_format: LabelFormat = None,
    assignments: Assignments = None,
) -> None:
    """Inspect a dataset, print what was found, and add it to the project file."""
    from detection_assets.commands import adding

    options = _options(images, label_format, assignments)
    if to:
        adding.add_source(as_place(path), to, name, options)
    else:
        adding.add_dataset(as_place(path), name, options)


@app.command()
def run(
    datasets: Annotated[list[str] | None, Argument(metavar="[DATASET]...", help="By default, all.")] = None,
    model: Annotated[str | None, Option(help="Train only this model.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A model's setting, for this run: `epochs=5`, or `grid.epochs=5`."),
    ] = None,
) -> None:
    """Bring datasets up to date, from their files to their champions."""
    from detection_assets.commands import running
    from detection_assets.settings.base import parse_assignments

    running.run(datasets or [], model, parse_assignments(assignments or ()))


@app.command()
def status(dataset: Annotated[str | None, Argument(help="By default, all.")] = None, as_json: Json = False) -> None:
    """Show what is in service and why, what is stale, and what is running."""
    from detection_assets.commands import status

    status.status(dataset, as_json)


@app.command()
def ui(port: int = 3000) -> None:
    """Start Dagster's UI on this machine, with the daemon that runs the schedules."""
    from detection_assets.commands import running

    running.ui(port)


@app.command()
def convert(
    source: Annotated[str, Argument(help="A dataset's folder, label file or archive, or its name in the project.")],
    output: Annotated[Path, Argument(help="A new folder.")],
    to: Annotated[str, Option(help=_WRITTEN_FORMATS)],
    images: Images = None,
    label_format: LabelFormat = None,
    assignments: Assignments = None,
) -> None:
    """Write a dataset, photos and labels, in another format."""
    from detection_assets.commands import datasets

    datasets.convert(source, output, to, _options(images, label_format, assignments))


@app.command()
def prelabel(
    dataset: Dataset,
    images: Annotated[str, Argument(help="A folder of photos to choose from, or its URL.")],
    output: Annotated[Path, Argument(help="A new folder.")],
    to: Annotated[str, Option(help=_WRITTEN_FORMATS)],
    top: Annotated[int | None, Option(min=1, help="How many photos. By default, all.")] = None,
    model: Model = None,
) -> None:
    """Write the photos that are most worth labelling, with the champion's detections, for a labelling tool."""
    from detection_assets.commands import labelling

    with _bars():
        labelling.prelabel(dataset, as_place(images), output.expanduser(), to, top, model)


@app.command()
def suspects(
    dataset: Dataset,
    top: Annotated[int, Option(min=1, help="How many, likeliest first.")] = 50,
    dismiss: Annotated[list[str] | None, Option(metavar="ID", help="Its label is right: never list it again.")] = None,
    output: Annotated[
        Path | None, Option("--export", help="Write their photos and labels into this new folder.")
    ] = None,
    to: Annotated[str, Option(help=_WRITTEN_FORMATS)] = "coco",
    as_json: Json = False,
) -> None:
    """List likely label mistakes, dismiss them, or export them to a labelling tool."""
    from detection_assets.commands import labelling

    with _bars():
        if dismiss:
            labelling.dismiss(dataset, dismiss)
        if output:
            labelling.export_suspects(dataset, output.expanduser(), to, top)
        elif not dismiss:
            labelling.list_suspects(dataset, top, as_json)


@app.command()
def diff(
    dataset: Dataset,
    versions: Annotated[
        list[str] | None, Argument(metavar="[OLD [NEW]]", help="Versions, models' names, `champion`, or `now`.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how two versions differ in data and accuracy. By default, the latest and the champion before it."""
    from detection_assets.commands import diff

    with _bars():
        diff.diff(dataset, versions or [], as_json)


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
    labels: Annotated[str, Argument(help="Labels in any format that is read.")],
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
    from detection_assets.pipeline.scoring import Reading

    reading = Reading(names, first_class, score_column, skip_unknown, split)
    wanted = scoring.Wanted(iou or [], metric or [], against, report, as_json)
    scoring.score(as_place(labels), _options(images, label_format, assignments), predictions, reading, wanted)


@app.command()
def predict(
    target: Target,
    images: Annotated[list[Path], Argument(help="Image files, their folders, and video files.")],
    model: Model = None,
    min_score: Annotated[float | None, Option(min=0, max=1, help="In place of the thresholds chosen on val.")] = None,
    every: Annotated[int, Option(min=1, help="Of a video, take every n-th frame.")] = 1,
    device: Device = "auto",
    csv: Annotated[Path | None, Option(dir_okay=False, help="Write the rows as CSV here.")] = None,
    coco: Annotated[Path | None, Option(dir_okay=False, help="Write COCO results JSON here.")] = None,
    draw: Annotated[
        Path | None, Option(file_okay=False, help="Write the inputs, with detections drawn, into this folder.")
    ] = None,
    as_json: Json = False,
    by_image: Annotated[bool, Option("--by-image", help="Print JSON with an entry for every image.")] = False,
) -> None:
    """Detect objects in images and videos. The exit code is 3 if some could not be read."""
    from detection_assets.commands import predicting

    options = predicting.Options(model, min_score, device, every)
    with _bars():
        predicting.predict(target, images, options, predicting.Outputs(as_json, by_image, csv, coco, draw))


@app.command()
def export(
    dataset: Dataset,
    output: Annotated[str, Argument(help="A new folder or an earlier export, or its s3:// or gs:// URL.")],
    model: Model = None,
    int8: Annotated[bool, Option("--int8", help="Quantise it, on the training images.")] = False,
    no_nms: Annotated[bool, Option("--no-nms", help="For runtimes without the NonMaxSuppression operator.")] = False,
) -> None:
    """Write a model as a folder that needs no project."""
    from detection_assets.commands import releases

    with _bars():
        releases.export(dataset, as_place(output), model, int8=int8, nms=not no_nms)


@app.command()
def serve(
    target: Target,
    host: Annotated[str, Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    device: Device = "auto",
) -> None:
    """Answer POST /predict with detections, from whichever model is in service."""
    from detection_assets.commands import targets
    from detection_assets.serving.app import serve

    serve(targets.service(target, device), host, port)


@app.command()
def promote(dataset: Dataset, version: Annotated[str, Argument(help="A version, or a model's name.")]) -> None:
    """Put a version in service: again after a rollback, or although it was rejected."""
    from detection_assets.commands import releases

    with _bars():
        releases.promote(dataset, version)


@app.command()
def baseline(dataset: Dataset) -> None:
    """Write a dataset's current val AP into the file named by its `gate.baseline`."""
    from detection_assets.commands import project

    project.baseline(dataset)


@app.command()
def rollback(dataset: Dataset) -> None:
    """Put the previous champion back in service."""
    from detection_assets.commands import releases

    releases.rollback(dataset)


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
    collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name must not crash a terminal that lacks its letters
    try:
        with forwarding(console_logger()):
            app()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename or 'a file'}: {error.strerror or error}.")
