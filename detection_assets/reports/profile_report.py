"""A dataset's report: what is in it, and what is wrong with it."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.masks import SourceFacts
from detection_assets.datasets.profile import Profile, profile
from detection_assets.reports import charts
from detection_assets.reports.pages import card, legend, render

# These keep the file small at any dataset size.
_CHARTED_NAMES = 60
_PROBLEMS = 2000
_GALLERY = 12


class Origin(NamedTuple):
    """Where a source comes from."""

    name: str
    format: str
    root: str
    place: str | None  # None for the synthetic demo


def problem_summary(problems: pd.DataFrame) -> pd.DataFrame:
    """A row for each kind of problem: its `count`, and the `file` and `message` of the first."""
    summary = problems.groupby(["action", "kind"]).agg(
        count=("file", "size"), file=("file", "first"), message=("message", "first")
    )
    order = {"dropped": 0, "repaired": 1, "noted": 2}
    return summary.reset_index().sort_values("action", key=lambda actions: actions.map(order), kind="stable")


def profile_report(
    name: str,
    dataset: Dataset,
    problems: pd.DataFrame,
    origins: Sequence[Origin],
    sources: Mapping[str, SourceFacts],
    version: str,
) -> str:
    figures = profile(dataset)
    summary = problem_summary(problems)
    # Each kind gets an equal share of the list, so that a flood of one cannot hide another.
    listed = problems.groupby("kind").head(_PROBLEMS // max(1, len(summary)))
    root = os.path.commonpath([origin.root for origin in origins])
    listed = listed.assign(file=listed.file.str.removeprefix(root + "/"), message=listed.message.str[:400])
    return render(
        "profile.html",
        name=name,
        origins=origins,
        sources=sources,
        version=version,
        dataset=dataset,
        figures=figures,
        summary=summary.to_dict("records"),
        problems=listed.astype({"line": "Int64"}).astype(object).fillna("").to_dict("records"),
        problem_count=len(problems),
        charts=_charts(figures) if len(dataset.instances) else {},
        legend=legend(dataset.classes, figures.classes.index),
        gallery=[
            card(
                image,
                str(image.split) if pd.notna(image.split) else "set aside",
                dataset.classes,
                {"labels": dataset.instances[dataset.instances.image_id == image.image_id]},
            )
            for image in _showcase(dataset).itertuples()
        ],
    )


def _showcase(dataset: Dataset) -> pd.DataFrame:
    """An image for each of the rarest classes, then others at random."""
    shuffled = dataset.instances[["image_id", "class_name"]].sample(frac=1, random_state=0)
    rarest = shuffled.groupby("class_name").image_id.first()[shuffled.class_name.value_counts().index[::-1]]
    chosen = pd.concat(
        [rarest[: _GALLERY // 2], dataset.images.image_id.sample(frac=1, random_state=0)]
    ).drop_duplicates()
    return dataset.images[dataset.images.image_id.isin(chosen[:_GALLERY])]


def _charts(figures: Profile) -> dict[str, charts.Chart]:
    def balance(counts: pd.DataFrame) -> charts.Chart:
        return charts.bars(counts[:_CHARTED_NAMES].to_dict(), "Objects", stacked=True)

    def distribution(counts: pd.DataFrame, x: str, y: str, *, log_x: bool = False) -> charts.Chart:
        shares = counts / counts.sum().clip(lower=1)
        return charts.lines({split: (shares.index, shares[split]) for split in shares}, x, y, steps=True, log_x=log_x)

    together = figures.together
    sizes = figures.image_sizes
    centres = (np.arange(20) + 0.5) / 20
    by_title = {
        "Objects by class": balance(figures.classes),
        "Objects by source": balance(figures.classes_by_source) if len(figures.sources) > 1 else None,
        "Objects by attribute": balance(figures.attributes) if len(figures.attributes) else None,
        "Objects an image": distribution(figures.objects_an_image, "Objects", "Share of images"),
        "Box size": distribution(figures.sides, "√area / the image's longer side", "Share of objects", log_x=True),
        "Box aspect": distribution(figures.aspects, "Width / height", "Share of objects", log_x=True),
        "Box centres": charts.heatmap(figures.positions, centres, centres, "Across the image", "Down the image"),
        "Image sizes": charts.bubbles(sizes.width, sizes.height, sizes.images.to_numpy(), "Width", "Height"),
        "Images that hold both classes": charts.heatmap(
            together.to_numpy() / np.diag(together)[:, None],
            together.columns,
            together.index,
            "",
            "",
            counts=together.to_numpy(),
        )
        if len(together) > 1
        else None,
    }
    return {title: chart for title, chart in by_title.items() if chart}
