"""What to do next, and the evidence for it. It is drawn from val, so that test stays out of every decision."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.object_sizes import longer_sides
from detection_assets.evaluation import analysis
from detection_assets.evaluation.scoring import Scoring
from detection_assets.geometry.boxes import XYXY, box_area
from detection_assets.wording import counted, listed

_MOST = 4
_LEAST_GAIN = 0.01
_FEWEST_CASES = 5
_NEVER_FOUND_AP50 = 0.1
_FEW_LABELS = 100
_SMALL_SIDE = 16  # input pixels
_FEW_IMAGES_SEEN = 10_000


class Advice(NamedTuple):
    gain: float  # a rough estimate in AP50, by which the advice is ranked
    finding: str
    action: str


class TrainingFacts(NamedTuple):
    labels: Mapping[str, int]  # in train, by class
    images: int
    image_size: int | None = None
    tile: int | None = None
    epochs: pd.DataFrame | None = None
    warm_started: bool = False


def advise(scoring: Scoring, training: TrainingFacts | None) -> list[Advice]:
    evidence = _Evidence(scoring, training)
    rules = (
        evidence.weak_classes,
        evidence.learning_curve,
        evidence.small_objects,
        evidence.confusion,
        evidence.false_alarms,
        evidence.loose_boxes,
    )
    return sorted((advice for rule in rules for advice in rule() if advice.gain >= _LEAST_GAIN), reverse=True)[:_MOST]


@dataclass(frozen=True)
class _Evidence:
    scoring: Scoring
    training: TrainingFacts | None

    @cached_property
    def aps(self) -> pd.DataFrame:
        """By IoU threshold, with a column for each class that has objects."""
        eval_set = self.scoring.eval_set
        aps = self.scoring.matches("box").class_aps(np.ones((1, len(eval_set.images))))[0]
        return pd.DataFrame(aps, columns=eval_set.classes).dropna(axis=1)

    @cached_property
    def objects(self) -> pd.DataFrame:
        """The labels, with whether each is `found`, and its `side` in input pixels if those are known."""
        eval_set = self.scoring.eval_set
        missed, _ = analysis.mistakes(self.scoring)
        labels = eval_set.labels[~eval_set.ignored].join(eval_set.images[["width", "height"]], on="image")
        size = self.training and self.training.image_size
        frame = (self.training and self.training.tile) or longer_sides(labels)
        sides = np.sqrt(box_area(labels[XYXY].to_numpy(float))) / frame * size if size else np.nan
        return labels.assign(found=~labels.index.isin(missed.index), side=sides)

    def weak_classes(self) -> Iterator[Advice]:
        ap50 = self.aps.iloc[0].sort_values(kind="stable")
        weak = ap50[(ap50 < _NEVER_FOUND_AP50) | (ap50 < 0.6 * ap50.median())]
        if weak.empty or len(weak) == len(ap50):
            return
        how = "almost never found" if weak.max() < _NEVER_FOUND_AP50 else "found far less than the others"
        named = listed(f"{name} (AP50 {value:.2f})" for name, value in weak.items())
        gain = (ap50.drop(weak.index).median() - weak).sum() / len(ap50)
        yield Advice(gain, f"{named} {'is' if len(weak) == 1 else 'are'} {how}.", self._remedy(weak.index.tolist()))

    def _remedy(self, weak: list[str]) -> str:
        if not self.training:
            return "Look at the misses below."
        labels = pd.Series(self.training.labels).reindex(self.aps.columns, fill_value=0)
        sides = self.objects.groupby("class_name").side.median()
        remedies = []
        if small := [name for name in weak if sides[name] < _SMALL_SIDE]:
            across = listed(f"{name} is {sides[name]:.0f} px across" for name in small)
            remedies.append(f"At the input size, {across}: {self._more_pixels}.")
        if rare := [name for name in weak if labels[name] < max(_FEW_LABELS, labels.max() / 5)]:
            remedies.append(f"Train has only {listed(f'{labels[name]:,} of {name}' for name in rare)}: label more.")
        return " ".join(remedies) or "Neither rarity nor size explains it. Check the labels, and try `kind: auto`."

    @property
    def _more_pixels(self) -> str:
        assert self.training
        assert self.training.image_size
        size = self.training.image_size
        photo_size = self.scoring.eval_set.images[["width", "height"]].max(axis=1).median()
        if photo_size >= 3 * size and not self.training.tile:
            return f"the photos have {photo_size:,.0f} px, so raise `image_size` from {size}, or set `tile`"
        return f"raise `image_size` from {size}"

    def learning_curve(self) -> Iterator[Advice]:
        if not self.training or self.training.epochs is None:
            return
        curve = self.training.epochs.set_index("epoch").val_ap.dropna()
        last = int(curve.index[-1])
        earlier = curve[curve.index <= 0.7 * last]
        seen = last * self.training.images
        if curve.iloc[-1] < 0.9 * curve.max() and curve.idxmax() <= 0.7 * last:
            finding = f"Val AP peaked at {curve.max():.3f} in epoch {curve.idxmax()}, and fell to {curve.iloc[-1]:.3f}."
            yield Advice(
                curve.max() - curve.iloc[-1], finding, "It overfits: more photos will help, and more epochs not."
            )
        elif seen < _FEW_IMAGES_SEEN and not self.training.warm_started:
            before = earlier.max() if len(earlier) else 0
            if curve.iloc[-1] > 1.1 * before or not curve.max():
                rise = f"val AP rose from {before:.3f} to {curve.iloc[-1]:.3f} at the end" if len(earlier) else None
                finding = f"The training was short: {counted(last, 'epoch')}" + (f", and {rise}." if rise else ".")
                headroom = (1 - self.aps.iloc[0].mean()) * (1 - seen / _FEW_IMAGES_SEEN) / 2
                yield Advice(headroom, finding, "Raise `epochs` or `minutes`.")

    def small_objects(self) -> Iterator[Advice]:
        is_small = self.objects.side < _SMALL_SIDE
        if is_small.sum() < _FEWEST_CASES:
            return
        recall = self.objects.found[is_small].mean()
        others = self.objects.found[~is_small].mean() if (~is_small).any() else 1
        finding = f"{is_small.mean():.0%} of the objects are under {_SMALL_SIDE} px across at the input size. "
        finding += f"It finds {recall:.0%} of those" + (
            f", and {others:.0%} of the rest." if (~is_small).any() else "."
        )
        action = self._more_pixels
        yield Advice(is_small.mean() * (others - recall), finding, f"{action[0].upper()}{action[1:]}.")

    def confusion(self) -> Iterator[Advice]:
        counts = analysis.confusion(self.scoring)[:-1]
        mixed = counts[:, :-1] * (1 - np.eye(len(counts), dtype=int))
        label, detected = np.unravel_index(mixed.argmax(), mixed.shape)
        if (cases := mixed[label, detected]) >= _FEWEST_CASES:
            classes = self.scoring.eval_set.classes
            finding = f"{classes[label]} is taken for {classes[detected]} {cases:,} times in {counts[label].sum():,}."
            action = "Check that the two are labelled consistently, and label more photos that hold both."
            yield Advice(analysis.error_costs(self.scoring)["Wrong class"], finding, action)

    def false_alarms(self) -> Iterator[Advice]:
        kinds = analysis.mistake_kinds(self.scoring)
        alarms = kinds[kinds.kind == analysis.FALSE_ALARM]
        if len(alarms) >= _FEWEST_CASES:
            finding = f"{len(alarms):,} detections lie on no label, most of them {alarms.class_name.mode()[0]}."
            action = "If they are real objects, label them. If not, add photos of what misleads it."
            yield Advice(analysis.error_costs(self.scoring)["False alarm"], finding, action)

    def loose_boxes(self) -> Iterator[Advice]:
        """Only once the objects are found, and only beyond what every detector loses at IoU 0.75."""
        ap50, ap75 = self.aps.iloc[[0, 5]].mean(axis=1)
        if ap50 < 0.7:
            return
        finding = f"Objects are found, but their boxes are loose: AP50 is {ap50:.2f}, and AP75 {ap75:.2f}."
        side = self.objects.side.median()
        action = "Check that the labels are drawn tightly, and alike."
        if side < 2 * _SMALL_SIDE:
            action = f"A typical object is {side:.0f} px across at the input size: {self._more_pixels}."
        yield Advice((0.75 * ap50 - ap75) / 2, finding, action)
