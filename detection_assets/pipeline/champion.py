"""Judging a dataset's new models against the one in service, and keeping that one's thresholds and ids up to date."""

import logging
from dataclasses import dataclass, replace

from detection_assets.errors import UserError
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.thresholds import choose_thresholds
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import CHAMPION_PREDICTIONS, ModelPipeline, calibration_of
from detection_assets.pipeline.serving import Served
from detection_assets.release.bundle import Bundle
from detection_assets.release.judge import Judgement, judge
from detection_assets.release.model import now
from detection_assets.stages.evaluation import Evaluation, Predict, Predictions
from detection_assets.stages.export import ExportFacts, TimeServing
from detection_assets.stages.reports import PAGE_FILE
from detection_assets.state.history import History
from detection_assets.state.registry import Decision, Registry, Reign, Release, bundle_name
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.stage import Artifact

logger = logging.getLogger(__name__)

_NO_MASKS = "it has no masks, which the champion's users get"


@dataclass(frozen=True)
class _Challenger:
    pipeline: ModelPipeline
    evaluation: Evaluation
    export: Artifact[ExportFacts]
    obstacles: list[str]  # that keep it from being compared at all

    @property
    def version(self) -> str:
        return self.evaluation.model.version

    def decision(self, decision: Decision, reason: str) -> Release:
        floors = fingerprint(self.obstacles) if self.obstacles else None
        return Release(self.pipeline.name, self.version, now(), decision, reason, floors)

    def rejection(self, reason: str, reigns: list[Reign]) -> Release:
        if reigns:
            versions = f"{reigns[-1].release.version[:8]} {self.version[:8]}"
            reason += f". For what changed: detection-assets diff {self.pipeline.dataset.name} {versions}"
        return self.decision("rejected", reason)


def promote_best(dataset: DatasetPipeline) -> list[Release]:
    """Judge each exported model that has not been judged, promote at most one, and return the decisions."""
    dataset.audited()
    registry = Registry(dataset.state)
    pipelines = [ModelPipeline(dataset, name) for name in dataset.settings.models]
    challengers = [_challenger(pipeline) for pipeline in pipelines if pipeline.was_built("export")]
    with registry.deciding():
        _check_releases(registry)
        slow = _slow_champion(dataset, registry)
        reigns = [] if slow else registry.reigns()
        contenders = _replacements(challengers, slow) if slow else challengers
        decisions = _decide(registry, reigns, _unjudged(registry, reigns, contenders))
        registry.record(decisions)
        updates = _update_champion(dataset, registry)
        registry.record(updates)
    _refresh_reports(registry, challengers, promoted=any(row.decision == "promoted" for row in decisions))
    dataset.reports.refresh()
    return decisions + updates


def promote(dataset: DatasetPipeline, chosen: Served) -> Release | None:
    """Put a version in service, whatever the gate and the comparison said. None if it is in service already."""
    registry = Registry(dataset.state)
    challenger = None
    bundle = chosen.bundle
    if not chosen.release:
        pipeline = ModelPipeline(dataset, chosen.model)
        is_current = pipeline.current_model().version == chosen.version
        challenger = _challenger(pipeline if is_current else replace(pipeline, pinned=chosen.bundle.model))
        if not challenger.export.facts.verified:
            raise UserError(f"{chosen.model} {chosen.version} cannot be promoted: {challenger.obstacles[0]}.")
        bundle = Bundle.open(challenger.export.folder, challenger.export.manifest)
    if slowness := _slowness(dataset, chosen.model, bundle):  # the next run would replace it
        raise UserError(f"{chosen.model} {chosen.version} cannot be promoted: {slowness[0]}. Raise that limit first.")
    with registry.deciding():
        champion = registry.champion()
        if champion and champion.bundle == (chosen.release.bundle if chosen.release else None):
            return None
        if champion and challenger and champion.version == chosen.version:
            return None
        earlier = next(
            (release for release in reversed(registry.releases()) if release.version == chosen.version), None
        )
        reason = "chosen with `detection-assets promote`"
        reason += f", although it was rejected: {earlier.reason}" if earlier and earlier.decision == "rejected" else ""
        if challenger:
            release = _promotion(registry, challenger, reason)._replace(floors=None)
        else:
            assert chosen.release
            release = Release(chosen.model, chosen.version, now(), "promoted", reason, bundle=chosen.release.bundle)
        registry.record([release])
    dataset.reports.refresh()
    return release


