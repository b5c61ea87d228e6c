"""The quality gate: floors, and a committed baseline that AP may not fall far below."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from pydantic import BaseModel

from detection_assets.datasets.text import read_json
from detection_assets.errors import UserError
from detection_assets.evaluation.scoring import look_up
from detection_assets.settings.base import parse
from detection_assets.settings.project import Floor, Gate

_BASELINE_METRICS = ("coco_box_ap", "coco_mask_ap")


class Verdict(NamedTuple):
    passed: bool
    message: str


class Baseline(BaseModel):
    """One model's entry in a baseline file."""

    val_split: str  # a fingerprint of its images and labels
    metrics: dict[str, float]

    @classmethod
    def of(cls, metrics: pd.DataFrame, val_split: str) -> "Baseline":
        values = {name: look_up(metrics[metrics.split == "val"], name) for name in _BASELINE_METRICS}
        return cls(
            val_split=val_split, metrics={name: round(value, 6) for name, value in values.items() if value is not None}
        )


def read_baselines(path: Path) -> dict[str, Baseline]:
    """A baseline file's entries, by `dataset/model`."""
    return parse(dict[str, Baseline], read_json(str(path)), str(path))


def check_floors(floors: Iterable[Floor], metrics: pd.DataFrame) -> list[Verdict]:
    verdicts = []
    for floor in floors:
        value = look_up(metrics[metrics.split == floor.split], floor.metric, floor.class_name, floor.iou)
        name = f"{floor.split} {floor.metric}"
        name += (f" of {floor.class_name}" if floor.class_name else "") + (
            f" at IoU {floor.iou:g}" if floor.iou else ""
        )
        if value is None:
            verdicts.append(Verdict(False, f"{name} was not measured, so it cannot meet its floor of {floor.min:g}"))
        else:
            passed = value >= floor.min
            verdicts.append(
                Verdict(passed, f"{name} is {value:.3f}, {'meeting' if passed else 'under'} its floor of {floor.min:g}")
            )
    return verdicts


def check_gate(gate: Gate, key: str, metrics: pd.DataFrame, val_split: str) -> list[Verdict]:
    """Every verdict on the model `key`, which is `dataset/model`."""
    verdicts = check_floors(gate.floors, metrics)
    if not gate.baseline:
        return verdicts
    renew = f"`detection-assets baseline {key.partition('/')[0]}` writes it"
    try:
        baselines: Mapping[str, Baseline] = read_baselines(gate.baseline)
    except UserError as error:
        return [*verdicts, Verdict(False, f"The baseline {error} {renew}")]
    if key not in baselines or not baselines[key].metrics:
        return [*verdicts, Verdict(False, f"{gate.baseline} has no baseline for {key}; {renew}")]
    if baselines[key].val_split != val_split:
        return [
            *verdicts,
            Verdict(False, f"the val split has changed since the baseline, so AP cannot be compared; {renew} anew"),
        ]
    floors = [
        Floor(metric=name, min=round(max(0, value - gate.max_drop - 1e-6), 6))
        for name, value in baselines[key].metrics.items()
    ]
    return verdicts + [
        Verdict(passed, f"{message} (the baseline less `max_drop`)")
        for passed, message in check_floors(floors, metrics)
    ]
