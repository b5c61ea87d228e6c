"""Meeting a request for a network: with a version that exists, or else by training one."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from detection_assets.errors import DamagedError, Outdated, UserError
from detection_assets.models.auto.plan import plan
from detection_assets.models.auto.settings import AutoSettings
from detection_assets.models.auto.survey import Survey
from detection_assets.models.start import check_start
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.survey import survey_for
from detection_assets.release.format_1 import check_files, is_format_1
from detection_assets.release.model import TrainedModel
from detection_assets.settings.card import PROVENANCE_FILE, ModelCard, TtaPass
from detection_assets.settings.choice import Choice
from detection_assets.settings.models import ModelSettings
from detection_assets.stages.evaluation import JUDGED_SPLITS
from detection_assets.stages.subsets import SplitDataset, Subset, labels_fingerprint
from detection_assets.stages.training import (
    ApplyTta,
    BuildTargets,
    Recipe,
    RunSearch,
    Targets,
    TrainNetwork,
    data_version,
)
from detection_assets.state.registry import Registry
from detection_assets.state.trainings import TrainingRecord, Trainings
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.stage import Facts, Placement, identity

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The data and the settings that a model is asked for with. The state has how each request was met."""

    train: Subset
    val: Subset
    recipe: Recipe
    survey: Survey | None = None  # from which `auto` chooses

    @property
    def key(self) -> str:
        return fingerprint(TrainNetwork.revision, identity(self))


