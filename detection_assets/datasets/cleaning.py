"""Settling the objects' classes and crowd flags, and dropping their repeats."""

from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from detection_assets.datasets import class_names
from detection_assets.datasets.annotations import AnnotationFacts
from detection_assets.datasets.crowds import true_crowds
from detection_assets.datasets.dataset import LabelIds
from detection_assets.datasets.problems import Problems, report
from detection_assets.geometry.boxes import XYXY
from detection_assets.settings.datasets import DecodingSettings
from detection_assets.store.tables import Problem

_LOOK_ALIKES_SHOWN = 20  # of each class


@dataclass
class Tally:
    """What must be known of all the objects before any is cleaned. The counts are by class, as written."""

    objects: Counter[str] = field(default_factory=Counter)
    crowds: Counter[str] = field(default_factory=Counter)
    has_masks: bool = False

    def add(self, instances: pd.DataFrame) -> None:
        self.objects.update(instances.class_name.value_counts().to_dict())
        self.crowds.update(instances.class_name[instances.is_crowd].value_counts().to_dict())
        self.has_masks |= bool(instances.rle.notna().any())


class Cleaner:
    """It takes the objects in batches of whole images."""

    def __init__(
        self, tally: Tally, annotations: AnnotationFacts, settings: DecodingSettings, problems: Problems
    ) -> None:
        self._annotations = annotations
        self._settings = settings
        self._problems = problems
        self._has_masks = tally.has_masks
        self._names = class_names.spellings(tally.objects, annotations.class_ids, settings.rename_classes)
        for unused in class_names.check_renames(settings.rename_classes, self._names):
            message = f"`rename_classes` names `{unused}`, which no label has"
            problems.append(Problem(annotations.root, None, "unused_rename", "noted", message))
        counts = self._by_class(tally.objects)
        self._only_crowds = [name for name, count in self._by_class(tally.crowds).items() if count == counts[name]]
        self._look_alikes = class_names.look_alikes(dict(counts.most_common()))
        self._shown: Counter[str] = Counter()

    def class_ids(self) -> LabelIds:
        """The classes in order, with their ids."""
        declared = self._annotations.class_ids
        names = self._names
        class_ids: LabelIds = {}
        for name in [*declared, *sorted(set(names) - set(declared), key=class_names.natural_order)]:
            class_ids.setdefault(names[name], declared.get(names[name], declared.get(name)))
        tidied = map(class_names.tidy, self._annotations.offered_classes)
        offered = [self._settings.rename_classes.get(name, name) for name in tidied]
        return class_ids | dict.fromkeys(class_names.absent_from(offered, class_ids))

    def __call__(self, instances: pd.DataFrame, *, as_written: bool) -> pd.DataFrame:
        problems = self._problems
        instances = self._respelt(instances)
        instances["is_crowd"] = true_crowds(instances, self._settings.crowds, self._only_crowds, problems)
        if not as_written:
            message = "it is marked `ignore`, so it is neither learnt nor scored"
            report(problems, instances[instances.is_ignored], "ignored_object", "noted", message)
            instances["is_crowd"] |= instances.is_ignored
            instances = _without_repeats(instances, problems)
        if self._has_masks:
            report(problems, instances[instances.rle.isna()], "box_without_mask", "noted", "it has a box but no mask")
        return instances

    def _by_class(self, written: Counter[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for name, count in written.items():
            counts[self._names[name]] += count
        return counts

    def _respelt(self, instances: pd.DataFrame) -> pd.DataFrame:
        codes, written = pd.factorize(instances.class_name)
        classes = pd.array([self._names[name] for name in written], dtype=str)
        instances = instances.assign(written=instances.class_name, class_name=classes.take(codes))
        respelt = ((written != classes) & ~written.isin(self._settings.rename_classes))[codes]
        message = "{written!r} is read as {class_name!r}"
        report(self._problems, instances[respelt], "class_spelling", "repaired", message)
        for rare, common in self._look_alikes:
            rows = instances[instances.class_name == rare].head(_LOOK_ALIKES_SHOWN - self._shown[rare])
            self._shown[rare] += len(rows)
            message = "{class_name!r} looks like {common!r}; if it is a typo, `rename_classes` mends it"
            report(self._problems, rows.assign(common=common), "look_alike_class", "noted", message)
        return instances


def kept_classes(class_ids: LabelIds, kept: list[str]) -> LabelIds:
    """A kept class that no label has is declared all the same: the images have none of it."""
    present = class_names.kept_among(kept, class_ids)
    return {name: class_ids[name] for name in present} | dict.fromkeys(class_names.absent_from(kept, present))


def _without_repeats(instances: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """The instances less exact copies, which no detector could find twice."""
    keys = ["image", "class_name", *XYXY, "area", "is_crowd", "is_difficult"]
    # One number that copies share rules out nearly all other objects, at a tenth of the cost.
    suspects = instances[pd.Index(instances.image + instances.x1 / 2**15 + instances.y2 / 2**30).duplicated(keep=False)]
    attributes = pd.Series(map(tuple, suspects.attributes.tolist()), suspects.index, object)
    repeats = suspects[suspects.assign(attributes=attributes).duplicated([*keys, "rle", "attributes"])]
    report(problems, repeats, "repeated_object", "repaired", "a second, identical {class_name} is removed")
    return instances.drop(repeats.index)
