"""Dealing groups of images to the splits, so that each gets its share of every class."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd


class ImageClasses(NamedTuple):
    """Each image, once with each class that it holds. Classes are numbered from 1, in the order of their names.

    An image without objects has the class 0, so that those are stratified too.
    """

    images: np.ndarray
    classes: np.ndarray
    class_count: int

    @classmethod
    def of(cls, objects: pd.DataFrame, image_count: int) -> Self:
        count = len(objects.class_name.cat.categories) + 1
        empty = np.flatnonzero(np.bincount(objects.image, minlength=image_count) == 0)
        held = objects.image.to_numpy(np.int64) * count + objects.class_name.cat.codes.to_numpy() + 1
        pairs = np.concatenate([held, empty * count])
        pairs.sort()
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        return cls((pairs // count).astype(np.int32), (pairs % count).astype(np.int32), count)


def stratify(groups: np.ndarray, placed: np.ndarray, held: ImageClasses, shares: Sequence[float]) -> np.ndarray:
    """Place each group, rarest class first, in the split that is furthest short of its share of that class.

    By image, `groups` gives the number of a group to deal, and `placed` the split of one that counts already. Both
    are -1 elsewhere. Splits are positions in `shares`. Returns each group's.
    """
    group_sizes = np.bincount(groups[groups >= 0])
    counts = np.column_stack(
        [
            np.bincount(held.classes[(placed == split)[held.images]], minlength=held.class_count)
            for split in range(len(shares))
        ]
    )
    waiting = (groups >= 0)[held.images]
    classes = held.classes[waiting]
    owners = groups[held.images[waiting]]
    frequency = counts.sum(axis=1) + np.bincount(classes, minlength=held.class_count)
    by_rarity = frequency.argsort(kind="stable")
    ranks = np.full(len(group_sizes), held.class_count)
    np.minimum.at(ranks, owners, by_rarity.argsort()[classes])
    rarest = by_rarity[ranks]

    classes = classes[owners.argsort()]
    bounds = np.concatenate([[0], np.bincount(owners).cumsum()])
    class_counts = counts.tolist()
    sizes = np.bincount(placed[placed >= 0], minlength=len(shares)).tolist()
    choices = np.empty(len(group_sizes), np.int8)
    for position, group in enumerate(np.lexsort((-group_sizes, frequency[rarest]))):
        size = int(group_sizes[group])
        if len(group_sizes) - position <= sizes.count(0):
            choice = sizes.index(0)
        else:
            choice = _neediest(shares, class_counts[rarest[group]], sizes, size)
        choices[group] = choice
        sizes[choice] += size
        for number in classes[bounds[group] : bounds[group + 1]].tolist():
            class_counts[number][choice] += 1
    return choices


def _neediest(shares: Sequence[float], class_counts: list[int], sizes: list[int], group_size: int) -> int:
    """By Sainte-Laguë's rule, so that a class's first images go to train. The splits' sizes break near-ties."""
    total = sum(sizes) + 1
    needs = [
        share / (count + group_size / 2) * (share * total / (size + share)) ** 0.25
        for share, count, size in zip(shares, class_counts, sizes, strict=True)
    ]
    return needs.index(max(needs))
