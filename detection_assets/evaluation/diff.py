"""Two versions side by side: how their data differs, and how their accuracy does."""

import pandas as pd
from pydantic import BaseModel

from detection_assets.datasets.changes import Changes
from detection_assets.evaluation.analysis import mistakes
from detection_assets.evaluation.bootstrap import Difference, compare
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.scoring import RESAMPLES, Scoring
from detection_assets.evaluation.thresholds import choose_thresholds
from detection_assets.store.stage import Facts

_LISTED_IMAGES = 20


class ImageChange(BaseModel):
    source: str
    split: str
    change: str
    images: int


class LabelChange(BaseModel):
    source: str
    split: str
    change: str
    class_name: str
    was: str | None  # its former class, if it was renamed
    labels: int
    example: str  # an image's id

    @property
    def classes(self) -> str:
        return f"{self.was} to {self.class_name}" if self.was else self.class_name


class DataDiff(BaseModel):
    """The largest changes come first."""

    images: list[ImageChange]
    labels: list[LabelChange]

    @classmethod
    def of(cls, changes: Changes) -> "DataDiff":
        images = changes.images.groupby(["source", "split", "change"], as_index=False).agg(images=("image_id", "size"))
        labels = changes.labels.assign(was=changes.labels.was.where(changes.labels.change == "renamed"))
        labels = labels.groupby(["source", "split", "change", "class_name", "was"], as_index=False, dropna=False).agg(
            labels=("image_id", "size"), example=("image_id", "first")
        )
        return cls(images=_largest_first(images, "images"), labels=_largest_first(labels, "labels"))

    @property
    def summary(self) -> str:
        if not self.images:
            return "The images and labels are the same."
        sentences = []
        for noun, rows in (("images", self.images), ("labels", self.labels)):
            totals = pd.Series([getattr(row, noun) for row in rows]).groupby([row.change for row in rows]).sum()
            counts = ", ".join(f"{count:,} {change}" for change, count in totals.items())
            sentences += [f"{noun.title()}: {counts}."] if counts else []
        return " ".join(sentences)


class WorseImage(BaseModel):
    """Each pair is the old version's count and the new one's, at their thresholds of best F1."""

    image_id: str
    path: str
    missed: tuple[int, int]
    false_alarms: tuple[int, int]


class AccuracyDiff(BaseModel):
    """Box AP on today's val images that are new to both. Each difference is the new version's less the old one's."""

    images: int
    overall: Difference
    classes: dict[str, Difference]  # the greatest loss first
    sources: dict[str, Difference]
    better_images: int
    worse_images: int
    worst: list[WorseImage]

    @classmethod
    def of(cls, old: EvalSet, new: EvalSet) -> "AccuracyDiff":
        before = Scoring(old)
        after = Scoring(new)
        comparison = compare(after.matches("box"), before.matches("box"), RESAMPLES)
        old_sources = old.by_source()
        old_counts = _mistakes_by_image(before)
        new_counts = _mistakes_by_image(after)
        more = (new_counts - old_counts).sum(axis=1).sort_values(ascending=False, kind="stable")
        return cls(
            images=len(new.images),
            overall=comparison.overall,
            classes=dict(sorted(comparison.by_class.items(), key=lambda item: item[1].difference)),
            sources={
                name: compare(match(part), match(old_sources[name]), RESAMPLES).overall
                for name, part in new.by_source().items()
            },
            better_images=(more < 0).sum(),
            worse_images=(more > 0).sum(),
            worst=[
                WorseImage(
                    image_id=new.images.image_id[row],
                    path=new.images.path[row],
                    **{kind: (old_counts[kind][row], new_counts[kind][row]) for kind in new_counts},
                )
                for row in more.index[more > 0][:_LISTED_IMAGES]
            ],
        )


class Diff(Facts):
    data: DataDiff | None  # None if one version has no snapshot
    accuracy: AccuracyDiff | None


def _mistakes_by_image(scoring: Scoring) -> pd.DataFrame:
    scoring.score_thresholds = choose_thresholds(scoring.matches("box"))
    missed, alarms = mistakes(scoring)
    counts = {"missed": missed.image.value_counts(), "false_alarms": alarms.image.value_counts()}
    return pd.DataFrame(counts).reindex(scoring.eval_set.images.index).fillna(0).astype(int)


def _largest_first(table: pd.DataFrame, count: str) -> list:
    table = table.sort_values(count, ascending=False, kind="stable")
    return table.astype(object).where(table.notna(), None).to_dict("records")