def _challenger(pipeline: ModelPipeline) -> _Challenger:
    export = pipeline.export()
    evaluation = pipeline.metrics()
    obstacles = [verdict.message for verdict in pipeline.gate(evaluation) if not verdict.passed]
    if not export.facts.verified:
        obstacles = ["its ONNX export does not give PyTorch's detections"]
    obstacles += _slowness(pipeline.dataset, pipeline.name, Bundle.open(export.folder, export.manifest))
    return _Challenger(pipeline, evaluation, export, obstacles)


def _slowness(dataset: DatasetPipeline, model: str, bundle: Bundle) -> list[str]:
    """The obstacle, if the bundle is slower than the dataset allows. An export and its release share one timing."""
    if not (limit := dataset.settings.max_latency_ms):
        return []
    stage = TimeServing(bundle, dataset.splits().subset("val", "anonymous"))
    latency_ms = dataset.cache.build(f"{model}/latency", stage).facts.latency_ms
    return [f"it takes {latency_ms:.1f} ms an image, and `max_latency_ms` is {limit:g}"] if latency_ms > limit else []


def _slow_champion(dataset: DatasetPipeline, registry: Registry) -> Bundle | None:
    if not (dataset.settings.max_latency_ms and (release := registry.champion())):
        return None
    champion = registry.open(release)
    if not (slowness := _slowness(dataset, release.model, champion)):
        return None
    logger.warning(f"The champion is too slow: {slowness[0]}. It serves until a model is fast enough")
    return champion


def _replacements(challengers: list[_Challenger], champion: Bundle) -> list[_Challenger]:
    """The others, who need not beat a champion that is too slow, but must still have its masks."""
    others = [challenger for challenger in challengers if challenger.version != champion.model.version]
    return [
        replace(challenger, obstacles=[*challenger.obstacles, _NO_MASKS])
        if champion.model.card.masks and not challenger.evaluation.model.card.masks
        else challenger
        for challenger in others
    ]


def _check_releases(registry: Registry) -> None:
    """A damaged champion fails the step. The one that a rollback would need is worth a warning."""
    lineage = registry.lineage()
    if lineage:
        registry.open(lineage[-1])
    if len(lineage) > 1 and not registry.is_intact(lineage[-2]):
        logger.warning(f"{registry.folder(lineage[-2])} is damaged, so a rollback would fail. Restore it from a backup")


def _unjudged(registry: Registry, reigns: list[Reign], challengers: list[_Challenger]) -> list[_Challenger]:
    """A version is compared once. One that never got so far is looked at again when its obstacles change."""
    releases = registry.releases()
    compared = {release.version for release in releases if not release.floors} if reigns else set()
    held_back = {(release.model, release.version, release.floors) for release in releases}
    return [
        challenger
        for challenger in challengers
        if challenger.version not in compared
        and (challenger.pipeline.name, challenger.version, fingerprint(challenger.obstacles)) not in held_back
    ]


def _decide(registry: Registry, reigns: list[Reign], challengers: list[_Challenger]) -> list[Release]:
    """The rejections, then the promotion if there is one. Its bundle is kept before it is recorded."""
    decisions = []
    fit = []
    for challenger in challengers:
        if challenger.obstacles:
            decisions.append(challenger.rejection("; ".join(challenger.obstacles), reigns))
        else:
            fit.append(challenger)
    judged = [
        (
            challenger,
            _compare(registry, reigns[-1], challenger, len(fit)) if reigns else _unopposed(registry, challenger),
        )
        for challenger in fit
    ]
    better = [pair for pair in judged if pair[1].better]
    winner, winning = max(better, key=lambda pair: pair[1].gain) if better else (None, None)
    for challenger, judgement in judged:
        if challenger is not winner:
            reason = judgement.reason
            if winner and judgement.better:
                figures = reason if reigns else f"its val box AP is {judgement.gain:.3f}"
                reason = f"the model {winner.pipeline.name} did better still; {figures}"
            decisions.append(challenger.rejection(reason, reigns))
    if winner and winning:
        decisions.append(_promotion(registry, winner, winning.reason))
    return decisions


def _unopposed(registry: Registry, challenger: _Challenger) -> Judgement:
    ap = challenger.evaluation.val_ap
    vacancy = "the champion is too slow" if registry.champion() else "there was no champion"
    gate = "it passes the gate" if challenger.pipeline.gate(challenger.evaluation) else "no floors are set"
    return Judgement(True, ap, f"{vacancy}, and {gate}; its val box AP is {ap:.3f}")


