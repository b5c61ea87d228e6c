"""How much of an AP, or of a difference between two, is the luck of which images were drawn."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from detection_assets.evaluation.matching import Matches

FEWEST_GROUPS = 5  # with fewer, resampling understates the spread


def groups_of(images: pd.DataFrame) -> np.ndarray:
    """Each image's group, numbered from 0. Without a `group` column, each is its own."""
    return pd.factorize(images["group"])[0] if "group" in images else np.arange(len(images))


def resampled_aps(matches: Matches, resamples: int) -> np.ndarray:
    """AP by (sample, class). Sample 0 is the images as they are; the rest draw groups with replacement.

    The draws depend only on the groups, so two models' results on the same images are paired.
    """
    groups = groups_of(matches.eval_set.images)
    num_groups = groups.max() + 1
    draws = np.random.default_rng(0).integers(num_groups, size=(resamples, num_groups))
    times_drawn = [np.bincount(draw, minlength=num_groups) for draw in draws]
    group_weights = np.stack([np.ones(num_groups, int), *times_drawn])
    return matches.class_aps(group_weights[:, groups]).mean(axis=1)


def class_mean(aps: np.ndarray) -> np.ndarray:
    """Each sample's mean of (sample, class) APs, over the classes that it holds."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a draw may hold no object at all
        return np.nanmean(aps, axis=1)


def interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% interval of `values[0]`, from the resampled rest.

    It is centred on the estimate: a resample repeats images, which lifts the precision envelope, and so its AP.
    """
    drawn = values[1:][~np.isnan(values[1:])]
    low, high = values[0] + np.quantile(drawn - drawn.mean(), [0.025, 0.975])
    return float(low), float(high)


@dataclass(frozen=True)
class Difference:
    """The first model's AP less the second's, on the same images."""

    first: float
    second: float
    low: float  # with `high`, the difference's 95% interval
    high: float
    p_better: float  # one-sided; both are 1 where the objects lie in too few groups to tell
    p_worse: float

    @property
    def difference(self) -> float:
        return self.first - self.second

    @property
    def is_tested(self) -> bool:
        return min(self.p_better, self.p_worse) < 1

    @property
    def verdict(self) -> str:
        if not self.is_tested:
            return "too few images to tell"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "within chance"


@dataclass(frozen=True)
class Comparison:
    overall: Difference
    by_class: dict[str, Difference]


def compare(
    first: Matches, second: Matches, resamples: int = 1000, classes: Collection[str] | None = None
) -> Comparison:
    """A paired bootstrap of two models' matches, which must be on the same images and labels.

    With `classes`, of which one must have an object, only those count.
    """
    eval_set = first.eval_set
    labels = eval_set.labels[~eval_set.ignored]
    labels = labels if classes is None else labels[labels.class_name.isin(classes)]
    label_groups = groups_of(eval_set.images)[labels.image]
    groups_by_class = pd.Series(label_groups).groupby(labels.category.to_numpy()).nunique()
    first_aps = resampled_aps(first, resamples)[:, groups_by_class.index]
    second_aps = resampled_aps(second, resamples)[:, groups_by_class.index]
    by_class = zip(groups_by_class.items(), first_aps.T, second_aps.T, strict=True)
    return Comparison(
        overall=_difference(class_mean(first_aps), class_mean(second_aps), len(set(label_groups))),
        by_class={
            eval_set.classes[category]: _difference(ours, theirs, groups)
            for (category, groups), ours, theirs in by_class
        },
    )


def _difference(first: np.ndarray, second: np.ndarray, groups: int) -> Difference:
    """Of resampled APs, whose objects lie in so many groups."""
    differences = first - second
    p_values = (_p_positive(differences), _p_positive(-differences)) if groups >= FEWEST_GROUPS else (1.0, 1.0)
    return Difference(float(first[0]), float(second[0]), *interval(differences), *p_values)


def _p_positive(values: np.ndarray) -> float:
    """The one-sided p-value of `values[0]` being above 0, from the resampled rest.

    It uses the bootstrap's standard error, since corrected tests need smaller p-values than counting gives.
    """
    standard_error = max(float(np.nanstd(values[1:], ddof=1)), 1e-12)
    return NormalDist().cdf(-values[0] / standard_error)