@dataclass(frozen=True)
class Training:
    dataset: DatasetPipeline
    name: str
    settings: ModelSettings  # the project's, or a run's
    data: SplitDataset  # audited

    def targets(self) -> Targets:
        """Under `auto`, those of the hardware that last trained on this request, or else of a CPU."""
        if self.settings.start_from:
            check_start(self.settings)
        if not isinstance(self.settings, AutoSettings):
            return self._targets(self.settings)
        request = self._request()
        record = Trainings(self.dataset.state, self.name).get(request.key)
        settings, _ = _chosen(request, gpu=bool(record and record.gpu))
        return self._targets(settings)

    def model(self, placement: Placement, *, force: bool) -> TrainedModel:
        """Train, unless a version exists for this data and these settings. `force` trains again, from a cold start."""
        request = self._request(afresh=force)
        trainings = Trainings(self.dataset.state, self.name)
        record = trainings.get(request.key)
        attempt = record.attempt if record else 0
        self.dataset.remember_as_trained_on(self.data)
        if not force and (model := self._existing(request, record)):
            logger.info(self._why_reused(model))
            gpu = record.gpu if record else not _made_by(request, model, gpu=False)
        else:
            gpu = record.gpu if record and not force else _has_gpu(self.settings.device)
            attempt = attempt + 1 if force else attempt
            model = self._train(request, record, placement, gpu=gpu, attempt=attempt, force=force)
        if not (record and _is_version(model, record.version)):
            parent = model.provenance.parent
            trainings.put(request.key, TrainingRecord(version=model.version, parent=parent, gpu=gpu, attempt=attempt))
        return self._made_current(model)

    def require_current(self) -> None:
        """On a read-only store: raise `Outdated` unless `model` would leave everything as it is."""
        request = self._request()
        if not (model := self._existing(request, Trainings(self.dataset.state, self.name).get(request.key))):
            raise Outdated
        self._made_current(model)

    def _why_reused(self, model: TrainedModel) -> str:
        with suppress(UserError):  # there is no intact one
            last = TrainedModel.of(self.dataset.cache.current(f"{self.name}/model", Facts))
            if not _is_version(model, last.version):
                champion = Registry(self.dataset.state).champion()
                serving = ", and stays in service" if champion and champion.version == last.version else ""
                return (
                    f"Back to version {model.version}, which has this data and these settings, so nothing is trained. "
                    f"{last.version} had others{serving}"
                )
        return "The data and settings are unchanged, so nothing is trained"

    def _request(self, *, afresh: bool = False) -> Request:
        if self.settings.start_from:
            check_start(self.settings)
        train = self.dataset.train_subset(self.data)
        chooses = isinstance(self.settings, AutoSettings)
        survey = survey_for(self.dataset, self.name, train, afresh=afresh) if chooses else None
        return Request(train, self.data.subset("val", "anonymous"), Recipe.of(self.settings.for_training()), survey)

    def _targets(self, settings: ModelSettings) -> Targets:
        train = self.dataset.train_subset(self.data)
        stage = BuildTargets(train, Recipe.of(settings.for_targets()))
        return Targets(self.dataset.cache.build(f"{self.name}/targets", stage), train)

    def _existing(self, request: Request, record: TrainingRecord | None) -> TrainedModel | None:
        """A model in the cache or a release, if it is what `record` names, or else if it fits the request."""
        trace = record.version if record else data_version(request.train, request.val)
        for model in chain(self._cached(record), self._released(trace)):
            fits = _is_version(model, record.version) if record else self._fits(request, model)
            if fits and (not model.provenance.warm_started or self._may_inherit(model)):
                return model
        return None

    def _cached(self, record: TrainingRecord | None) -> Iterator[TrainedModel]:
        """Without a record, the cache must not decide what the state would not. But format 1 kept no records."""
        name = f"{self.name}/model"
        for artifact in self.dataset.cache.intact_artifacts(name):
            with suppress(DamagedError):
                if is_format_1(artifact.folder):
                    check_files(artifact.folder)
                if record or is_format_1(artifact.folder):
                    yield TrainedModel.of(artifact)

    def _released(self, trace: str) -> Iterator[TrainedModel]:
        """The networks of the intact releases whose provenance mentions `trace`. The others are not worth checking."""
        registry = Registry(self.dataset.state)
        for release in reversed(registry.releases()):
            provenances = registry.folder(release).rglob(PROVENANCE_FILE) if release.decision == "promoted" else ()
            if any(trace.encode() in path.read_bytes() for path in provenances):
                with suppress(DamagedError):
                    yield from registry.open(release).model.networks()

    def _fits(self, request: Request, model: TrainedModel) -> bool:
        if not (_made_by(request, model, gpu=False) or _made_by(request, model, gpu=True)):
            return False
        if is_format_1(model.folder):
            dataset = self.data.load()
            today = fingerprint([labels_fingerprint(dataset.split(split)) for split in ("train", "val")])
        else:
            today = data_version(request.train, request.val)
        return model.provenance.data_version == today

    def _train(
        self,
        request: Request,
        record: TrainingRecord | None,
        placement: Placement,
        *,
        gpu: bool,
        attempt: int,
        force: bool,
    ) -> TrainedModel:
        cache = self.dataset.cache
        settings, choice = _chosen(request, gpu=gpu)
        for decision in choice.decisions if choice else ():
            logger.info(f"{decision.subject}: {decision.choice}. {decision.reason}")
        search = None
        if settings.search:
            searching = RunSearch(request.train, None if settings.search.folds else request.val, request.recipe, gpu)
            search = cache.build(f"{self.name}/search", searching, placement, force=force).facts
            settings = settings.overridden(search.winner | {"search": None}).for_training()
        recipe = Recipe.of(settings.sized(gpu=gpu))
        parent = None if force else self._parent(recipe, record)
        if parent:
            logger.info(f"Starting from the champion, {parent.version}")
        targets = self._targets(settings)  # a search's winner, or the choice for a GPU, may call for others
        stage = TrainNetwork(targets, request.val, recipe, parent, search, attempt, choice)
        return TrainedModel.of(cache.build(f"{self.name}/weights", stage, placement, force=force))

    def _parent(self, recipe: Recipe, record: TrainingRecord | None) -> TrainedModel | None:
        """The release to start from: the one that this request started from before, or else the champion."""
        registry = Registry(self.dataset.state)
        if record:
            starts = (release for release in registry.releases() if release.bundle and release.version == record.parent)
            release = next(starts, None)
        else:
            release = registry.champion()
        if not (release and self.settings.warm_start):
            return None
        parent = registry.open(release).model
        return parent if recipe.made(parent) and self._may_inherit(parent) else None

    def _may_inherit(self, model: TrainedModel) -> bool:
        """Not if it or an ancestor trained on a picture that is now judged on."""
        trained_on = model.trained_on()
        judged = [self.data.subset(split, "images").load() for split in JUDGED_SPLITS]
        return self.settings.warm_start and all(
            len(part.unseen(trained_on).images) == len(part.images) for part in judged
        )

    def _made_current(self, model: TrainedModel) -> TrainedModel:
        assert isinstance(model.card, ModelCard)
        name = f"{self.name}/model"
        learnt = model.provenance.settings["augment"] if uses_tta(self.settings, model) else []
        passes: tuple[TtaPass, ...] = ("flip", "zoom")
        tta = [change for change in passes if change in learnt]
        if model.artifact and model.artifact.name == name and model.card.tta == tta:
            self.dataset.cache.make_current(model.artifact)
            return model
        return TrainedModel.of(self.dataset.cache.build(name, ApplyTta(model, tta)))


def uses_tta(settings: ModelSettings, model: TrainedModel) -> bool:
    """As the settings say, or else as `auto` chose for this model."""
    choice = model.provenance.choice
    return bool(choice and choice.tta) if settings.tta is None else settings.tta


def _is_version(model: TrainedModel, version: str) -> bool:
    return version in (model.version, model.provenance.twin_version)


def _chosen(request: Request, *, gpu: bool) -> tuple[ModelSettings, Choice | None]:
    """The request's own settings, or those that `auto` chooses."""
    settings = request.recipe.settings
    if not (isinstance(settings, AutoSettings) and request.survey):
        return settings, None
    asked = settings.sized(gpu=gpu)
    chosen, decisions = plan(asked, request.survey)
    kept = request.survey.data_version != request.train.identity()
    choice = Choice(asked=Recipe.of(asked).values(), decisions=decisions, kept=kept, tta=chosen.tta)
    return chosen.for_training(), choice


def _made_by(request: Request, model: TrainedModel, *, gpu: bool) -> bool:
    settings, choice = _chosen(request, gpu=gpu)
    recipe = replace(request.recipe, settings=settings.sized(gpu=gpu))
    return recipe.made(model) and model.provenance.choice == choice


def _has_gpu(device: str) -> bool:
    from detection_assets.inference.devices import choose_hardware

    return choose_hardware(device, "float32").device.type == "cuda"
