"""From a survey to a model's settings, with the reason for each decision. The manual says how the rules were chosen."""

import math
from typing import Any, NamedTuple

from detection_assets.datasets.profile import image_size_for
from detection_assets.geometry.boxes import round_up
from detection_assets.models.auto import starts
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
_SMALL_BATCH = 4
_SMALL_BATCH_IMAGES = 200
_SEGMENTER_OBJECT_SIDE = 64
_ENCODER_OBJECT_SIDE = 48
_ENCODING_SHARE = 0.4  # of `minutes`, at most
_CACHED_PIXELS = 380e6  # of train, whose features fit in the cache beside val's
_CPU_PIXELS = 2.7e9  # that a training sees
_GPU_PIXELS = 3e10


class Plan(NamedTuple):
    settings: ModelSettings
    decisions: list[Decision]


class _Part(NamedTuple):
    """Some of the settings, and why."""

    values: dict[str, Any]
    decision: Decision


def plan(asked: AutoSettings, survey: Survey) -> Plan:
    """`asked` is sized. Each value that it gives wins over the plan's."""
    masks = _masks(asked, survey) if asked.masks and survey.statistics.masks else None
    obstacle = _why_not_the_detector(asked, survey, own_masks=bool(masks and not masks.values))
    kind: type[ModelSettings] = GridSettings if obstacle else HuggingFaceSettings
    parts = _grid(asked, survey, obstacle) if obstacle else _detector(asked, survey)
    parts += [masks] if masks else []
    values = {name: value for part in parts for name, value in part.values.items()}
    given = {name: value for name, value in keyed_fields(asked).items() if name != "plan_for"}
    return Plan(kind(**values | given), [part.decision for part in parts])


def _part(subject: str, choice: str, reason: str, **values: Any) -> _Part:
    return _Part(values, Decision(subject=subject, choice=choice, reason=reason))


def _crowding(statistics: TrainStatistics) -> str:
    return f"Its fuller images hold {statistics.crowded_image} objects"


def _masks(asked: AutoSettings, survey: Survey) -> _Part:
    iou = survey.probe.segmenter_iou
    if iou is None:
        return _part("Masks", "a head of its own", f"{_crowding(survey.statistics)}, too many for SAM 2.")
    found = f"Given the labels' boxes, SAM 2's masks have an IoU of {iou:.2f} with theirs"
    if iou < FITTING_IOU:
        return _part("Masks", "a head of its own", f"{found}, under the {FITTING_IOU} that it needs.")
    statistics = survey.statistics
    fine = statistics.small_object * 512 < _SEGMENTER_OBJECT_SIDE and statistics.photo_size > 512 and not asked.tile
    size = 1024 if fine else 512
    reason = f"{found}." + (" Small objects call for its full size." if fine else "")
    return _part("Masks", f"SAM 2 at {size} px", reason, segmenter=starts.SEGMENTER, segmenter_size=size)


def _why_not_the_detector(asked: AutoSettings, survey: Survey, *, own_masks: bool) -> str | None:
    ap = survey.probe.detector_ap
    if ap is None:
        return f"{_crowding(survey.statistics)}, too many for a COCO-pretrained DETR."
    if ap < FAMILIAR_AP:
        return f"A COCO-pretrained DETR has AP {ap:.2f} on a sample of train, under the {FAMILIAR_AP} that it needs."
    if asked.tile:
        return "A COCO-pretrained DETR is too slow for tiles."
    return "A COCO-pretrained DETR has no mask head of its own." if own_masks else None


def _detector(asked: AutoSettings, survey: Survey) -> list[_Part]:
    statistics = survey.statistics
    whole = asked.plan_for == "gpu" and statistics.images >= _FULL_FINE_TUNING_IMAGES
    epochs = 12 if whole else min(max(round(math.sqrt(5000 / statistics.images)), 1), 10)
    start = _part(
        "Start",
        f"a COCO-pretrained DETR, of which {'all' if whole else 'the decoder'} learns",
        f"Untrained, it already has AP {survey.probe.detector_ap:.2f} on a sample of train.",
        checkpoint=starts.DETECTOR,
        fine_tune="all" if whole else "decoder",
        batch_size=None if whole else _SMALL_BATCH,
    )
    return [start, _size(asked, statistics, starts.detector_size(statistics)), _budget(asked, statistics, epochs)]


def _grid(asked: AutoSettings, survey: Survey, obstacle: str) -> list[_Part]:
    statistics = survey.statistics
    sizes = [asked.fixed_image_size] if asked.fixed_image_size else _encoder_sizes(asked, statistics)
    size = next((size for size in sizes if _affords_encoder(asked, survey, size)), None)
    if size:
        start = _part("Start", "grid on a frozen DINOv2 encoder", obstacle, size="medium")
    else:
        size = asked.fixed_image_size or image_size_for(statistics.small_object, statistics.photo_size)
        reason = f"{obstacle} A frozen encoder would take a CPU too long on these images."
        start = _part("Start", "grid on an ImageNet backbone", reason, size="small")
    if statistics.images < _SMALL_BATCH_IMAGES:
        start.values["batch_size"] = _SMALL_BATCH
    pixels = _GPU_PIXELS if asked.plan_for == "gpu" else _CPU_PIXELS
    epochs = min(max(round(pixels / _pixels(statistics, size)), 12), 100)
    return [start, _size(asked, statistics, size), _budget(asked, statistics, epochs)]


def _encoder_sizes(asked: AutoSettings, statistics: TrainStatistics) -> range:
    """Those worth having, the best first."""
    largest = 1024 if asked.plan_for == "gpu" or asked.minutes else 640
    best = min(max(_ENCODER_OBJECT_SIDE / statistics.small_object, 448), largest, 2 * statistics.photo_size)
    least = min(best, image_size_for(statistics.small_object, statistics.photo_size), 416)
    return range(round_up(best, 32), round_up(least, 32) - 1, -32)


def _affords_encoder(asked: AutoSettings, survey: Survey, size: int) -> bool:
    if asked.plan_for == "gpu":
        return True
    statistics = survey.statistics
    if asked.tile or _pixels(statistics, size) > _CACHED_PIXELS:
        return False
    tokens = (size / 16) ** 2 * statistics.aspect
    core_seconds = statistics.images * (tokens / 1800 + (tokens / 2000) ** 2)  # its layers, and its attention
    return not asked.minutes or core_seconds / survey.cpu_power <= _ENCODING_SHARE * 60 * asked.minutes


def _pixels(statistics: TrainStatistics, size: int) -> float:
    """Of one epoch."""
    return statistics.images * size**2 * statistics.aspect


def _size(asked: AutoSettings, statistics: TrainStatistics, size: int) -> _Part:
    if asked.fixed_image_size:
        return _part("Input size", f"{asked.fixed_image_size} px", "It was given.")
    reason = f"A small object is then {statistics.small_object * size:.0f} px across."
    return _part("Input size", f"{size} px", reason, image_size=size)


def _budget(asked: AutoSettings, statistics: TrainStatistics, epochs: int) -> _Part:
    if asked.minutes or asked.epochs:
        return _part("Budget", f"{asked.epochs} epochs" if asked.epochs else f"{asked.minutes:g} min", "It was given.")
    reason = f"That suits {statistics.images:,} training images on a {asked.plan_for.upper()}."
    return _part("Budget", f"{epochs} epochs", reason, epochs=epochs)
