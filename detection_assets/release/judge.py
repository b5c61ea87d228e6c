"""Whether a challenger is better than the champion, beyond the luck of the val split."""

from typing import NamedTuple

from detection_assets.evaluation.bootstrap import compare
from detection_assets.evaluation.eval_set import EvalSet, Shape
from detection_assets.evaluation.matching import match
from detection_assets.wording import counted, p_value

ALPHA = 0.025  # one-sided, shared among the challengers
EARLIER_CHALLENGERS = 9  # at most this many count, or an old champion could never be beaten
CLASS_ALPHA = 0.05  # shared among the classes and sources


class Judgement(NamedTuple):
    better: bool
    gain: float
    reason: str


def judge(
    challenger: EvalSet, champion: EvalSet, challengers: int = 1, earlier: int = 0, resamples: int = 1000
) -> Judgement:
    """Both sets are of the same images. Masks decide where both have them, else boxes.

    The `earlier` challengers that the champion has seen off count too, or nightly tries would win by luck.
    """
    challengers += min(earlier, EARLIER_CHALLENGERS)
    shape: Shape = "mask" if "mask" in challenger.shapes and "mask" in champion.shapes else "box"
    matches = match(challenger, shape), match(champion, shape)
    comparison = compare(*matches, resamples)
    result = comparison.overall
    evidence = (
        f"{shape} AP {result.first:.3f} against the champion's {result.second:.3f} "
        f"on {counted(len(challenger.images), 'val image')} "
        f"({p_value(result.p_better)}, and under {ALPHA / challengers:.2g} is needed)"
    )
    if result.p_better >= ALPHA / challengers:
        return Judgement(False, result.difference, f"not shown to be better: {evidence}")
    # A new class or source lifts the mean, which could hide that the old ones were forgotten.
    parts = dict(comparison.by_class)
    if 1 < len(old_classes := parts.keys() & set(champion.detections.class_name.unique())) < len(parts):
        parts["the champion's classes together"] = compare(*matches, resamples, old_classes).overall
    theirs = champion.by_source()
    for name, ours in challenger.by_source().items():
        parts[f"the source {name}"] = compare(match(ours, shape), match(theirs[name], shape), resamples).overall
    if worse := holm({name: gap.p_worse for name, gap in parts.items() if gap.is_tested}, CLASS_ALPHA):
        return Judgement(False, result.difference, f"significantly worse on {', '.join(worse)}, despite {evidence}")
    return Judgement(True, result.difference, f"better: {evidence}")


def holm(p_values: dict[str, float], alpha: float) -> list[str]:
    """The hypotheses that Holm's step-down procedure rejects."""
    rejected: list[str] = []
    for name in sorted(p_values, key=p_values.__getitem__):
        if p_values[name] > alpha / (len(p_values) - len(rejected)):
            break
        rejected.append(name)
    return rejected
