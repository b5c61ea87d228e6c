"""The checks that stand between a dataset and training."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pandas as pd
from pydantic import BaseModel

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.masks import DecodedFacts, Losses
from detection_assets.datasets.profile import SMALLEST_SIDE, object_sides
from detection_assets.geometry.framing import Framing

MAX_SHRINKAGE = 0.10
RARE_OBJECTS = 10
NEVER_LABELLED = ("unlabelled_image", "unfinished_task")  # the kinds of problem by which no label is lost


class Check(NamedTuple):
    description: str
    blocks: bool  # training, when it fails


CHECKS = {
    "usable_data": Check("There are images with objects to train on.", blocks=True),
    "plausible": Check("As a whole, the labels are not absurd.", blocks=True),
    "labels_dropped": Check("At most `max_dropped` of the labelled images and objects were dropped.", blocks=True),
    "splits_filled": Check("Train and val both hold images with objects.", blocks=True),
    "not_shrunk": Check(
        "No class, and at most 10% of images and objects, has gone since the last accepted version.", blocks=True
    ),
    "no_leaks": Check("No picture or group was in two splits. Offenders are set aside.", blocks=False),
    "no_duplicates": Check("No image repeats or nearly repeats another.", blocks=False),
    "class_names": Check("No class is rare, or looks like a typo of another.", blocks=False),
    "classes_in_splits": Check("Every class occurs in every split.", blocks=False),
    "object_sizes": Check("Objects are large enough at each model's input size.", blocks=False),
}


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    summary: str
    offenders: list[dict[str, Any]] = field(default_factory=list)  # rows of a table, whose columns vary by check

    @property
    def blocks(self) -> bool:
        return not self.passed and CHECKS[self.name].blocks


class Census(BaseModel):
    """What a later version is compared with, to notice a half-copied folder."""

    images: int
    objects: int
    classes: dict[str, int]

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        classes = dataset.instances.class_name.value_counts().sort_index().to_dict()
        return cls(images=len(dataset.images), objects=len(dataset.instances), classes=classes)


def audit(
    dataset: Dataset,
    problems: pd.DataFrame,
    decoded: DecodedFacts,
    max_dropped: float,
    shrinkage: Finding,
    framings: Mapping[str, Framing],
) -> list[Finding]:
    """Run every check. `shrinkage` is from `not_shrunk`, and `framings` are by model."""
    objects = dataset.objects_with_images().dropna(subset="split")
    by_split = pd.crosstab(objects.class_name, objects.split)
    leaks = problems[problems.kind == "split_leak"]
    twins = problems[problems.kind.isin(["duplicate", "near_duplicate"])]
    absent = by_split[(by_split == 0).any(axis=1)].reset_index()
    return [
        Finding("usable_data", len(objects) > 0, f"{len(dataset.images)} usable images hold {len(objects)} objects"),
        Finding(
            "plausible", not decoded.doubts, " ".join(decoded.doubts).removesuffix(".") or "the labels are plausible"
        ),
        _labels_dropped(problems, decoded, max_dropped),
        _splits_filled(objects, len(leaks)),
        shrinkage,
        _listed("no_leaks", leaks, f"{len(leaks)} leaks across splits are repaired"),
        _listed("no_duplicates", twins, f"{len(twins)} pairs of images are the same or nearly so"),
        _class_names(by_split.sum(axis=1), problems),
        _listed("classes_in_splits", absent, f"{len(absent)} classes are missing from a split"),
        _object_sizes(objects, framings),
    ]


def not_shrunk(now: Census, accepted: Census, renamed: Collection[str] = ()) -> Finding:
    """A class that the settings have `renamed` has not gone."""
    present = {name.casefold() for name in now.classes}  # a class goes by its commonest spelling
    totals = [("images", accepted.images, now.images), ("objects", accepted.objects, now.objects)]
    gone = [
        {"what": what, "accepted": before, "now": after}
        for what, before, after in totals
        if after < (1 - MAX_SHRINKAGE) * before
    ]
    gone += [
        {"what": f"class {name}", "accepted": count, "now": 0}
        for name, count in accepted.classes.items()
        if name.casefold() not in present and name not in renamed
    ]
    if not gone:
        return Finding("not_shrunk", True, "the data has not shrunk")
    summary = ", ".join(f"{row['what']} fell from {row['accepted']} to {row['now']}" for row in gone[:5])
    return Finding("not_shrunk", False, f"{summary}. If that is meant, run the audit with `accept_shrink: true`", gone)


def _listed(name: str, offenders: pd.DataFrame, summary: str, passed: bool | None = None) -> Finding:
    shown = offenders.head(100).astype(object)
    rows = shown.where(shown.notna(), None).to_dict("records")
    return Finding(name, offenders.empty if passed is None else passed, summary, rows)


def _labels_dropped(problems: pd.DataFrame, decoded: DecodedFacts, max_dropped: float) -> Finding:
    """Each source is held to the limit, so that a large one cannot hide the ruin of a small one."""

    def is_within(losses: Losses) -> bool:
        return (
            losses.images_lost <= max_dropped * losses.images_written
            and losses.objects_lost <= max_dropped * losses.objects_written
        )

    dropped = problems[(problems.action == "dropped") & ~problems.kind.isin([*NEVER_LABELLED, "no_split"])]
    failing = ((f"in {name}, ", own.losses) for name, own in decoded.sources.items() if not is_within(own.losses))
    where, losses = next(failing, ("", decoded.losses))
    passed = is_within(losses)
    summary = (
        f"{where}{losses.images_lost} of {losses.images_written} images and "
        f"{losses.objects_lost} of {losses.objects_written} objects were dropped (`max_dropped` is {max_dropped:g})"
    )
    if not passed and len(dropped):
        commonest = dropped[dropped.kind != "no_usable_labels"].groupby("kind").message.transform("size").idxmax()
        summary += f"; for example {dropped.file[commonest]}: {dropped.message[commonest]}"
    return _listed("labels_dropped", dropped, summary, passed)


def _splits_filled(objects: pd.DataFrame, leaks: int) -> Finding:
    filled = set(objects.split[~(objects.is_crowd | objects.is_difficult)])
    if empty := [split for split in ("train", "val") if split not in filled]:
        advice = "add images, or loosen `group_by` or `duplicates`"
        if leaks:
            advice = f"{leaks:,} photos are in two splits, and `resplit: true` deals the splits afresh"
        return Finding("splits_filled", False, f"{' and '.join(empty)} would hold no objects: {advice}")
    return Finding("splits_filled", True, "train and val hold objects")


def _class_names(counts: pd.Series, problems: pd.DataFrame) -> Finding:
    typos = problems.loc[problems.kind == "look_alike_class", ["file", "message"]]
    rare = [f"{name!r} has only {count} objects" for name, count in counts.items() if count < RARE_OBJECTS]
    offenders = pd.concat([typos, pd.DataFrame({"file": "", "message": rare})])
    return _listed("class_names", offenders, f"{len(rare)} rare classes, {len(typos)} labels that may be typos")


def _object_sizes(objects: pd.DataFrame, framings: Mapping[str, Framing]) -> Finding:
    offenders: list[dict[str, Any]] = []
    for model, (size, tile, *_) in framings.items():
        share = (object_sides(objects, tile) * size < SMALLEST_SIDE).sum() / max(1, len(objects))
        if share > 0.1:
            # Tiles help where the photos have much more detail than the input keeps.
            shrunk = not tile and objects[["width", "height"]].max(axis=1).median() >= 2 * size
            advice = f"set `tile: {size}`" if shrunk else "raise `image_size`"
            offenders.append({"model": model, "image_size": size, "too_small": f"{share:.0%}", "advice": advice})
    advice = ", or ".join(dict.fromkeys(row["advice"] for row in offenders))
    summary = f"over 10% of objects are under {SMALLEST_SIDE} pixels across: {advice}"
    return Finding("object_sizes", not offenders, summary if offenders else "objects are large enough", offenders)
