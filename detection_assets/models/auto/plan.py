"""From a survey to a model's settings, with the reason for each decision. The manual says how the rules were chosen."""

import math
from typing import Any, NamedTuple

from detection_assets.models.auto import starts
from detection_assets.models.auto.grid_plan import GridPlanner
from detection_assets.models.auto.parts import SMALL_BATCH, Part, budget, input_size, part
from detection_assets.models.auto.settings import AutoSettings
from detection_assets.models.auto.survey import Survey, TrainStatistics
from detection_assets.models.grid.settings import GridSettings
from detection_assets.models.huggingface.settings import HuggingFaceSettings
from detection_assets.settings.choice import Decision
from detection_assets.settings.models import ModelSettings
from detection_assets.store.stage import keyed_fields

FAMILIAR_AP = 0.3  # of the untrained detector
FITTING_IOU = 0.8  # of the segmenter's masks

_FULL_FINE_TUNING_IMAGES = 1000  # from here on, and on a GPU, the detector's trunk learns too
_MOST_DETECTOR_EPOCHS = 50
_SEGMENTER_OBJECT_SIDE = 64  # that a small object should have, in the segmenter's pixels


class Plan(NamedTuple):
    settings: ModelSettings
    decisions: list[Decision]


def plan(asked: AutoSettings, survey: Survey) -> Plan:
    """`asked` is sized. Each value that it gives wins over the plan's."""
    masks = _masks(asked, survey) if asked.masks and survey.statistics.masks else None
    obstacle = _why_not_the_detector(asked, survey, own_masks=bool(masks and not masks.values))
    kind: type[ModelSettings] = GridSettings if obstacle else HuggingFaceSettings
    parts = GridPlanner(asked, survey).parts(obstacle) if obstacle else _detector(asked, survey)
    parts += [masks] if masks else []
    parts += _tta(asked, _values(parts))
    given = {name: value for name, value in keyed_fields(asked).items() if name != "plan_for"}
    return Plan(kind(**_values(parts) | given), [each.decision for each in parts])


def _values(parts: list[Part]) -> dict[str, Any]:
    return {name: value for each in parts for name, value in each.values.items()}


def _tta(asked: AutoSettings, chosen: dict[str, Any]) -> list[Part]:
    is_light = chosen.get("size") == "small" and "segmenter" not in chosen and not asked.tile
    if not (is_light and {"flip", "zoom"} & set(asked.augment)):
        return []
    reason = "So light a network can afford up to four passes over each image."
    return [part("Prediction", "fused over flips and scales, unless `tta` is false", reason, tta=True)]


def _crowding(statistics: TrainStatistics) -> str:
    return f"Its fuller images hold {statistics.crowded_image} objects"


def _masks(asked: AutoSettings, survey: Survey) -> Part:
    iou = survey.probe.segmenter_iou
    if iou is None:
        return part("Masks", "a head of its own", f"{_crowding(survey.statistics)}, too many for SAM 2.")
    found = f"Given the labels' boxes, SAM 2's masks have an IoU of {iou:.2f} with theirs"
    if iou < FITTING_IOU:
        return part("Masks", "a head of its own", f"{found}, under the {FITTING_IOU} that it needs.")
    statistics = survey.statistics
    fine = statistics.small_object * 512 < _SEGMENTER_OBJECT_SIDE and statistics.photo_size > 512 and not asked.tile
    size = 1024 if fine else 512
    reason = f"{found}." + (" Small objects call for its full size." if fine else "")
    return part("Masks", f"SAM 2 at {size} px", reason, segmenter=starts.SEGMENTER, segmenter_size=size)


def _why_not_the_detector(asked: AutoSettings, survey: Survey, *, own_masks: bool) -> str | None:
    ap = survey.probe.detector_ap
    if ap is None:
        return f"{_crowding(survey.statistics)}, too many for a COCO-pretrained DETR."
    if ap < FAMILIAR_AP:
        return f"A COCO-pretrained DETR has AP {ap:.2f} on a sample of train, under the {FAMILIAR_AP} that it needs."
    if asked.tile:
        return "A COCO-pretrained DETR is too slow for tiles."
    return "A COCO-pretrained DETR has no mask head of its own." if own_masks else None


def _detector(asked: AutoSettings, survey: Survey) -> list[Part]:
    statistics = survey.statistics
    whole = asked.plan_for == "gpu" and statistics.images >= _FULL_FINE_TUNING_IMAGES
    epochs = 12 if whole else min(max(round(math.sqrt(5000 / statistics.images)), 1), 10)
    start = part(
        "Start",
        f"a COCO-pretrained DETR, of which {'all' if whole else 'the decoder'} learns",
        f"Untrained, it already has AP {survey.probe.detector_ap:.2f} on a sample of train.",
        checkpoint=starts.DETECTOR,
        fine_tune="all" if whole else "decoder",
        batch_size=None if whole else SMALL_BATCH,
    )
    size = input_size(asked, statistics, starts.detector_size(statistics))
    return [start, size, budget(asked, statistics, epochs, _MOST_DETECTOR_EPOCHS)]
