"""A model's steps, from its targets to its export."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detection_assets.errors import DamagedError, UserError
from detection_assets.evaluation.diff import Diff
from detection_assets.evaluation.gate import Verdict, check_gate
from detection_assets.models.ensemble import EnsembleSettings
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.training import Training, uses_tta
from detection_assets.release.format_1 import is_format_1
from detection_assets.release.model import TrainedModel
from detection_assets.reports.context import version_page
from detection_assets.settings.card import Calibration, ModelCard
from detection_assets.settings.models import ModelSettings
from detection_assets.stages.diff import DiffVersions, Side
from detection_assets.stages.evaluation import JUDGED_SPLITS, Evaluation, Predict, Predictions, Score
from detection_assets.stages.export import Export, ExportFacts, TraceGraph
from detection_assets.stages.reports import PAGE_FILE, ReportFacts, Rival, WriteReport
from detection_assets.stages.training import AssembleEnsemble, Recipe, Targets, data_version
from detection_assets.state.history import History
from detection_assets.state.pictures import Pictures
from detection_assets.state.registry import Registry, Release
from detection_assets.state.snapshots import Snapshots
from detection_assets.store.atomic import copy_file, discard
from detection_assets.store.stage import Artifact, Facts, Placement, RankChannel
from detection_assets.training.cell_grid import CellGrid
from detection_assets.wording import listed

logger = logging.getLogger(__name__)

CHAMPION_PREDICTIONS = "champion/predictions"


@dataclass(frozen=True)
class ModelPipeline:
    dataset: DatasetPipeline
    name: str
    pinned: TrainedModel | None = None  # an earlier version, to measure and export beside the current one

    def __post_init__(self) -> None:
        models = self.dataset.settings.models
        if self.name not in models:
            raise UserError(f"{self.dataset.name} has no model {self.name!r}; its models are {', '.join(models)}.")

    @property
    def key(self) -> str:
        return f"{self.dataset.name}/{self.name}"

    @property
    def settings(self) -> ModelSettings | EnsembleSettings:
        return self.dataset.settings.models[self.name]

    @property
    def live_epochs(self) -> Path:
        """The table behind the `epochs` view, which grows during training."""
        return self.dataset.cache.home(f"{self.name}/model") / "epochs.parquet"

    def was_built(self, asset: str) -> bool:
        return self.dataset.cache.was_built(f"{self.name}/{asset}")

    def targets(self) -> Targets:
        return Training(self.dataset, self.name, self._network_settings, self.dataset.audited()).targets()

    def cell_grid(self) -> CellGrid | None:
        """The cell-grid targets, or None for a kind that has no grid."""
        return CellGrid.read(self.targets().artifact.folder)

    def model(
        self, settings: ModelSettings | None = None, *, force: bool = False, channel: RankChannel | None = None
    ) -> TrainedModel:
        """`settings` are a run's, in place of the project's. `force` trains again, from a cold start."""
        data = self.dataset.audited()
        if isinstance(self.settings, EnsembleSettings):
            members = {name: ModelPipeline(self.dataset, name).predictions() for name in self.settings.members}
            stage = AssembleEnsemble(members, data.subset("val", "labels"))
            discard(self.live_epochs)  # of a network that once had this name
            model = TrainedModel.of(self.dataset.cache.build(f"{self.name}/model", stage))
        else:
            settings = settings or self.settings
            placement = Placement(settings.device, settings.devices, channel, self.live_epochs)
            model = Training(self.dataset, self.name, settings, data).model(placement, force=force)
            copy_file(model.folder / "epochs.parquet", self.live_epochs)
        Snapshots(self.dataset.state).keep(model.version, data)
        return model

    def current_model(self) -> TrainedModel:
        """The model as it was last materialised, which a run's config may have shaped. A damaged one is made again."""
        try:
            return self.pinned or TrainedModel.of(self.dataset.cache.current(f"{self.name}/model", Facts))
        except DamagedError:
            logger.warning(f"{self.key}/model is damaged, so it is made again")
            return self.model()

    def predictions(self) -> Predictions:
        predictions = self.predict(self._asset("predictions"), self.current_model(), JUDGED_SPLITS)
        if not predictions.artifact.facts.val_images:
            raise UserError(
                f"{self.key} has trained on every image that is now in val. Materialise {self.key}/model again, "
                "or if it has a `start_from`, add photos that its bundle has not seen."
            )
        return predictions

    def predict(self, name: str, model: TrainedModel, splits: tuple[str, ...] = ("val",)) -> Predictions:
        """Any model's detections on this one's device, kept under the asset `name`."""
        data = self.dataset.splits()
        stage = Predict(model, [data.subset(split, "images") for split in splits])
        return Predictions(self.dataset.cache.build(name, stage, Placement(self.settings.device)), model)

    def metrics(self) -> Evaluation:
        predictions = self.predictions()
        data = self.dataset.splits()
        val = data.subset("val", "labels")
        test = data.subset("test", "labels")
        settings = self.dataset.settings
        if unknown := settings.score_thresholds.keys() - data.splits.facts.class_ids.keys():
            classes = listed(data.splits.facts.class_ids, 30)
            raise UserError(f"`score_thresholds` names {min(unknown)!r}, which is not a class. They are {classes}.")
        given = settings.score_thresholds or None
        stage = Score(predictions, val, test, settings.iou_thresholds, settings.precision_target, given)
        evaluation = Evaluation(self.dataset.cache.build(self._asset("metrics"), stage), predictions, val, test)
        History(self.dataset.state).add_metrics(self.name, evaluation)
        return evaluation

    def gate(self, evaluation: Evaluation) -> list[Verdict]:
        return check_gate(
            self.dataset.settings.gate_of(self.name),
            self.key,
            evaluation.table(),
            evaluation.artifact.facts.val_split,
            with_history=self.has_history(evaluation.model),
        )

    def has_history(self, model: TrainedModel) -> bool:
        """Whether a CI runner, with an empty store and no GPU, would train another model."""
        labels = self.dataset.masks().facts
        classes = [name for name in labels.class_ids if name in model.card.classes]
        attributes = [name for name in labels.attribute_ids if name in model.card.attributes]
        reordered = classes != model.card.classes or attributes != model.card.attributes
        kept_choice = any(each.provenance.choice and each.provenance.choice.kept for each in model.networks())
        return model.provenance.warm_started or reordered or kept_choice or self._has_gpu_preset(model)

    def report(self) -> tuple[Artifact[ReportFacts], Path, list[Verdict]]:
        """The report's artifact, its version's page under `reports`, and the gate's verdicts."""
        evaluation = self.metrics()
        verdicts = self.gate(evaluation)
        while True:
            lineage = Registry(self.dataset.state).lineage()
            stage = WriteReport(
                title=f"{self.dataset.name} / {self.name}",
                dataset=self.dataset.described(),
                evaluation=evaluation,
                verdicts=verdicts,
                overrides=self.overrides(evaluation.model),
                is_outdated=self._is_outdated(evaluation.model),
                rival=self._rival(evaluation, lineage),
            )
            artifact = self.dataset.cache.build(self._asset("report"), stage)
            latest = [] if self.pinned else [f"{self.name}.html"]
            own = version_page(self.name, evaluation.model.version)
            page = self.dataset.reports.publish(artifact.folder / PAGE_FILE, own, *latest)
            if Registry(self.dataset.state).lineage() == lineage:  # a step beside this one may have promoted a model
                return artifact, page, verdicts

    def export(self) -> Artifact[ExportFacts]:
        evaluation = self.metrics()
        model = evaluation.model
        facts = evaluation.artifact.facts
        calibration = calibration_of(self.dataset, model, facts.score_thresholds, facts.precision_target)
        return build_export(self.dataset, self._asset("export"), self.name, model, calibration)

    def require_current(self) -> None:
        """On a read-only store: raise `Outdated` if `model` has work to do."""
        if isinstance(self.settings, EnsembleSettings):
            self.model()
        else:
            Training(self.dataset, self.name, self.settings, self.dataset.audited()).require_current()

    def overrides(self, model: TrainedModel) -> dict[str, Any]:
        """The settings in which a model differs from the project file, other than by a search."""
        return min(self._differences(model, gpu=False), self._differences(model, gpu=True), key=len)

    def _asset(self, stage: str) -> str:
        return f"{'_requested' if self.pinned else self.name}/{stage}"

    @property
    def _network_settings(self) -> ModelSettings:
        if isinstance(self.settings, EnsembleSettings):
            raise UserError(f"{self.key} is an ensemble, so it has no targets.")
        return self.settings

    def _is_outdated(self, model: TrainedModel) -> bool:
        """Whether train or val has changed since it was trained."""
        data = self.dataset.splits()
        today = data_version(self.dataset.train_subset(data), data.subset("val", "anonymous"))
        return model.provenance.data_version != today and not is_format_1(model.folder)

    def _has_gpu_preset(self, model: TrainedModel) -> bool:
        if isinstance(self.settings, EnsembleSettings):
            members = zip(model.provenance.members, model.networks(), strict=False)
            return any(
                ModelPipeline(self.dataset, name)._has_gpu_preset(member)
                for name, member in members
                if name in self.dataset.settings.networks
            )
        return len(self._differences(model, gpu=True)) < len(self._differences(model, gpu=False))

    def _differences(self, model: TrainedModel, *, gpu: bool) -> dict[str, Any]:
        if not (isinstance(self.settings, ModelSettings) and isinstance(model.card, ModelCard)):
            return {}
        asked = Recipe.of(self.settings.for_training().sized(gpu=gpu)).values()
        asked["tta"] = uses_tta(self.settings, model)
        used = asked | model.provenance.asked | {"tta": bool(model.card.tta)}
        searched = {"search", *(model.provenance.search.winner if model.provenance.search else ())}
        return {name: used[name] for name in asked if name not in searched and used[name] != asked[name]}

    def _rival(self, evaluation: Evaluation, lineage: list[Release]) -> Rival | None:
        """The champion; or if this model is the champion, the one that it replaced."""
        model = evaluation.model
        registry = Registry(self.dataset.state)
        others = [release for release in lineage if release.version != model.version]
        if not others:
            return None
        rival = others[-1]
        title = f"{rival.model} {rival.version}"
        theirs = None
        with suppress(DamagedError):
            theirs = self.predict(CHAMPION_PREDICTIONS, registry.open(rival).model)
        snapshots = Snapshots(self.dataset.state)
        old = Side(snapshots.files(rival.version), theirs)
        new = Side(snapshots.files(model.version), evaluation.predictions)
        return Rival(title, build_diff(self.dataset, self._asset("diff"), old, new), is_damaged=not theirs)


