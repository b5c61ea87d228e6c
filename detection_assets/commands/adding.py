"""`add`: a new dataset, or one more source of one."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from detection_assets.commands.datasets import print_problems
from detection_assets.commands.output import plain
from detection_assets.datasets.audit import Finding
from detection_assets.datasets.mirror import original
from detection_assets.datasets.plausibility import check_plausible
from detection_assets.errors import UserError
from detection_assets.models.auto.settings import AUTO
from detection_assets.models.kinds import DEFAULT_KIND
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.sources import SourcePipeline
from detection_assets.project import (
    DatasetSettings,
    Project,
    append_dataset,
    append_source,
    dataset_name,
    load_project,
    project_path,
    with_source,
)
from detection_assets.settings.base import Name, parse
from detection_assets.settings.datasets import SourceSettings, dataset_place
from detection_assets.stages.ingest import MaskFacts
from detection_assets.store.buckets import Url, as_place
from detection_assets.store.stage import Artifact
from detection_assets.wording import counted

_PLACES = ("images", "unlabelled", "splits")  # the settings that are paths


def add_dataset(path: Path | Url, name: str | None, options: dict[str, Any]) -> None:
    """`options` are more of the dataset's settings."""
    project = load_project()
    name = parse(Name, name or dataset_name(path), "The name")
    if name in project.datasets:
        raise UserError(
            f"The project already has a dataset named {name}. "
            f"Choose another with `--name`, or add to it with `--to {name}`."
        )
    entry = _entry(path, options)
    settings = parse(DatasetSettings, entry, "The dataset", _home())
    dataset = DatasetPipeline.open(name, project.with_dataset(name, settings))
    with dataset.state.locked("run"):
        dataset.files()
        findings, problems = dataset.first_audit()
        entry |= _inspect(dataset.sources[0], problems, path)
        if not dataset.masks().facts.objects:
            raise UserError("No object is usable, so the dataset was not added. `--set KEY=VALUE` gives a setting.")
    append_dataset(project_path(), name, entry | {"models": {DEFAULT_KIND: {}, AUTO: {"kind": AUTO}}})
    print(f"Added {name} to {project_path()}, with the models {DEFAULT_KIND} (quick) and {AUTO} (accurate).")
    _print_next_step(name, [finding for finding in findings if finding.blocks])


def add_source(path: Path | Url, to: str, name: str | None, options: dict[str, Any]) -> None:
    """`options` are more of the source's settings."""
    earlier = DatasetPipeline.open(to)
    entry = _entry(path, options) | ({"name": name} if name else {})
    settings = parse(SourceSettings, entry, "The source", _home())
    for source in earlier.sources:
        if (source.settings.path, source.settings.classes) == (settings.path, settings.classes):
            raise UserError(f"{path} is already the source {source.name} of {to}. A run reads its changes.")
    project = parse(Project, with_source(project_path(), to, entry), str(project_path()), _home())
    dataset = DatasetPipeline.open(to, project)
    source = dataset.sources[-1]
    with dataset.state.locked("run"):
        source.files()
        entry |= _inspect(source, source.masks().table("problems"), path)
        if not source.masks().facts.images:
            raise UserError("No image is usable, so the source was not added. `--set KEY=VALUE` gives a setting.")
        dataset.files()
        findings, problems = dataset.first_audit()
        append_source(project_path(), to, entry)
        dataset = DatasetPipeline.open(to)
        merged = dataset.splits().masks.facts
    print(f"Added the source {source.name} to {to}, in {project_path()}.")
    _print_effects(source, merged)
    print_problems(problems[problems.kind == "conflicting_labels"])
    _print_next_step(to, [finding for finding in findings if finding.blocks])


def _home() -> Path:
    return project_path().parent.resolve()


def _written(place: Path | Url) -> str:
    """Relative where it is near the project, so that the project can move with its data."""
    if isinstance(place, Url):
        return str(place)
    absolute = dataset_place(place)
    relative = Path(os.path.relpath(absolute, _home()))
    return (absolute if relative.parts.count("..") > 2 else relative).as_posix()


def _entry(path: Path | Url, options: dict[str, Any]) -> dict[str, Any]:
    if taken := {"path", "sources", "models"} & options.keys():
        raise UserError(f"`--set` does not take `{min(taken)}`. Edit the project file afterwards.")
    places = {key: _written(as_place(str(options[key]))) for key in _PLACES if options.get(key)}
    return {"path": _written(path)} | options | places


def _inspect(source: SourcePipeline, problems: pd.DataFrame, path: Path | Url) -> dict[str, Any]:
    """Print what it holds. Returns what was inferred, to write down so that new files cannot change its meaning."""
    annotations = source.annotations().facts
    masks = source.masks()
    _print_contents(source.listed_files().facts.format, masks, source.settings.split)
    print_problems(problems)
    check_plausible(masks.facts.doubts, path)
    for folder, count in list(annotations.unlabelled.items())[:5]:
        place = original(folder)
        if isinstance(place, Url) or not place.is_relative_to(source.cache.store.root):  # an archive's do not last
            setting = f"unlabelled: {_written(place)}"
            print(f"{count:,} images have no labels. For predictions on them, add `{setting}`.")
    row_major = {"rle_order": "row"} if masks.facts.dialect.rle_order == "row" else {}
    return annotations.inferred.model_dump(exclude_defaults=True) | row_major


def _print_effects(source: SourcePipeline, merged: MaskFacts) -> None:
    own = merged.sources[source.name]
    known = {name for other, facts in merged.sources.items() if other != source.name for name in facts.classes}
    if own.corrections:
        print(f"It corrects {counted(own.corrections, 'image')} of earlier sources. Their splits stay.")
    if new := [name for name in own.classes if name not in known]:
        print(plain(f"New classes, which are unknown in the other sources' images: {', '.join(new[:30])}."))
    if unknown := [name for name in merged.class_ids if name not in own.classes]:
        print(
            plain(f"It says nothing of {', '.join(unknown[:30])}. If it is labelled for those too, set its `classes`.")
        )


def _print_next_step(name: str, blocking: list[Finding]) -> None:
    if blocking:
        print("As it stands, its audit will refuse it:")
        for finding in blocking:
            print(f"  {finding.name}: {finding.summary}. {finding.next_step}")
        print(f"A run writes its profile, which shows every problem: detection-assets run {name}")
    else:
        print(f"Train it: detection-assets run {name}")


def _print_contents(label_format: str, masks: Artifact[MaskFacts], only_split: str | None) -> None:
    facts = masks.facts
    instances = masks.table("instances", ["class_name", "is_crowd"])
    class_counts = instances.class_name[~instances.is_crowd].value_counts()
    split_counts = masks.table("images", ["split"]).split.value_counts()
    splits = ", ".join(f"{split} {count:,}" for split, count in split_counts.items())
    images = counted(facts.images, "usable image")
    print(f"{label_format}: {images}, {counted(facts.objects, 'object')}, {facts.with_masks:,} with masks")
    if crowds := instances.is_crowd.sum():
        print(f"{crowds:,} of them are crowds or ignored regions, which are neither learnt nor scored")
    print(f"Splits: {only_split or splits or 'none given, so new pictures will be dealt 70/15/15'}")
    counts = ", ".join(f"{name} ({count:,})" for name, count in class_counts[:30].items())
    more = f", and {len(class_counts) - 30:,} more" if len(class_counts) > 30 else ""
    attributes = f". Attributes: {len(facts.attribute_ids):,}" if facts.attribute_ids else ""
    print(plain(f"Classes: {counts or 'none'}{more}{attributes}"))
