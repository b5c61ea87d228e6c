"""Commands on one dataset's files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from detection_assets.commands.output import print_table, write_csv
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.plausibility import check_plausible
from detection_assets.errors import UserError
from detection_assets.formats.loading import load_dataset, unpacked
from detection_assets.formats.registry import check_writable, write_dataset
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import load_project, project_path
from detection_assets.reports.profile_report import problem_summary
from detection_assets.settings.base import parse
from detection_assets.settings.datasets import ReadingSettings
from detection_assets.store.stage import Facts
from detection_assets.store.tables import SPLITS
from detection_assets.wording import counted


def print_problems(problems: pd.DataFrame) -> None:
    if len(problems):
        rows = problem_summary(problems).to_dict("records")
        print_table(
            ["problem", "action", "count", "for example"],
            ((row["kind"], row["action"], row["count"], f"{Path(row['file']).name}: {row['message']}") for row in rows),
        )


def convert(source: str, output: Path, to: str, options: dict[str, Any]) -> None:
    check_writable(output, to)
    if Path(source).exists() or not project_path().exists() or source not in load_project().datasets:
        with unpacked(parse(ReadingSettings, options | {"path": source}, "The dataset")) as settings:
            _write(*load_dataset(settings), output, to)
    elif options:
        raise UserError(f"{source} is read with its settings in the project file, so set `{min(options)}` there.")
    else:
        _write(*_from_project(DatasetPipeline.open(source)), output, to)


def _write(dataset: Dataset, problems: pd.DataFrame, output: Path, to: str) -> None:
    print_problems(problems)
    if dataset.instances.empty:
        raise UserError("No object is usable, so nothing was written.")
    notes = write_dataset(dataset, output.absolute(), to)
    print(
        *notes,
        f"Wrote {counted(len(dataset.images), 'image')} and {counted(len(dataset.instances), 'object')} to {output}",
        sep="\n",
    )


def _from_project(pipeline: DatasetPipeline) -> tuple[Dataset, pd.DataFrame]:
    """Today's files, with the splits and the ids that the pipeline gives them; and their problems."""
    with pipeline.state.locked("run"):
        pipeline.files()
        check_plausible(pipeline.masks().facts.doubts, pipeline.name)
        dataset = pipeline.dataset().split(*SPLITS)
        problems = pipeline.splits().splits.table("problems")
        class_ids, attribute_ids = pipeline.class_ids(dataset.class_ids, dataset.attribute_ids).in_order()
    return replace(dataset, class_ids=class_ids, attribute_ids=attribute_ids), problems


def export_splits(name: str, output: Path) -> None:
    dataset = DatasetPipeline.open(name)
    dataset.find_former_self()
    images = dataset.cache.current("splits", Facts).table("images", ["image_id", "split", "content_hash"]).dropna()
    write_csv(images.sort_values("image_id"), output)
    print(f"Wrote {len(images):,} images' splits to {output}. Name it under `splits:` in the project file.")
