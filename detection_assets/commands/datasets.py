"""Commands on one dataset's files."""

import os
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import pandas as pd

from detection_assets.commands.output import print_table, write_csv
from detection_assets.commands.project import MATERIALISE
from detection_assets.datasets.dataset import Dataset, LabelIds
from detection_assets.errors import UserError
from detection_assets.formats.loading import load_dataset
from detection_assets.formats.registry import write_dataset, writer
from detection_assets.models.auto.settings import AUTO
from detection_assets.models.kinds import DEFAULT_KIND
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import DatasetSettings, Name, append_dataset, load_project, project_path
from detection_assets.reports.profile_report import problem_summary
from detection_assets.settings.base import parse
from detection_assets.settings.datasets import ReadingSettings
from detection_assets.stages.ingest import MaskFacts
from detection_assets.store.stage import Artifact, Facts
from detection_assets.store.tables import SPLITS


def add(path: Path, name: str | None, images: Path | None, label_format: str | None) -> None:
    project = load_project()
    home = project_path().parent.resolve()
    name = parse(Name, name or _name_for(path), "The name")
    if name in project.datasets:
        raise UserError(f"The project already has a dataset named {name}. Choose another with `--name`.")

    def written(place: Path) -> str:
        """Relative where the two are near, so that the project can move with its data."""
        relative = Path(os.path.relpath(place.resolve(), home))
        return (place.resolve() if relative.parts.count("..") > 2 else relative).as_posix()

    given = {"path": written(path), "images": images and written(images), "format": label_format}
    entry = {key: value for key, value in given.items() if value}
    settings = parse(DatasetSettings, entry, "The dataset", home)
    dataset = DatasetPipeline.open(name, project.with_dataset(name, settings))
    with dataset.state.locked("run"):
        files = dataset.files()
        annotations = dataset.annotations()
        masks = dataset.masks()
    _print_contents(files.facts.format, masks)
    if not masks.facts.objects:
        raise UserError("No object is usable, so the dataset was not added.")
    if masks.facts.dialect.rle_order == "row":
        entry["rle_order"] = "row"
    for folder, count in list(annotations.facts.unlabelled.items())[:5]:
        print(f"\n{count:,} images have no labels. For predictions on them, add `unlabelled: {written(Path(folder))}`.")
    append_dataset(project_path(), name, entry | {"models": {DEFAULT_KIND: {}, AUTO: {"kind": AUTO}}})
    print(f"\nAdded {name} to {project_path()}, with the models {DEFAULT_KIND} (quick) and {AUTO} (accurate).")
    print(f"Train it:\n  {MATERIALISE} '*{name}/{AUTO}/report'")


def _print_contents(label_format: str, masks: Artifact[MaskFacts]) -> None:
    facts = masks.facts
    class_counts = masks.table("instances", ["class_name"]).class_name.value_counts()
    split_counts = masks.table("images", ["split"]).split.value_counts()
    splits = ", ".join(f"{split} {count:,}" for split, count in split_counts.items())
    print(f"{label_format}: {facts.images:,} usable images, {facts.objects:,} objects, {facts.with_masks:,} with masks")
    print(f"Splits: {splits or 'none given, so they will be made 70/15/15'}")
    print(f"{len(class_counts)} classes, {len(facts.attribute_ids)} attributes\n")
    print_table(["class", "objects"], class_counts[:30].items())
    _print_problems(masks.table("problems"))


def _name_for(path: Path) -> str:
    folder = path.resolve() if path.is_dir() else path.resolve().parent
    plain = unicodedata.normalize("NFKD", folder.name).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[A-Za-z0-9]+", plain)).lower() or "dataset"


def _print_problems(problems: pd.DataFrame) -> None:
    if len(problems):
        print()
        rows = problem_summary(problems).to_dict("records")
        print_table(
            ["problem", "action", "count", "for example"],
            ((row["kind"], row["action"], row["count"], f"{Path(row['file']).name}: {row['message']}") for row in rows),
        )


def convert(source: str, output: Path, to: str, images: Path | None, label_format: str | None) -> None:
    writer(to)  # a mistyped format is refused before anything is read
    if Path(source).exists() or not project_path().exists() or source not in load_project().datasets:
        entry = {"path": source, "images": images, "format": label_format}
        dataset, problems = load_dataset(parse(ReadingSettings, entry, "The dataset"))
    else:
        dataset, problems = _from_project(DatasetPipeline.open(source))
    _print_problems(problems)
    notes = write_dataset(dataset, output.absolute(), to)
    print(*notes, f"Wrote {len(dataset.images):,} images and {len(dataset.instances):,} objects to {output}", sep="\n")


def _from_project(pipeline: DatasetPipeline) -> tuple[Dataset, pd.DataFrame]:
    """Today's files, with the splits and the ids that the pipeline gives them; and their problems."""
    with pipeline.state.locked("run"):
        pipeline.files()
        dataset = pipeline.dataset().split(*SPLITS)
        problems = pipeline.splits().splits.table("problems")
        ids = pipeline.class_ids(dataset.class_ids, dataset.attribute_ids)
    return replace(dataset, class_ids=_by_id(ids.classes), attribute_ids=_by_id(ids.attributes)), problems


def _by_id(ids: dict[str, int]) -> LabelIds:
    return {name: ids[name] for name in sorted(ids, key=ids.__getitem__)}


def export_splits(name: str, output: Path) -> None:
    dataset = DatasetPipeline.open(name)
    dataset.find_former_self()
    images = dataset.cache.current("splits", Facts).table("images", ["image_id", "split", "content_hash"]).dropna()
    write_csv(images.sort_values("image_id"), output)
    print(f"Wrote {len(images):,} images' splits to {output}. Name it under `splits:` in the project file.")
