"""`prelabel` and `suspects`."""

import shlex
from pathlib import Path

from detection_assets.commands.output import plain, print_json, print_table, records
from detection_assets.datasets.dataset import Dataset
from detection_assets.errors import UserError
from detection_assets.evaluation.suspects import described
from detection_assets.formats.registry import check_writable, write_dataset
from detection_assets.geometry.boxes import XYXY
from detection_assets.pipeline import labelling
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.reports.suspects_report import suspects_report
from detection_assets.store.atomic import write_text
from detection_assets.store.buckets import Url
from detection_assets.wording import counted


def prelabel(name: str, images: Path | Url, output: Path, to: str, top: int | None, model: str | None) -> None:
    dataset = DatasetPipeline.open(name)
    check_writable(output, to)
    pool = images if isinstance(images, Url) else images.resolve()
    chosen, facts = labelling.prelabelled(dataset, pool, top, model)
    for path in facts.unreadable[:20]:
        print(plain(f"{path} cannot be read, and is left out."))
    if chosen.images.empty:
        raise UserError(f"Every picture in {images} is labelled already.")
    if facts.labelled:
        print(f"{facts.labelled:,} of the {facts.images:,} photos are labelled already, and are left out.")
    _write(chosen, output, to)
    photos = counted(len(chosen.images), "photo")
    print(f"Wrote {photos} with {counted(len(chosen.instances), 'model-made label')} to {output}.")
    _print_way_back(name, output)


def list_suspects(name: str, top: int, as_json: bool) -> None:
    artifact, page = labelling.suspects(DatasetPipeline.open(name))
    listed = artifact.table("suspects")[:top]
    if as_json:
        print_json(records(listed))
        return
    rows = [
        (row.id, row.image_id, row.split, described(row), " ".join(f"{row[side]:.0f}" for side in XYXY))
        for _, row in listed.iterrows()
    ]
    if rows:
        print_table(["id", "image", "split", "finding", "box"], rows)
    print(f"{len(rows):,} of {counted(artifact.facts.suspects, 'suspect')}. Pictures: {page}")


def dismiss(name: str, ids: list[str]) -> None:
    dataset = DatasetPipeline.open(name)
    labelling.dismiss(dataset, [each.strip().lower() for given in ids for each in given.split(",")])
    artifact, _ = labelling.suspects(dataset)
    print(f"Dismissed for good. That leaves {counted(artifact.facts.suspects, 'suspect')}.")


def export_suspects(name: str, output: Path, to: str, top: int) -> None:
    dataset = DatasetPipeline.open(name)
    check_writable(output, to)
    artifact, _ = labelling.suspects(dataset)
    listed = artifact.table("suspects")[:top]
    if listed.empty:
        raise UserError(f"{name} has no suspects.")
    review = labelling.for_review(dataset, listed)
    _write(review.dataset, output, to)
    write_text(output / "suspects.html", suspects_report(name, listed, review.dataset))
    photos = counted(len(review.dataset.images), "photo")
    print(f"Wrote the {photos} of {counted(len(listed), 'suspect')}, with their labels, to {output}.")
    if review.detections:
        print(
            f"{review.detections:,} of the labels are model-made, for classes that those photos were not labelled for."
        )
    print(f"{output / 'suspects.html'} shows what to look at.")
    _print_way_back(name, output)


def _write(dataset: Dataset, output: Path, to: str) -> None:
    for note in write_dataset(dataset, output.absolute(), to):
        print(note)


def _print_way_back(name: str, output: Path) -> None:
    photos = shlex.quote(str(output))
    print(f"Correct them and export them. Then: detection-assets add EXPORT --to {name} --images {photos}")
