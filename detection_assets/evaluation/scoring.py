"""Every protocol that applies to an evaluation set, as rows of the `metrics` table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import pandas as pd

from detection_assets.errors import UserError
from detection_assets.evaluation import attributes, bootstrap, coco, kaggle, thresholds, voc
from detection_assets.evaluation.eval_set import EvalSet, Shape
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.metric_rows import MetricRow
from detection_assets.geometry.boxes import COCO_IOUS

RESAMPLES = 200

_OPERATING = ("score_threshold", "precision", "recall")
_SIZES = ("_small", "_medium", "_large")
_COCO = ("ap", "ap_low", "ap_high", "ar", "ar_1", "ar_10", *(name + size for name in ("ap", "ar") for size in _SIZES))
_METRICS = {f"coco_{shape}_{name}" for shape in ("box", "mask") for name in _COCO}
_METRICS |= {*voc.METRICS, "kaggle_score", "kaggle_f2", "attribute_ap", "attribute_f1", *_OPERATING}


class Scoring:
    """An evaluation set with its COCO evaluations and matches, each made once, when first asked for."""

    def __init__(self, eval_set: EvalSet, score_thresholds: Mapping[str, float] | None = None) -> None:
        self.eval_set = eval_set
        self.score_thresholds = score_thresholds
        self.evaluation = cache(lambda shape: coco.evaluate(eval_set, shape))
        self.matches = cache(lambda shape: match(eval_set, shape))

    def table(
        self, ious: Sequence[float] = COCO_IOUS, only: Collection[str] = (), *, coco_ious: Sequence[float] = COCO_IOUS
    ) -> pd.DataFrame:
        """`metric`, `class_name`, `iou` and `value`, for every metric or `only` some. `ious` are VOC's."""
        if unknown := [name for name in only if name not in _METRICS]:
            raise UserError(
                f"There is no metric {unknown[0]!r}. The main ones are coco_box_ap, coco_mask_ap, "
                f"{', '.join(voc.METRICS)}, kaggle_score, attribute_ap and attribute_f1."
            )
        rows = [row for row in self._metric_rows(ious, coco_ious, only) if not only or row.metric in only]
        table = pd.DataFrame(rows, columns=MetricRow._fields)
        return table.astype({"metric": str, "class_name": str, "iou": float, "value": float})

    def _metric_rows(
        self, ious: Sequence[float], coco_ious: Sequence[float], only: Collection[str]
    ) -> Iterator[MetricRow]:
        def requested(*prefixes: str) -> bool:
            return not only or any(name.startswith(prefixes) for name in only)

        eval_set = self.eval_set
        if eval_set.ignored.all():  # nothing to find, so nothing is measured
            return
        standard_ious = tuple(coco_ious) == COCO_IOUS
        for shape in eval_set.shapes:
            if requested(f"coco_{shape}_"):
                evaluation = self.evaluation(shape) if standard_ious else coco.evaluate(eval_set, shape, coco_ious)
                yield from coco.figures(eval_set, evaluation, shape, coco_ious)
            if standard_ious and requested(f"coco_{shape}_ap_low", f"coco_{shape}_ap_high"):
                yield from self._intervals(shape)
        if requested("coco_mask_") and (masked := eval_set.masked_part()):
            asked = [name for name in only or _METRICS if name.startswith("coco_mask_")]
            yield from Scoring(masked)._metric_rows(ious, coco_ious, asked)
        if requested(*voc.METRICS):
            yield from voc.figures(eval_set, ious)
        if self.score_thresholds and requested(*_OPERATING):
            yield from thresholds.figures(thresholds.operating_points(self.matches("box"), self.score_thresholds))
        if "mask" in eval_set.shapes and requested("kaggle_"):
            yield from kaggle.figures(eval_set, self.reported())
        if requested("attribute_") and eval_set.classes_with_attributes:
            yield from attributes.ap_figures(eval_set, eval_set.shapes[-1], eval_set.classes_with_attributes)
            yield from attributes.f1_figures(self.matches("box"))

    def reported(self) -> np.ndarray:
        """The detections at or above their class's threshold; all of them where there are no thresholds."""
        if self.score_thresholds:
            return thresholds.above(self.eval_set.detections, self.score_thresholds)
        return np.ones(len(self.eval_set.detections), bool)

    def _intervals(self, shape: Shape) -> Iterator[MetricRow]:
        num_groups = bootstrap.groups_of(self.eval_set.images).max() + 1
        if num_groups < bootstrap.FEWEST_GROUPS:
            return
        aps = bootstrap.resampled_aps(self.matches(shape), RESAMPLES)
        for name, values in [(None, bootstrap.class_mean(aps)), *zip(self.eval_set.classes, aps.T, strict=True)]:
            if not np.isnan(values[0]):
                for end, value in zip(("low", "high"), bootstrap.interval(values), strict=True):
                    yield MetricRow(f"coco_{shape}_ap_{end}", name, None, min(max(value, 0), 1))


def look_up(
    metrics: pd.DataFrame, metric: str, class_name: str | None = None, iou: float | None = None
) -> float | None:
    """One value of one split's table, or None if it was not measured."""
    rows = metrics[metrics.metric == metric]
    rows = rows[rows.class_name.isna() if class_name is None else rows.class_name == class_name]
    rows = rows[rows.iou.isna() if iou is None else np.isclose(rows.iou, iou)]
    return float(rows.value.iloc[0]) if len(rows) else None