def _compare(registry: Registry, reign: Reign, challenger: _Challenger, challengers: int) -> Judgement:
    pipeline = challenger.pipeline
    model = challenger.evaluation.model
    champion = registry.open(reign.release).model
    if champion.card.masks and not model.card.masks:
        return Judgement(False, 0, _NO_MASKS)
    # The best epoch was picked on these very images, which flatters it. The last epoch was not.
    ours = challenger.evaluation.predictions
    if model.at_last_epoch().last_epoch:
        ours = pipeline.predict(f"{pipeline.name}/last_epoch", model.at_last_epoch())
    theirs = pipeline.predict(CHAMPION_PREDICTIONS, champion)
    val = ours.covered(theirs.covered(challenger.evaluation.val.load()))
    if not val.has_scored_objects:
        return Judgement(False, 0, "no val image with objects is new to both it and the champion")
    # The winner of a search on val has had as many chances as there were trials.
    search = model.provenance.search
    extra_tries = len(search.trials) - 1 if search and not search.folds else 0
    return judge(ours.eval_set(val), theirs.eval_set(val), challengers + extra_tries, earlier=reign.seen_off)


def _promotion(registry: Registry, winner: _Challenger, reason: str) -> Release:
    bundle = Bundle.open(winner.export.folder, winner.export.manifest)
    if winner.export.facts.obstacle:
        reason += f"; served through PyTorch, because {winner.export.facts.obstacle}"
    name = bundle_name(winner.pipeline.name, winner.version, bundle.calibration)
    release = winner.decision("promoted", reason)._replace(bundle=name)
    _keep_report(winner)
    registry.keep(release, bundle, bundle.calibration)
    return release


def _update_champion(dataset: DatasetPipeline, registry: Registry) -> list[Release]:
    """A new release of the same weights, if the settings for its thresholds or the ids have changed."""
    if not (champion := registry.champion()):
        return []
    bundle = registry.open(champion)
    served = bundle.calibration
    thresholds = served.score_thresholds
    target = served.precision_target
    reasons = []
    freed = served.given_thresholds.keys() - dataset.settings.score_thresholds.keys()
    if target != dataset.settings.precision_target and (chosen := _thresholds(dataset, bundle)):
        thresholds = chosen
        target = dataset.settings.precision_target
        reasons.append(f"its thresholds were chosen again, for {f'precision {target:g}' if target else 'the best F1'}")
    elif freed and (chosen := _thresholds(dataset, bundle)):
        thresholds = thresholds | {name: chosen[name] for name in freed & chosen.keys()}
    calibration = calibration_of(dataset, bundle.model, thresholds, target)
    if calibration.given_thresholds != served.given_thresholds:
        reasons.append("its thresholds follow `score_thresholds`")
    if not (
        calibration.class_ids.items() <= served.class_ids.items()
        and calibration.attribute_ids.items() <= served.attribute_ids.items()
    ):
        reasons.append("its ids follow the labels' new ones")
    if not reasons:
        return []
    name = bundle_name(champion.model, champion.version, calibration)
    release = Release(champion.model, champion.version, now(), "updated", "; ".join(reasons), bundle=name)
    registry.keep(release, bundle, calibration)
    return [release]


def _thresholds(dataset: DatasetPipeline, bundle: Bundle) -> dict[str, float] | None:
    data = dataset.splits()
    stage = Predict(bundle.model, [data.subset("val", "images")])
    predictions = Predictions(dataset.cache.build(CHAMPION_PREDICTIONS, stage), bundle.model)
    val = predictions.covered(data.subset("val", "labels").load())
    if not val.has_scored_objects:
        logger.warning("The champion has trained on today's val images, so it keeps its thresholds")
        return None
    return choose_thresholds(match(predictions.eval_set(val)), dataset.settings.precision_target)


def _refresh_reports(registry: Registry, challengers: list[_Challenger], *, promoted: bool) -> None:
    champion = registry.champion()
    for challenger in challengers:
        if promoted and challenger.pipeline.was_built("report"):  # it names the champion
            challenger.pipeline.report()
        if champion and (challenger.pipeline.name, challenger.version) == (champion.model, champion.version):
            _keep_report(challenger)  # a champion of format 1 has none yet


def _keep_report(challenger: _Challenger) -> None:
    pipeline = challenger.pipeline
    history = History(pipeline.dataset.state)
    if not history.report(pipeline.name, challenger.version).exists():
        artifact, _, _ = pipeline.report()
        history.add_report(pipeline.name, challenger.version, artifact.folder / PAGE_FILE)
