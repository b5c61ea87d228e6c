"""Commands on one dataset's files."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from detection_assets.commands.output import plain, print_table, write_csv
from detection_assets.datasets.audit import Finding
from detection_assets.datasets.dataset import Dataset, LabelIds
from detection_assets.datasets.plausibility import check_plausible
from detection_assets.errors import UserError
from detection_assets.formats.loading import load_dataset, unpacked
from detection_assets.formats.registry import write_dataset, writer
from detection_assets.models.auto.settings import AUTO
from detection_assets.models.kinds import DEFAULT_KIND
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import DatasetSettings, Name, append_dataset, dataset_name, load_project, project_path
from detection_assets.reports.profile_report import problem_summary
from detection_assets.settings.base import parse
from detection_assets.settings.datasets import ReadingSettings, dataset_place
from detection_assets.stages.ingest import MaskFacts
from detection_assets.store.stage import Artifact, Facts
from detection_assets.store.tables import SPLITS

_PLACES = ("images", "unlabelled", "splits")  # the settings that are paths


def add(path: Path, name: str | None, options: dict[str, Any]) -> None:
    """`options` are more of the dataset's settings."""
    project = load_project()
    home = project_path().parent.resolve()
    name = parse(Name, name or dataset_name(path), "The name")
    if name in project.datasets:
        raise UserError(f"The project already has a dataset named {name}. Choose another with `--name`.")

    def written(place: Path) -> str:
        """Relative where the two are near, so that the project can move with its data."""
        absolute = dataset_place(place.expanduser())
        relative = Path(os.path.relpath(absolute, home))
        return (absolute if relative.parts.count("..") > 2 else relative).as_posix()

    if taken := {"path", "models"} & options.keys():
        raise UserError(f"`--set` does not take `{min(taken)}`. Edit the project file afterwards.")
    places = {key: written(Path(str(options[key]))) for key in _PLACES if options.get(key)}
    entry = {"path": written(path)} | options | places
    settings = parse(DatasetSettings, entry, "The dataset", home)
    dataset = DatasetPipeline.open(name, project.with_dataset(name, settings))
    with dataset.state.locked("run"):
        files = dataset.files()
        annotations = dataset.annotations()
        masks = dataset.masks()
        findings, problems = dataset.first_audit()
    _print_contents(files.facts.format, masks)
    _print_problems(problems)
    check_plausible(masks.facts.doubts, path)
    if not masks.facts.objects:
        raise UserError("No object is usable, so the dataset was not added. `--set KEY=VALUE` gives a setting.")
    # What was inferred is written down, so that new files cannot change what the old ones mean.
    entry |= annotations.facts.inferred.model_dump(exclude_defaults=True)
    if masks.facts.dialect.rle_order == "row":
        entry["rle_order"] = "row"
    for folder, count in list(annotations.facts.unlabelled.items())[:5]:
        if not Path(folder).is_relative_to(project.output):  # where an archive's folders do not last
            setting = f"unlabelled: {written(Path(folder))}"
            print(f"{count:,} images have no labels. For predictions on them, add `{setting}`.")
    append_dataset(project_path(), name, entry | {"models": {DEFAULT_KIND: {}, AUTO: {"kind": AUTO}}})
    print(f"Added {name} to {project_path()}, with the models {DEFAULT_KIND} (quick) and {AUTO} (accurate).")
    _print_next_step(name, [finding for finding in findings if finding.blocks])


def _print_next_step(name: str, blocking: list[Finding]) -> None:
    if blocking:
        print("As it stands, its audit will refuse it:")
        for finding in blocking:
            print(f"  {finding.name}: {finding.summary}.")
        print(f"A run writes its profile, which shows every problem: detection-assets run {name}")
    else:
        print(f"Train it: detection-assets run {name}")


def _print_contents(label_format: str, masks: Artifact[MaskFacts]) -> None:
    facts = masks.facts
    instances = masks.table("instances", ["class_name", "is_crowd"])
    class_counts = instances.class_name[~instances.is_crowd].value_counts()
    split_counts = masks.table("images", ["split"]).split.value_counts()
    splits = ", ".join(f"{split} {count:,}" for split, count in split_counts.items())
    print(f"{label_format}: {facts.images:,} usable images, {facts.objects:,} objects, {facts.with_masks:,} with masks")
    if crowds := instances.is_crowd.sum():
        print(f"{crowds:,} of them are crowds or ignored regions, which are neither learnt nor scored")
    print(f"Splits: {splits or 'none given, so they will be made 70/15/15'}")
    counts = ", ".join(f"{name} ({count:,})" for name, count in class_counts[:30].items())
    more = f", and {len(class_counts) - 30:,} more" if len(class_counts) > 30 else ""
    attributes = f". Attributes: {len(facts.attribute_ids):,}" if facts.attribute_ids else ""
    print(plain(f"Classes: {counts or 'none'}{more}{attributes}"))


def _print_problems(problems: pd.DataFrame) -> None:
    if len(problems):
        rows = problem_summary(problems).to_dict("records")
        print_table(
            ["problem", "action", "count", "for example"],
            ((row["kind"], row["action"], row["count"], f"{Path(row['file']).name}: {row['message']}") for row in rows),
        )


def convert(source: str, output: Path, to: str, options: dict[str, Any]) -> None:
    writer(to)  # a mistyped format is refused before anything is read
    if Path(source).exists() or not project_path().exists() or source not in load_project().datasets:
        with unpacked(parse(ReadingSettings, options | {"path": source}, "The dataset")) as settings:
            _write(*load_dataset(settings), output, to)
    elif options:
        raise UserError(f"{source} is read with its settings in the project file, so set `{min(options)}` there.")
    else:
        _write(*_from_project(DatasetPipeline.open(source)), output, to)


def _write(dataset: Dataset, problems: pd.DataFrame, output: Path, to: str) -> None:
    _print_problems(problems)
    if dataset.instances.empty:
        raise UserError("No object is usable, so nothing was written.")
    notes = write_dataset(dataset, output.absolute(), to)
    print(*notes, f"Wrote {len(dataset.images):,} images and {len(dataset.instances):,} objects to {output}", sep="\n")


def _from_project(pipeline: DatasetPipeline) -> tuple[Dataset, pd.DataFrame]:
    """Today's files, with the splits and the ids that the pipeline gives them; and their problems."""
    with pipeline.state.locked("run"):
        pipeline.files()
        check_plausible(pipeline.masks().facts.doubts, pipeline.name)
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
