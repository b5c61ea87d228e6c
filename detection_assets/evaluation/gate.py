"""The quality gate: floors, and a committed baseline that AP may not fall far below."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from pydantic import BaseModel

from detection_assets.datasets.text import read_json
from detection_assets.errors import UserError
from detection_assets.evaluation.scoring import look_up
from detection_assets.settings.base import parse
from detection_assets.settings.gate import Floor, Gate

_BASELINE_METRICS = ("coco_box_ap", "coco_mask_ap")


class Verdict(NamedTuple):
    passed: bool
    message: str


class Baseline(BaseModel):
    """One model's entry in a baseline file."""

    val_split: str  # a fingerprint of its images and labels
    metrics: dict[str, float]  # that a runner with an empty store reaches
    with_history: dict[str, float] | None = None  # that the store reached, where its past shaped the model


def baseline_figures(metrics: pd.DataFrame) -> dict[str, float]:
    values = {name: look_up(metrics[metrics.split == "val"], name) for name in _BASELINE_METRICS}
    return {name: round(value, 6) for name, value in values.items() if value is not None}


def read_baselines(path: Path) -> dict[str, Baseline]:
    """A baseline file's entries, by `dataset/model`."""
    return parse(dict[str, Baseline], read_json(str(path)), str(path))


def check_floors(floors: Iterable[Floor], metrics: pd.DataFrame) -> list[Verdict]:
    return [_check_floor(floor, metrics) for floor in floors]


def check_gate(
    gate: Gate, key: str, metrics: pd.DataFrame, val_split: str, *, with_history: bool = False
) -> list[Verdict]:
    """Every verdict on the model `key`, which is `dataset/model`.

    A model `with_history`, such as a warm start, is held to the baseline's figures for such a model.
    """
    verdicts = check_floors(gate.floors, metrics)
    if not gate.baseline:
        return verdicts
    renew = f"`detection-assets baseline {key.partition('/')[0]}` writes it"
    try:
        baseline = read_baselines(gate.baseline).get(key)
    except UserError as error:
        return [*verdicts, Verdict(False, f"The baseline {error} {renew}")]
    if not (baseline and baseline.metrics):
        return [*verdicts, Verdict(False, f"{gate.baseline} has no baseline for {key}; {renew}")]
    if baseline.val_split != val_split:
        message = f"the val split has changed since the baseline, so AP cannot be compared; {renew} anew"
        return [*verdicts, Verdict(False, message)]
    figures = baseline.with_history if with_history and baseline.with_history else baseline.metrics
    floors = [Floor(metric=name, min=round(max(0, value - gate.max_drop - 1e-6), 6)) for name, value in figures.items()]
    return verdicts + [
        Verdict(passed, f"{message} (the baseline less `max_drop`)")
        for passed, message in check_floors(floors, metrics)
    ]


def _check_floor(floor: Floor, metrics: pd.DataFrame) -> Verdict:
    name = f"{floor.split} {floor.metric}"
    if floor.class_name:
        name += f" of {floor.class_name}"
    if floor.iou:
        name += f" at IoU {floor.iou:g}"
    value = look_up(metrics[metrics.split == floor.split], floor.metric, floor.class_name, floor.iou)
    if value is None:
        return Verdict(False, f"{name} was not measured, so it cannot meet its floor of {floor.min:g}")
    passed = value >= floor.min
    return Verdict(passed, f"{name} is {value:.3f}, {'meeting' if passed else 'under'} its floor of {floor.min:.3g}")
