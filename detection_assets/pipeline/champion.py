"""Judging a dataset's new models against the one in service."""

from dataclasses import dataclass
from pathlib import Path

from detection_assets.datasets.dataset import Dataset
from detection_assets.errors import UserError
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.gate import check_floors
from detection_assets.evaluation.scoring import look_up
from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.data import DatasetStages
from detection_assets.pipeline.model import ModelStages, eval_set_of
from detection_assets.pipeline.training import trained_on
from detection_assets.release.judge import Judgement, judge
from detection_assets.release.registry import Registry, Release, now
from detection_assets.settings.card import Card
from detection_assets.settings.project import Floor
from detection_assets.store.artifacts import Artifact
from detection_assets.store.fingerprints import fingerprint


@dataclass(frozen=True)
class _Challenger:
    stages: ModelStages
    export: Artifact

    @property
    def version(self) -> str:
        return self.export.facts["model"]

    @property
    def floors(self) -> list[Floor]:
        return [floor for floor in self.stages.data.settings.gate_of(self.stages.name).floors if floor.split == "val"]

    def release(self, promoted: bool, reason: str, floors: str | None = None) -> Release:
        if promoted and self.export.facts["served_by"] != "ONNX":
            reason += f"; served through PyTorch, because {self.export.facts['obstacle']}"
        return Release(self.stages.name, self.version, now(), "promoted" if promoted else "rejected", reason, floors)


def promote_best(data: DatasetStages) -> list[Release]:
    """Judge each exported model that has not been judged, promote at most one, and return the decisions."""
    data.require_passed_audit()
    registry = Registry(data.store, data.name)
    with registry.deciding():
        decisions, fit = [], []
        for challenger in _unjudged(data, registry):
            metrics = challenger.stages.current("metrics").table("metrics")
            if not challenger.export.facts["verified"]:
                decisions.append(challenger.release(False, "its ONNX export does not give PyTorch's detections"))
            elif failed := [
                verdict.message for verdict in check_floors(challenger.floors, metrics) if not verdict.passed
            ]:
                decisions.append(challenger.release(False, "; ".join(failed), fingerprint(challenger.floors)))
            else:
                fit.append(challenger)
        judgements = _judgements(data, registry, fit)
        winner = max(
            (row for row, each in enumerate(judgements) if each.better),
            key=lambda row: judgements[row].gain,
            default=None,
        )
        for row, (challenger, judgement) in enumerate(zip(fit, judgements, strict=True)):
            reason = judgement.reason
            if judgement.better and winner is not None and row != winner:
                reason = f"{fit[winner].stages.name} did better still; {reason}"
            decisions.append(challenger.release(row == winner, reason))
            if row == winner:
                registry.keep(decisions[-1], challenger.export.folder)
        if decisions:
            registry.record(decisions)
    return decisions


def _unjudged(data: DatasetStages, registry: Registry) -> list[_Challenger]:
    """A model is judged once, unless it was floors that rejected it and they have changed."""
    judged, found = {(each.model, each.version, each.floors) for each in registry.releases()}, []
    for name in data.settings.models:
        stages = ModelStages(data, name)
        if export := data.store.find(f"{stages.key}/export"):
            challenger = _Challenger(stages, export)
            current = stages.current("metrics").facts["model"] == challenger.version
            if current and not judged & {
                (name, challenger.version, floors) for floors in (None, fingerprint(challenger.floors))
            }:
                found.append(challenger)
    return found


def _judgements(data: DatasetStages, registry: Registry, challengers: list[_Challenger]) -> list[Judgement]:
    if not (challengers and (champion := registry.champion())):
        return list(map(_first_judgement, challengers))
    bundle, dataset = registry.bundle(champion), data.dataset()
    earlier = sum(each.created_at > champion.created_at and not each.floors for each in registry.releases())
    judgements = []
    for challenger in challengers:
        model = challenger.stages.parent(challenger.export, "model")
        images = dataset.unseen(trained_on(bundle), trained_on(model.folder)).split("val")
        if (images.instances.is_crowd | images.instances.is_difficult).all():
            judgements.append(Judgement(False, 0, "no val image with objects is new to both it and the champion"))
            continue
        # The best epoch was picked on these very images, which flatters it. The last epoch was not.
        eval_sets = (
            _eval_set(challenger.stages.predictor(model.folder, last_epoch=True), images),
            _eval_set(challenger.stages.predictor(bundle), images),
        )
        # The winner of a search on val has had as many chances as there were trials.
        search = model.facts.get("search")
        tries = len(search["trials"]) - 1 if search and not search["folds"] else 0
        judgements.append(judge(*eval_sets, challengers=len(challengers) + tries, earlier=earlier))
    return judgements


def _eval_set(predictor: Predictor, dataset: Dataset) -> EvalSet:
    return eval_set_of(predictor.card, dataset, predictor.predict_listed(dataset.images, min_score=0))


def _first_judgement(challenger: _Challenger) -> Judgement:
    metrics = challenger.stages.current("metrics").table("metrics")
    ap = look_up(metrics[metrics.split == "val"], "coco_box_ap") or 0
    return Judgement(True, ap, f"there was no champion, and it passes the floors, with val box AP {ap:.3f}")


def served(data: DatasetStages, model: str | None = None) -> tuple[str, Path, dict[str, float]]:
    """The name, folder and score thresholds of the champion, or of a named model's newest version."""
    if model is None:
        registry = Registry(data.store, data.name)
        if champion := registry.champion():
            return (
                champion.model,
                registry.bundle(champion),
                Card.read(registry.bundle(champion)).score_thresholds,
            )
        raise UserError(
            f"{data.name} has no champion. Materialise '*{data.name}/champion', or name a model with `--model`."
        )
    if model not in data.settings.models:
        raise UserError(f"{data.name} has no model {model!r}; its models are {', '.join(data.settings.models)}.")
    stages = ModelStages(data, model)
    metrics, export = stages.current("metrics"), data.store.find(f"{stages.key}/export")
    exported = export and export.facts["verified"] and export.facts["model"] == metrics.facts["model"]
    return (
        model,
        (export if export and exported else stages.parent(metrics, "model")).folder,
        metrics.facts["score_thresholds"],
    )
