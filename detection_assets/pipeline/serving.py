"""Finding the model that a command asks for. Nothing is trained or measured here."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detection_assets.errors import DamagedError, UserError
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.release.model import TrainedModel
from detection_assets.settings.card import Calibration, read_card
from detection_assets.stages.evaluation import MetricFacts
from detection_assets.stages.export import ExportFacts
from detection_assets.state.class_ids import ClassIds
from detection_assets.state.registry import Registry
from detection_assets.store.stage import Artifact


class Served(NamedTuple):
    model: str
    folder: Path
    calibration: Calibration


def served(dataset: DatasetPipeline, model: str | None = None) -> Served:
    """The champion, or the version of a named model that was last measured."""
    dataset.find_former_self()
    if model is None:
        registry = Registry(dataset.state)
        if not (champion := registry.champion()):
            raise UserError(
                f"{dataset.name} has no champion. "
                f"Materialise '*{dataset.name}/champion', or name a model with `--model`."
            )
        bundle = registry.open(champion)
        return Served(champion.model, bundle.folder, bundle.calibration)

    pipeline = ModelPipeline(dataset, model)
    metrics, measured = last_measured(pipeline)
    folder = measured.folder
    if pipeline.was_built("export"):
        with suppress(DamagedError):
            export = dataset.cache.current(f"{model}/export", ExportFacts)
            if export.facts.verified and export.facts.model == measured.version:
                folder = export.folder
    calibration = read_card(folder).calibration.model_copy(update={"score_thresholds": metrics.facts.score_thresholds})
    if ids := dataset.state.read(ClassIds.FILE, ClassIds):
        calibration = calibration.model_copy(update={"class_ids": ids.classes, "attribute_ids": ids.attributes})
    return Served(model, folder, calibration)


def last_measured(pipeline: ModelPipeline) -> tuple[Artifact[MetricFacts], TrainedModel]:
    """A model's current metrics, and the version that they are of. A later one may not have been measured yet."""
    cache = pipeline.dataset.cache
    metrics = cache.current(f"{pipeline.name}/metrics", MetricFacts)
    for model in map(TrainedModel.of, cache.intact_artifacts(f"{pipeline.name}/model")):
        if model.version == metrics.facts.model:
            return metrics, model
    raise DamagedError(f"The weights of {pipeline.key} are missing or damaged. Materialise '*{pipeline.key}/metrics'.")
