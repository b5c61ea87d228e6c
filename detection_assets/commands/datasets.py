"""Commands on one dataset's files."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Any

import pandas as pd

from detection_assets.commands.output import print_table, write_csv
from detection_assets.commands.project import MATERIALISE, stages_of
from detection_assets.errors import UserError
from detection_assets.formats.catalogue import write_dataset
from detection_assets.formats.loading import load_dataset
from detection_assets.pipeline.data import DatasetStages
from detection_assets.reports.profile_report import problem_summary
from detection_assets.settings.base import parse
from detection_assets.settings.project import DatasetSettings, Name, append_dataset, load_project, project_path
from detection_assets.store.artifacts import Store


def add(path: Path, name: str | None, images: Path | None, label_format: str | None) -> None:
    project, home = load_project(), project_path().parent.resolve()
    name = parse(Name, name or _name_for(path), "The name")
    if name in project.datasets:
        raise UserError(f"The project already has a dataset named {name}. Choose another with `--name`.")

    def written(place: Path) -> str:
        """Relative where the two are near, so that the project can move with its data."""
        relative = Path(os.path.relpath(place.resolve(), home))
        return (place.resolve() if relative.parts.count("..") > 2 else relative).as_posix()

    given = {"path": written(path), "images": images and written(images), "format": label_format and str(label_format)}
    entry: dict[str, Any] = {key: value for key, value in given.items() if value}
    data = DatasetStages(Store(project.output), name, parse(DatasetSettings, entry, "The dataset", home))
    data.files()
    annotations, masks = data.annotations().facts, data.masks()
    facts, counts = masks.facts, masks.table("instances", ["class_name"]).class_name.value_counts()
    print(
        f"{annotations['format']}: {facts['images']:,} usable images, "
        f"{facts['objects']:,} objects, {facts['with_masks']:,} with masks"
    )
    splits = masks.table("images", ["split"]).split.value_counts()
    print(
        "Splits: "
        + (
            ", ".join(f"{split} {count:,}" for split, count in splits.items())
            or "none given, so they will be made 70/15/15"
        )
    )
    print(f"{len(counts)} classes, {len(facts['attribute_ids'])} attributes\n")
    print_table(["class", "objects"], counts[:30].items())
    _print_problems(masks.table("problems"))
    if not facts["objects"]:
        raise UserError("No object is usable, so the dataset was not added.")
    if facts["dialect"].get("rle_order") == "row":
        entry["rle_order"] = "row"
    for folder, count in list(annotations["unlabelled"].items())[:5]:
        print(f"\n{count:,} images have no labels. For predictions on them, add `unlabelled: {written(Path(folder))}`.")
    append_dataset(project_path(), name, entry)
    print(f"\nAdded {name} to {project_path()}. Train it:\n  {MATERIALISE} '*{name}/grid/report'")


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
    if Path(source).exists() or not project_path().exists() or source not in load_project().datasets:
        entry = {"path": source, "images": images, "format": label_format and str(label_format)}
        dataset, problems = load_dataset(parse(DatasetSettings, entry, "The dataset"))
    else:
        data = stages_of(source)
        data.files(), data.annotations(), data.masks()
        problems = data.splits().table("problems")
        dataset = data.dataset()
        dataset = dataset.of_images(dataset.images.dropna(subset="split"))
    _print_problems(problems)
    notes = write_dataset(dataset, output.absolute(), to)
    print(*notes, f"Wrote {len(dataset.images):,} images and {len(dataset.instances):,} objects to {output}", sep="\n")


def export_splits(name: str, output: Path) -> None:
    images = stages_of(name).current("splits").table("images", ["image_id", "split", "content_hash"]).dropna()
    write_csv(images.sort_values("image_id"), output)
    print(f"Wrote {len(images):,} images' splits to {output}. Name it under `splits:` in the project file.")
