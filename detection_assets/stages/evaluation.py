"""A model's detections on images that it has not seen, and its metrics."""

import statistics
import time
from dataclasses import dataclass

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import Scoring, look_up
from detection_assets.evaluation.thresholds import choose_thresholds
from detection_assets.inference.predictor import Predictor
from detection_assets.release.model import TrainedModel
from detection_assets.stages.subsets import Subset, labels_fingerprint
from detection_assets.store import tables
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace

JUDGED_SPLITS = ("val", "test")


class PredictionFacts(Facts):
    images: int
    val_images: int
    detections: int
    latency_ms: float


@dataclass(frozen=True)
class Predict(Stage[PredictionFacts]):
    """Every detection, in those of the images whose picture and group the model has never trained on."""

    revision = 2

    model: TrainedModel
    subsets: list[Subset]

    def run(self, work: Workspace) -> PredictionFacts:
        trained_on = self.model.trained_on()
        images = pd.concat([subset.load().unseen(trained_on).images for subset in self.subsets], ignore_index=True)
        detections = pd.DataFrame()
        latency_ms = 0.0
        if len(images):
            with self.model.predictor(work.placement.device) as predictor:
                detections = predictor.predict_listed(images, min_score=0).merge(images[["image_id", "split"]])
                latency_ms = median_latency_ms(predictor, images, min_score=0)
        tables.write_table(work.folder / "predictions.parquet", detections, tables.PREDICTIONS)
        tables.write_table(work.folder / "images.parquet", images, tables.ASSIGNMENTS)
        return PredictionFacts(
            images=len(images),
            val_images=(images.split == "val").sum(),
            detections=len(detections),
            latency_ms=latency_ms,
        )


@dataclass(frozen=True)
class Predictions:
    artifact: Artifact[PredictionFacts]
    model: TrainedModel  # that made them

    def identity(self) -> str:
        return self.artifact.identity()

    def table(self) -> pd.DataFrame:
        return self.artifact.table("predictions")

    def covered(self, dataset: Dataset) -> Dataset:
        """The part of a dataset that was predicted."""
        return dataset.of_images(dataset.images.merge(self.artifact.table("images"), on=tables.ASSIGNMENTS.names))

    def eval_set(self, dataset: Dataset) -> EvalSet:
        card = self.model.card
        return EvalSet(
            self.covered(dataset), self.table(), masks=card.masks, classes_with_attributes=card.classes_with_attributes
        )


class MetricFacts(Facts):
    model: str  # its version
    score_thresholds: dict[str, float]
    precision_target: float | None = None
    detection_cap: int
    val_split: str  # for the baseline file


@dataclass(frozen=True)
class Score(Stage[MetricFacts]):
    revision = 2

    predictions: Predictions
    val: Subset
    test: Subset
    iou_thresholds: list[float]
    precision_target: float | None = None
    given_thresholds: dict[str, float] | None = None

    def run(self, work: Workspace) -> MetricFacts:
        val = self.val.load()
        val_scoring = Scoring(self.predictions.eval_set(val))
        thresholds = choose_thresholds(val_scoring.matches("box"), self.precision_target) | (
            self.given_thresholds or {}
        )
        val_scoring.score_thresholds = thresholds
        scorings = {"val": val_scoring}
        if len((test := self.predictions.eval_set(self.test.load())).images):
            scorings["test"] = Scoring(test, thresholds)
        metrics = [scoring.table(self.iou_thresholds).assign(split=split) for split, scoring in scorings.items()]
        tables.write_table(work.folder / "metrics.parquet", pd.concat(metrics), tables.METRICS)
        tables.write_table(work.folder / "source_metrics.parquet", self._by_source(scorings), tables.SOURCE_METRICS)
        return MetricFacts(
            model=self.predictions.model.version,
            score_thresholds=thresholds,
            precision_target=self.precision_target,
            detection_cap=max(scoring.eval_set.cap for scoring in scorings.values()),
            val_split=labels_fingerprint(val),
        )

    def _by_source(self, scorings: dict[str, Scoring]) -> pd.DataFrame:
        parts = [
            (split, source, Scoring(part, scoring.score_thresholds))
            for split, scoring in scorings.items()
            for source, part in scoring.eval_set.by_source(fewest=1).items()
        ]
        if len({source for _, source, _ in parts}) < 2:
            return pd.DataFrame()
        return pd.concat(
            part.table(self.iou_thresholds).assign(split=split, source=source) for split, source, part in parts
        )


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics, with all that they were made from."""

    artifact: Artifact[MetricFacts]
    predictions: Predictions
    val: Subset
    test: Subset

    def identity(self) -> str:
        return self.artifact.identity()

    @property
    def model(self) -> TrainedModel:
        return self.predictions.model

    def table(self) -> pd.DataFrame:
        return self.artifact.table("metrics")

    @property
    def val_ap(self) -> float:
        return look_up(self.table().query("split == 'val'"), "coco_box_ap") or 0


def median_latency_ms(predictor: Predictor, images: pd.DataFrame, *, min_score: float | None) -> float:
    """The median time from one image's file to its detections."""
    times = []
    for row in range(min(len(images), 5)):
        started = time.perf_counter()
        predictor.predict_listed(images[row : row + 1], min_score=min_score)
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)
