"""The figures that a CI runner, which has an empty store and no GPU, will be held to."""

import logging
import tempfile
from pathlib import Path

from detection_assets.evaluation.gate import Baseline, baseline_figures
from detection_assets.models.ensemble import EnsembleSettings
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.serving import last_measured
from detection_assets.store.atomic import DRAFT_PREFIX
from detection_assets.store.root import Store

logger = logging.getLogger(__name__)


def measure_baselines(dataset: DatasetPipeline) -> dict[str, Baseline]:
    """An entry for each gated model, by `dataset/model`. One that the store's past has shaped is trained afresh."""
    baselines = {}
    with (
        dataset.state.locked("run"),
        tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=dataset.store.root) as scratch,
    ):
        for name in dataset.settings.gate.models or dataset.settings.models:
            pipeline = ModelPipeline(dataset, name)
            metrics, model = last_measured(pipeline)
            figures = baseline_figures(metrics.table("metrics"))
            baseline = Baseline(val_split=metrics.facts.val_split, metrics=figures)
            if pipeline.has_history(model):
                logger.info(f"A CI runner would train another {pipeline.key}, so that one is measured too")
                fresh = _from_scratch(_on_empty_store(dataset, Path(scratch)), name)
                baseline = Baseline(val_split=metrics.facts.val_split, metrics=fresh, with_history=figures)
            baselines[pipeline.key] = baseline
    return baselines


def _on_empty_store(dataset: DatasetPipeline, folder: Path) -> DatasetPipeline:
    """With today's splits pinned, as the committed `splits:` file pins them on a runner."""
    images = dataset.splits().splits.table("images", ["image_id", "split", "content_hash"])
    images.dropna().to_csv(folder / "splits.csv", index=False)
    settings = dataset.settings.model_copy(update={"splits": folder / "splits.csv"})
    return DatasetPipeline(dataset.project.with_dataset(dataset.name, settings), dataset.name, Store(folder / "store"))


def _from_scratch(dataset: DatasetPipeline, name: str) -> dict[str, float]:
    pipeline = ModelPipeline(dataset, name)
    members = pipeline.settings.members if isinstance(pipeline.settings, EnsembleSettings) else []
    for network in members or [name]:
        ModelPipeline(dataset, network).model(dataset.settings.networks[network].sized(gpu=False))
    if members:
        pipeline.model()
    return baseline_figures(pipeline.metrics().table())
