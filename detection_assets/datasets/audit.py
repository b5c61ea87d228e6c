"""The checks that stand between a dataset and training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.profile import SMALLEST_SIDE, object_sides
from detection_assets.geometry.framing import Framing

MAX_SHRINKAGE = 0.10
RARE_OBJECTS = 10

# Each check's description, and whether failing it blocks training.
CHECKS = {
    "usable_data": ("There are images with objects to train on.", True),
    "labels_dropped": ("At most `max_dropped` of the labelled images and objects were dropped.", True),
    "splits_filled": ("Train and val both hold images with objects.", True),
    "not_shrunk": ("No class, and at most 10% of images and objects, has gone since the last accepted version.", True),
    "no_leaks": ("No picture or group was in two splits. Offenders are set aside.", False),
    "no_duplicates": ("No image repeats or nearly repeats another.", False),
    "class_names": ("No class is rare, or looks like a typo of another.", False),
    "classes_in_splits": ("Every class occurs in every split.", False),
    "object_sizes": ("Objects are large enough at each model's input size.", False),
}


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    summary: str
    offenders: list[dict[str, Any]]

    @property
    def blocks(self) -> bool:
        return not self.passed and CHECKS[self.name][1]


def census(dataset: Dataset) -> dict[str, Any]:
    """What a later version is compared with, to notice a half-copied folder."""
    classes = dataset.instances.class_name.value_counts().sort_index().to_dict()
    return {"images": len(dataset.images), "objects": len(dataset.instances), "classes": classes}


def audit(
    dataset: Dataset,
    problems: pd.DataFrame,
    losses: Mapping[str, int],
    max_dropped: float,
    shrinkage: Finding,
    framings: Mapping[str, Framing],
) -> list[Finding]:
    """Run every check. `losses` counts what decoding dropped, and `shrinkage` is from `not_shrunk`."""
    objects = dataset.objects_with_images().dropna(subset="split")
    by_split = pd.crosstab(objects.class_name, objects.split)

    def of_kind(*kinds: str) -> pd.DataFrame:
        return problems[problems.kind.isin(kinds)]

    counted = set(objects.split[~(objects.is_crowd | objects.is_difficult)])
    empty = [split for split in ("train", "val") if split not in counted]
    leaks, twins = of_kind("split_leak"), of_kind("duplicate", "near_duplicate")
    rare = by_split.sum(axis=1).loc[lambda counts: counts < RARE_OBJECTS]
    names = pd.concat(
        [
            of_kind("look_alike_class")[["file", "message"]],
            pd.DataFrame(
                {"file": "", "message": [f"{name!r} has only {count} objects" for name, count in rare.items()]}
            ),
        ]
    )
    absent = by_split[(by_split == 0).any(axis=1)].reset_index()
    return [
        Finding(
            "usable_data", len(objects) > 0, f"{len(dataset.images)} usable images hold {len(objects)} objects", []
        ),
        _labels_dropped(problems, losses, max_dropped),
        Finding(
            "splits_filled",
            not empty,
            f"{' and '.join(empty)} would hold no objects: add images, or loosen `group_by` or `duplicates`"
            if empty
            else "train and val hold objects",
            [],
        ),
        shrinkage,
        _listed("no_leaks", leaks, f"{len(leaks)} images that leaked across splits are set aside"),
        _listed("no_duplicates", twins, f"{len(twins)} pairs of images are the same or nearly so"),
        _listed("class_names", names, f"{len(rare)} rare classes, {len(names) - len(rare)} labels that may be typos"),
        _listed("classes_in_splits", absent, f"{len(absent)} classes are missing from a split"),
        _object_sizes(objects, framings),
    ]


def _listed(name: str, offenders: pd.DataFrame, summary: str, passed: bool | None = None) -> Finding:
    shown = offenders.head(100).astype(object)
    return Finding(
        name,
        offenders.empty if passed is None else passed,
        summary,
        shown.where(shown.notna(), None).to_dict("records"),
    )


def _labels_dropped(problems: pd.DataFrame, losses: Mapping[str, int], max_dropped: float) -> Finding:
    dropped = problems[(problems.action == "dropped") & ~problems.kind.isin(["unlabelled_image", "no_split"])]
    lost = {kind: (losses[f"{kind}_lost"], losses[f"{kind}_written"]) for kind in ("images", "objects")}
    passed = all(count <= max_dropped * total for count, total in lost.values())
    summary = " and ".join(f"{count} of {total} {kind}" for kind, (count, total) in lost.items())
    summary += f" were dropped (`max_dropped` is {max_dropped:g})"
    if not passed and len(dropped):
        commonest = dropped[dropped.kind != "no_usable_labels"].groupby("kind").message.transform("size").idxmax()
        summary += f"; for example {dropped.file[commonest]}: {dropped.message[commonest]}"
    return _listed("labels_dropped", dropped, summary, passed)


def not_shrunk(now: Mapping[str, Any], accepted: Mapping[str, Any]) -> Finding:
    """Compare two censuses."""
    present = {name.casefold() for name in now["classes"]}  # a class goes by its commonest spelling
    gone = [
        {"what": kind, "accepted": accepted[kind], "now": now[kind]}
        for kind in ("images", "objects")
        if now[kind] < (1 - MAX_SHRINKAGE) * accepted[kind]
    ]
    gone += [
        {"what": f"class {name}", "accepted": count, "now": 0}
        for name, count in accepted["classes"].items()
        if name.casefold() not in present
    ]
    if not gone:
        return Finding("not_shrunk", True, "the data has not shrunk", [])
    summary = ", ".join(f"{row['what']} fell from {row['accepted']} to {row['now']}" for row in gone[:5])
    return Finding("not_shrunk", False, f"{summary}. If that is meant, run the audit with `accept_shrink: true`", gone)


def _object_sizes(objects: pd.DataFrame, framings: Mapping[str, Framing]) -> Finding:
    offenders: list[dict[str, Any]] = []
    for model, (size, tile, _) in framings.items():
        share = (object_sides(objects, tile) * size < SMALLEST_SIDE).sum() / max(1, len(objects))
        if share > 0.1:
            # Tiles help where the photos have much more detail than the input keeps.
            shrunk = not tile and objects[["width", "height"]].max(axis=1).median() >= 2 * size
            advice = f"set `tile: {size}`" if shrunk else "raise `image_size`"
            offenders.append({"model": model, "image_size": size, "too_small": f"{share:.0%}", "advice": advice})
    advice = ", or ".join(dict.fromkeys(row["advice"] for row in offenders))
    summary = f"over 10% of objects are under {SMALLEST_SIDE} pixels across: {advice}"
    return Finding("object_sizes", not offenders, summary if offenders else "objects are large enough", offenders)