def build_diff(dataset: DatasetPipeline, asset: str, old: Side, new: Side) -> Artifact[Diff]:
    val = dataset.splits().subset("val", "labels")
    return dataset.cache.build(asset, DiffVersions(old, new, val, Pictures(dataset.state).snapshot()))


def build_export(
    dataset: DatasetPipeline, asset: str, name: str, model: TrainedModel, calibration: Calibration
) -> Artifact[ExportFacts]:
    """The bundle of a version of the model `name`, kept under `asset`."""
    graphs = []
    for member, network in zip(list(model.provenance.members) or [name], model.networks(), strict=True):
        assert isinstance(network.card, ModelCard)
        graphs.append(dataset.cache.build(f"{member}/graph", TraceGraph.of(network.card)))
    val = dataset.splits().subset("val", "anonymous")
    return dataset.cache.build(asset, Export(model, calibration, graphs, val))


def calibration_of(
    dataset: DatasetPipeline, model: TrainedModel, thresholds: dict[str, float], precision_target: float | None
) -> Calibration:
    """These thresholds, with today's ids for the model's classes and attributes."""
    given = dataset.settings.score_thresholds
    ids = dataset.class_ids(model.card.classes, model.card.attributes)
    return Calibration(
        score_thresholds={name: (thresholds | given).get(name, 0.5) for name in model.card.classes},
        precision_target=precision_target,
        given_thresholds={name: value for name, value in given.items() if name in model.card.classes},
        class_ids=ids.classes,
        attribute_ids=ids.attributes,
    )
