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
    count = groups.max() + 1
    draws = np.random.default_rng(0).integers(count, size=(resamples, count))
    times = np.stack([np.ones(count, int), *(np.bincount(draw, minlength=count) for draw in draws)])
    return matches.class_aps(times[:, groups]).mean(axis=1)


def class_mean(aps: np.ndarray) -> np.ndarray:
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
    low: float
    high: float
    p_better: float  # one-sided
    p_worse_by_class: dict[str, float]  # for the classes that occur in enough groups

    @property
    def difference(self) -> float:
        return self.first - self.second


def compare(first: Matches, second: Matches, resamples: int = 1000) -> Comparison:
    eval_set = first.eval_set
    labels = eval_set.labels[~eval_set.ignored]
    spread = pd.Series(groups_of(eval_set.images)[labels.image]).groupby(labels.category.to_numpy()).nunique()
    one, other = (resampled_aps(matches, resamples)[:, spread.index] for matches in (first, second))
    by_class, means = one - other, (class_mean(one), class_mean(other))
    difference = means[0] - means[1]
    enough = len(set(groups_of(eval_set.images)[labels.image])) >= FEWEST_GROUPS
    worse = {
        eval_set.classes[category]: _p_positive(-column)
        for (category, groups), column in zip(spread.items(), by_class.T, strict=True)
        if groups >= FEWEST_GROUPS
    }
    return Comparison(
        float(means[0][0]), float(means[1][0]), *interval(difference), _p_positive(difference) if enough else 1.0, worse
    )


def _p_positive(values: np.ndarray) -> float:
    """From the bootstrap's standard error, since corrected tests need smaller p-values than counting gives."""
    return NormalDist().cdf(-values[0] / max(float(np.nanstd(values[1:], ddof=1)), 1e-12))
