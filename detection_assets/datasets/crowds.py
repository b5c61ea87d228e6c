"""Telling true crowds from objects that only carry the flag."""

from typing import Literal

import pandas as pd

from detection_assets.datasets.problems import Problems, report

_NAMES_A_REGION = r"(?i)crowd|ignor|don.?t.?care"


def true_crowds(
    instances: pd.DataFrame, setting: Literal["objects", "ignore"] | None, only_crowds: list[str], problems: Problems
) -> pd.Series:
    """Whether each object is a crowd, which is neither learnt nor scored. All of `only_crowds`' objects are flagged."""
    flagged = instances.is_crowd
    if setting or not flagged.any():
        return flagged & (setting != "objects")
    brushed = flagged & instances.is_brush
    whole_class = instances.class_name.isin(only_crowds) & ~brushed
    whole_class &= ~instances.class_name.str.contains(_NAMES_A_REGION)
    outcome = ", so this {class_name} is taken as an object; `crowds: ignore` keeps the flag"
    report(problems, instances[brushed], "crowd_flag", "repaired", "CVAT marks every brush mask as a crowd" + outcome)
    report(problems, instances[whole_class], "crowd_flag", "repaired", "its class has nothing but crowds" + outcome)
    return flagged & ~brushed & ~whole_class
