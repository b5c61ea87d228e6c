"""The checks that stand between a dataset and training."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from detection_assets.datasets.masks import DecodedFacts, Losses
from detection_assets.datasets.object_sizes import SMALLEST_SIDE, suggested_image_size
from detection_assets.geometry.framing import Framing
from detection_assets.wording import counted, listed

MAX_SHRINKAGE = 0.10
RARE_OBJECTS = 10
NEVER_LABELLED = ("unlabelled_image", "unfinished_task")  # the kinds of problem by which no label is lost


class Check(NamedTuple):
    description: str
    next_step: str  # when it fails
    blocks: bool = False  # training


CHECKS = {
    "usable_data": Check(
        "There are images with objects to train on.",
        "The problems say why labels were dropped. If the photos lie apart from them, set `images`.",
        blocks=True,
    ),
    "plausible": Check(
        "As a whole, the labels are not absurd.",
        "Look at the profile's pictures, and then mend the labels or give the setting that is named.",
        blocks=True,
    ),
    "labels_dropped": Check(
        "At most `max_dropped` of the labelled images and objects were dropped.",
        "Mend the files that the problems name. To train without them, raise `max_dropped`.",
        blocks=True,
    ),
    "splits_filled": Check(
        "Train and val both hold images with objects.",
        "Add labelled images, or loosen `group_by` or `duplicates`. `resplit: true` deals given splits afresh.",
        blocks=True,
    ),
    "not_shrunk": Check(
        "No class, and at most 10% of images and objects, has gone since the last accepted version.",
        "Check that the data has been copied whole. If the loss is meant, run once with `--set accept_shrink=true`.",
        blocks=True,
    ),
    "all_labelled": Check(
        "No photo among the labelled ones lacks labels. Those that do are set aside.",
        "Label them; `prelabel` gives a start. If they really hold no object, set `missing_labels: background`.",
    ),
    "no_leaks": Check(
        "No picture or group was in two splits. Offenders are set aside.",
        "The figures here are sound. To use those images too, set `resplit: true`.",
    ),
    "no_duplicates": Check(
        "No image repeats or nearly repeats another.",
        "Delete needless copies. If they are frames of one clip, keep those in one split with `group_by`.",
    ),
    "class_names": Check(
        "No class is rare, or looks like a typo of another.",
        "Label more of a rare class, or leave it out with `classes`. `rename_classes` mends a typo.",
    ),
    "classes_in_splits": Check(
        "Every class occurs in every split.",
        "Such a class is not learnt, or not measured. Label more of it, or move an image with a `splits:` file.",
    ),
    "object_sizes": Check(
        "Objects are large enough at each model's input size.",
        "Change that in the project file. Training and prediction will take longer.",
    ),
}


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    summary: str
    offenders: list[dict[str, Any]] = field(default_factory=list)  # rows of a table, whose columns vary by check
    unlisted: int = 0  # the further offenders

    @property
    def next_step(self) -> str:
        return CHECKS[self.name].next_step

    @property
    def blocks(self) -> bool:
        return not self.passed and CHECKS[self.name].blocks


class Census(BaseModel):
    """What a later version is compared with, to notice a half-copied folder."""

    images: int
    objects: int
    classes: dict[str, int]

    @classmethod
    def of(cls, images: pd.DataFrame, objects: pd.DataFrame) -> Self:
        """Of the images that have a split. `objects` are from `read_objects`."""
        counts = objects.class_name[images.split.notna().to_numpy()[objects.image]].value_counts(sort=False)
        return cls(images=images.split.count(), objects=counts.sum(), classes=counts[counts > 0].to_dict())


class InputSize(NamedTuple):
    image_size: int | None  # None: the suggested one
    tile: int | None


def audit(
    images: pd.DataFrame,
    objects: pd.DataFrame,
    problems: pd.DataFrame,
    decoded: DecodedFacts,
    max_dropped: float,
    shrinkage: Finding,
    input_sizes: Mapping[str, InputSize],
) -> list[Finding]:
    """Run every check. `objects` are from `read_objects`, `shrinkage` is from `not_shrunk`, and sizes are by model."""
    photo_sizes = images[["width", "height"]].max(axis=1)
    objects = objects.assign(
        split=pd.Categorical(images.split).take(objects.image), photo_size=photo_sizes.to_numpy(np.int32)[objects.image]
    )
    objects = objects[objects.split.notna()]
    by_split = objects.groupby(["class_name", "split"]).size().unstack(fill_value=0).rename(index=str, columns=str)
    train = objects[objects.split == "train"]
    suggested = suggested_image_size(train.assign(side=train.side / train.photo_size), images[images.split == "train"])
    framings = {name: Framing(size.image_size or suggested, size.tile) for name, size in input_sizes.items()}
    leaks = problems[problems.kind == "split_leak"]
    unlabelled = problems[problems.kind.isin(NEVER_LABELLED)]
    twins = problems[problems.kind.isin(["duplicate", "near_duplicate"])]
    absent = by_split[(by_split == 0).any(axis=1)].reset_index()
    return [
        Finding("usable_data", len(objects) > 0, f"the splits hold {counted(len(objects), 'object')}"),
        Finding(
            "plausible", not decoded.doubts, " ".join(decoded.doubts).removesuffix(".") or "the labels are plausible"
        ),
        _labels_dropped(problems, decoded, max_dropped),
        _splits_filled(objects, len(leaks)),
        shrinkage,
        _listed("all_labelled", unlabelled, f"no labels were found for {counted(len(unlabelled), 'photo')}"),
        _listed("no_leaks", leaks, f"{counted(len(leaks), 'leak')} across splits had to be repaired"),
        _listed("no_duplicates", twins, f"the data has {counted(len(twins), 'pair')} of same or similar images"),
        _class_names(by_split.sum(axis=1), problems),
        _listed("classes_in_splits", absent, _lacking(by_split)),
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
    return Finding("not_shrunk", False, f"{summary}; `accept_shrink` accepts that", gone)


def _listed(name: str, offenders: pd.DataFrame, summary: str, passed: bool | None = None) -> Finding:
    shown = offenders.head(100).convert_dtypes().astype(object)
    rows = shown.where(shown.notna(), None).to_dict("records")
    return Finding(name, offenders.empty if passed is None else passed, summary, rows, len(offenders) - len(rows))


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
    filled = set(objects.split[objects.is_scored].unique())
    if empty := [split for split in ("train", "val") if split not in filled]:
        cause = f", with {counted(leaks, 'photo')} in two splits; `resplit: true` deals them afresh" if leaks else ""
        return Finding("splits_filled", False, f"{' and '.join(empty)} would hold no objects{cause}")
    return Finding("splits_filled", True, "train and val hold objects")


def _lacking(by_split: pd.DataFrame) -> str:
    gaps = {split: counts.index[counts == 0] for split, counts in by_split.items()}
    lacks = [f"{split} has no {listed(names)}" for split, names in gaps.items() if len(names)]
    return "; ".join(lacks) or "every split has every class"


def _class_names(counts: pd.Series, problems: pd.DataFrame) -> Finding:
    typos = problems.loc[problems.kind == "look_alike_class", ["file", "message"]]
    rare = counts[counts < RARE_OBJECTS]
    messages = [f"{name!r} has only {counted(count, 'object')}" for name, count in rare.items()]
    offenders = pd.concat([typos, pd.DataFrame({"file": "", "message": messages})])
    parts = [f"under {RARE_OBJECTS} objects labelled {listed(map(repr, rare.index))}"] if len(rare) else []
    parts += [f"{counted(len(typos), 'label')} whose class may be a typo"] if len(typos) else []
    return _listed("class_names", offenders, f"the data has {', and '.join(parts) or 'no rare class or likely typo'}")


def _object_sizes(objects: pd.DataFrame, framings: Mapping[str, Framing]) -> Finding:
    offenders: list[dict[str, Any]] = []
    for model, (size, tile, *_) in framings.items():
        share = (objects.side / (tile or objects.photo_size) * size < SMALLEST_SIDE).sum() / max(1, len(objects))
        if share > 0.1:
            # Tiles help where the photos have much more detail than the input keeps.
            shrunk = not tile and objects.photo_size.median() >= 2 * size
            advice = f"set `tile: {size}`" if shrunk else "raise `image_size`"
            offenders.append({"model": model, "image_size": size, "too_small": f"{share:.0%}", "advice": advice})
    advice = ", or ".join(dict.fromkeys(row["advice"] for row in offenders))
    summary = f"over 10% of objects are under {SMALLEST_SIDE} pixels across: {advice}"
    return Finding("object_sizes", not offenders, summary if offenders else "objects are large enough", offenders)
