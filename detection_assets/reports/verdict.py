"""What a reader must know of a model, in a few sentences."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import pandas as pd

from detection_assets.evaluation.bootstrap import Difference
from detection_assets.evaluation.gate import Verdict
from detection_assets.evaluation.thresholds import switched_off
from detection_assets.reports.pages import signed
from detection_assets.wording import listed


class Statement(NamedTuple):
    lead: str
    text: str
    tone: Literal["passed", "failed", ""] = ""


def of_gate(verdicts: Sequence[Verdict]) -> list[Statement]:
    return [
        Statement("Gate passed:", f"{message}.", "passed")
        if passed
        else Statement("Gate failed:", f"{message}.", "failed")
        for passed, message in verdicts
    ] or [Statement("No floors are set,", "so no AP is too low for service. `gate: {floors: [{min: 0.5}]}` sets one.")]


def of_comparison(gap: Difference, rival: str) -> Statement:
    text = f"Box AP is {gap.first:.3f} against {gap.second:.3f} on the same images, {evidence(gap)}."
    if gap.verdict == "better":
        return Statement(f"Better than {rival}.", text, "passed")
    if gap.verdict == "worse":
        return Statement(f"Worse than {rival}.", text, "failed")
    return Statement(f"Not distinguishable from {rival}.", text)


def evidence(gap: Difference) -> str:
    interval = f"95% interval {signed(gap.low)} to {signed(gap.high)}" if gap.is_tested else "too few images to tell"
    return f"a difference of {signed(gap.difference)} ({interval})"


def of_classes(metrics: pd.DataFrame, split: str, precision_target: float | None) -> Iterator[Statement]:
    """`metrics` are those of the split that thresholds were chosen on."""
    by_class = metrics.dropna(subset="class_name").set_index("class_name")
    aps = by_class.value[(by_class.metric == "coco_box_ap") & by_class.iou.isna()].sort_values(kind="stable")
    if len(aps) > 1:
        text = f"Its box AP on {split} is {aps.iloc[0]:.3f}, against {aps.iloc[-1]:.3f} for {aps.index[-1]}."
        yield Statement(f"The weakest class is {aps.index[0]}.", text)
    if off := switched_off(by_class.value[by_class.metric == "score_threshold"].to_dict()):
        cause = "`score_thresholds` says so."
        if precision_target:
            cause = f"No threshold reaches the `precision_target` of {precision_target:g} on {split}. Lower it, or "
            cause += "choose a threshold under `score_thresholds`."
        yield Statement(f"It never reports {listed(off)}.", cause, "failed")
