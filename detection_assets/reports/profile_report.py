"""A dataset's report: what is in it, and what is wrong with it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.audit import Finding
from detection_assets.datasets.masks import SourceFacts
from detection_assets.datasets.object_sizes import measure_objects
from detection_assets.datasets.profile import Profile, profile
from detection_assets.datasets.streaming import AnyDataset
from detection_assets.reports.charts import INK, SOFT, Axis, Bar, Bars, Chart, Matrix, Series, plot
from detection_assets.reports.colours import css_by_class
from detection_assets.reports.gallery import Gallery, card, in_turn
from detection_assets.reports.pages import render
from detection_assets.wording import counted

# These keep the file small at any dataset size.
_CHARTED_NAMES = 60
_PROBLEMS = 2000
_GALLERY = 24

_SPLIT_LINES = {"train": (INK, ""), "val": (SOFT, "6 3"), "test": (SOFT, "2 3"), "set aside": (SOFT, "10 3 2 3")}


class Origin(NamedTuple):
    """Where a source comes from."""

    name: str
    format: str
    root: str
    place: str | None  # None for the synthetic demo


@dataclass(frozen=True)
class ProfileInputs:
    name: str
    version: str
    dataset: AnyDataset
    problems: pd.DataFrame
    findings: Sequence[Finding]  # the audit's
    origins: Sequence[Origin]
    sources: Mapping[str, SourceFacts]  # empty unless it lists them


def problem_summary(problems: pd.DataFrame) -> pd.DataFrame:
    """A row for each kind of problem: its `count`, and the `file` and `message` of the first."""
    summary = problems.groupby(["action", "kind"]).agg(
        count=("file", "size"), file=("file", "first"), message=("message", "first")
    )
    order = {"dropped": 0, "repaired": 1, "noted": 2}
    return summary.reset_index().sort_values("action", key=lambda actions: actions.map(order), kind="stable")


def profile_report(inputs: ProfileInputs) -> str:
    dataset = inputs.dataset
    problems = inputs.problems
    objects = measure_objects(dataset)
    figures = profile(dataset, objects)
    # The kinds take turns, so that a flood of one cannot hide another.
    listed = problems.loc[problems.groupby("kind").cumcount().nsmallest(_PROBLEMS).index].sort_index()
    root = os.path.commonpath([origin.root for origin in inputs.origins])
    listed = listed.assign(file=listed.file.str.removeprefix(root + "/"), message=listed.message.str[:400])
    return render(
        "profile.html",
        inputs=inputs,
        masks=int(objects.has_mask.sum()),
        figures=figures,
        failed=sorted((each for each in inputs.findings if not each.passed), key=lambda each: not each.blocks),
        summary=problem_summary(problems).to_dict("records"),
        problems=listed.astype({"line": "Int64"}).astype(object).fillna("").to_dict("records"),
        charts=_charts(figures, css_by_class(dataset.classes)) if len(objects) else {},
        gallery=_gallery(dataset, objects),
    )


def _gallery(dataset: AnyDataset, objects: pd.DataFrame) -> Gallery:
    """Images of each class in turn, and then others, at random."""
    shuffled = objects[["image", "class_name"]].sample(frac=1, random_state=0)
    some = shuffled.groupby("class_name").head(_GALLERY * 100)
    some["image_id"] = dataset.images.image_id.array.take(some.image)
    of_classes = in_turn(some, ["class_name"], _GALLERY - 4)
    others = dataset.images.image_id.sample(frac=1, random_state=0)[:_GALLERY]
    chosen = list(dict.fromkeys([*of_classes, *others]))[:_GALLERY]
    shown = dataset.of_images(dataset.images[dataset.images.image_id.isin(chosen)])
    cards = []
    for image in shown.images.fillna({"split": "set aside"}).itertuples():
        labels = shown.instances[shown.instances.image_id == image.image_id]
        cards.append(
            card(image, dataset.classes, f"{image.split}, {counted(len(labels), 'object')}", labels, kind=image.split)
        )
    return Gallery(cards, dataset.classes, kind_title="Split")


def _charts(figures: Profile, colours: Mapping[str, str]) -> dict[str, Chart]:
    def balance(counts: pd.DataFrame, colours: Mapping[str, str]) -> Chart:
        rows = counts[:_CHARTED_NAMES].iterrows()
        return Bars([Bar(name, colours.get(name, SOFT), parts.to_dict()) for name, parts in rows])

    def distribution(counts: pd.DataFrame, x: Axis, y: str) -> Chart:
        shares = counts / counts.sum().clip(lower=1)
        series = [Series(split, shares.index, shares[split], *_SPLIT_LINES[split]) for split in shares]
        return plot(series, x, y, steps=True)

    objects = Axis.around("Objects", 0, figures.objects_an_image.index[-1] + 1, whole=True)
    sides = Axis.of_ratios("√area / the image's longer side", [1 / 256, 1 / 64, 1 / 16, 1 / 4, 1])
    aspects = Axis.of_ratios("Width / height", [1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8])
    charts = {"Objects by class": balance(figures.classes, colours)}
    if len(figures.sources) > 1:
        charts["Objects by class and source"] = balance(figures.classes_by_source, colours)
    if len(figures.attributes):
        charts["Objects by attribute"] = balance(figures.attributes, {})
    charts |= {
        "Objects an image": distribution(figures.objects_an_image, objects, "Share of images"),
        "Box size": distribution(figures.sides, sides, "Share of objects"),
        "Box aspect": distribution(figures.aspects, aspects, "Share of objects"),
        "Box centres": Matrix(figures.positions / figures.positions.max(), figures.positions.astype(int)),
        "Image sizes": _image_sizes(figures.image_sizes),
    }
    if len(figures.together) > 1:
        together = figures.together.to_numpy()
        names = figures.together.index.tolist()
        charts["Images that hold both classes"] = Matrix(together / np.diag(together)[:, None], together, names)
    return charts


def _image_sizes(sizes: pd.DataFrame) -> Chart:
    dots = Series(
        "images",
        sizes.width,
        sizes.height,
        tips=[f"{row.width} × {row.height}: {counted(row.images, 'image')}" for row in sizes.itertuples()],
        dot_sizes=(7 + 25 * np.sqrt(sizes.images / sizes.images.max())).round().tolist(),
    )
    return plot(
        [dots],
        Axis.around("Width", 0, 1.1 * sizes.width.max()),
        Axis.around("Height", 0, 1.1 * sizes.height.max()),
        dots=True,
    )
