"""The survey from which a model of `kind: auto` chooses. It is state, so that a retraining keeps the choice."""

import logging

from detection_assets.models.auto.survey import Survey
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.stages.subsets import Subset
from detection_assets.stages.survey import MeasureTrain, ProbeStarts

logger = logging.getLogger(__name__)


def survey_for(dataset: DatasetPipeline, model: str, train: Subset, *, afresh: bool = False) -> Survey:
    """The one that the model last chose from, unless train has changed a lot."""
    name = f"trainings/{model}/survey.json"
    statistics = dataset.cache.build("_statistics", MeasureTrain(train)).facts
    kept = None if afresh else dataset.state.read(name, Survey)
    if kept and kept.statistics.resembles(statistics):
        return kept
    if kept:
        logger.info(f"The training data has changed a lot, so {model} chooses again")
    probe = dataset.cache.build("_probe", ProbeStarts(train)).facts
    survey = Survey(data_version=train.identity(), statistics=statistics, probe=probe, cpu_power=_cpu_power())
    dataset.state.write(name, survey)
    return survey


def _cpu_power() -> float:
    from detection_assets.training import probe

    return probe.cpu_power()
