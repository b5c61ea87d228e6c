"""How much of an AP, or of a difference between two, is the luck of which images were drawn."""

import warnings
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
class Comparison:
    """The first model less the second, on the same images."""

    first: float
    second: float
    low: float  # with `high`, the difference's 95% interval
    high: float
    p_better: float  # one-sided
    p_worse_by_class: dict[str, float]  # for the classes that occur in enough groups

    @property
    def difference(self) -> float:
        return self.first - self.second


def compare(first: Matches, second: Matches, resamples: int = 1000) -> Comparison:
    """A paired bootstrap of two models' matches, which must be on the same images and labels."""
    eval_set = first.eval_set
    labels = eval_set.labels[~eval_set.ignored]
    label_groups = groups_of(eval_set.images)[labels.image]
    groups_by_class = pd.Series(label_groups).groupby(labels.category.to_numpy()).nunique()
    first_aps = resampled_aps(first, resamples)[:, groups_by_class.index]
    second_aps = resampled_aps(second, resamples)[:, groups_by_class.index]

    class_differences = first_aps - second_aps
    p_worse_by_class = {
        eval_set.classes[category]: _p_positive(-column)
        for (category, num_groups), column in zip(groups_by_class.items(), class_differences.T, strict=True)
        if num_groups >= FEWEST_GROUPS
    }
    first_means = class_mean(first_aps)
    second_means = class_mean(second_aps)
    differences = first_means - second_means
    low, high = interval(differences)
    enough_groups = len(set(label_groups)) >= FEWEST_GROUPS
    return Comparison(
        first=float(first_means[0]),
        second=float(second_means[0]),
        low=low,
        high=high,
        p_better=_p_positive(differences) if enough_groups else 1.0,
        p_worse_by_class=p_worse_by_class,
    )


def _p_positive(values: np.ndarray) -> float:
    """The one-sided p-value of `values[0]` being above 0, from the resampled rest.

    It uses the bootstrap's standard error, since corrected tests need smaller p-values than counting gives.
    """
    standard_error = max(float(np.nanstd(values[1:], ddof=1)), 1e-12)
    return NormalDist().cdf(-values[0] / standard_error)
