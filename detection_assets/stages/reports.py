"""The pages: a dataset's profile, a model's report and the leaderboard."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation.advice import TrainingFacts
from detection_assets.evaluation.bootstrap import Difference, compare
from detection_assets.evaluation.diff import Diff
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.gate import Verdict
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.scoring import RESAMPLES, Scoring
from detection_assets.inference.predictor import WEIGHTS_FILE
from detection_assets.release.model import TrainedModel
from detection_assets.reports import drawing, verdict
from detection_assets.reports.leaderboard import Entry, Ranking, leaderboard
from detection_assets.reports.model_report import ReportInputs, model_report
from detection_assets.reports.pages import duration
from detection_assets.reports.profile_report import Origin, ProfileInputs, profile_report
from detection_assets.reports.verdict import Statement
from detection_assets.settings.card import EnsembleCard, ModelCard
from detection_assets.stages.evaluation import Evaluation, Predictions
from detection_assets.stages.splitting import AuditFacts
from detection_assets.stages.subsets import SplitDataset
from detection_assets.stages.training import PREVIEW_FILE
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace
from detection_assets.wording import counted

PAGE_FILE = "page.html"


@dataclass(frozen=True)
class Described:
    """A dataset, with what its pages say of where it came from."""

    data: SplitDataset  # whole, since a page shows names and paths
    origins: list[Origin]


@dataclass(frozen=True)
class WriteProfile(Stage[Facts]):
    revision = 3

    title: str
    dataset: Described
    audit: Artifact[AuditFacts]

    def run(self, work: Workspace) -> Facts:
        data = self.dataset.data
        dataset = data.stream(work.folder)
        inputs = ProfileInputs(
            name=self.title,
            version=data.version,
            dataset=dataset,
            problems=data.splits.table("problems"),
            findings=self.audit.facts.findings,
            origins=self.dataset.origins,
            sources=data.masks.facts.sources,
        )
        (work.folder / PAGE_FILE).write_text(profile_report(inputs), encoding="utf-8")
        first = next(dataset.parts())
        (work.folder / PREVIEW_FILE).write_bytes(drawing.preview(first.images, first.instances, first.classes))
        return Facts()


@dataclass(frozen=True)
class Rival:
    """The champion that a report compares its model with."""

    title: str
    diff: Artifact[Diff]  # from it to the model
    is_damaged: bool = False


class ReportFacts(Facts):
    verdict: list[Statement]


@dataclass(frozen=True)
class WriteReport(Stage[ReportFacts]):
    revision = 3

    title: str
    dataset: Described
    evaluation: Evaluation
    verdicts: list[Verdict]
    overrides: dict[str, Any]
    is_outdated: bool = False  # the model, by today's train and val
    rival: Rival | None = None

    def run(self, work: Workspace) -> ReportFacts:
        model = self.evaluation.model
        predictions = self.evaluation.predictions
        val = self.evaluation.val.load()
        eval_sets = {"val": predictions.eval_set(val), "test": predictions.eval_set(self.evaluation.test.load())}
        thresholds = self.evaluation.artifact.facts.score_thresholds
        scorings = {
            split: Scoring(eval_set, thresholds) for split, eval_set in eval_sets.items() if not eval_set.ignored.all()
        }
        inputs = ReportInputs(
            title=self.title,
            scorings=scorings,
            metrics=self.evaluation.table(),
            verdict=list(self._verdict()),
            provenance=_provenance(model, self.dataset.data.version, self.overrides),
            version=model.version,
            training=self._training(),
            rival=self.rival.title if self.rival else "",
            diff=self.rival.diff.facts if self.rival else None,
            source_metrics=self.evaluation.artifact.table("source_metrics"),
            search=model.provenance.search,
            choice=model.provenance.choice,
        )
        (work.folder / PAGE_FILE).write_text(model_report(inputs), encoding="utf-8")
        shown = list(scorings.values())[-1]
        preview = drawing.preview(
            shown.eval_set.images, shown.eval_set.detections[shown.reported()], shown.eval_set.classes
        )
        (work.folder / PREVIEW_FILE).write_bytes(preview)
        return ReportFacts(verdict=list(inputs.verdict))

    def _training(self) -> TrainingFacts:
        model = self.evaluation.model
        data = self.dataset.data
        facts = TrainingFacts(data.class_counts("train"), data.splits.facts.train)
        if not isinstance(model.card, ModelCard):
            return facts
        return facts._replace(
            image_size=model.card.image_size,
            tile=model.card.tile,
            epochs=tables.read_table(model.folder / "epochs.parquet"),
            warm_started=model.provenance.warm_started,
        )

    def _verdict(self) -> Iterator[Statement]:
        yield from verdict.of_gate(self.verdicts)
        if self.rival and (accuracy := self.rival.diff.facts.accuracy):
            yield verdict.of_comparison(accuracy.overall, f"{self.rival.title} on val")
        elif self.rival:
            cause = "Its release is damaged." if self.rival.is_damaged else "That has trained on today's val images."
            yield Statement(f"It cannot be compared with {self.rival.title}.", cause)
        val_metrics = self.evaluation.table().query("split == 'val'")
        yield from verdict.of_classes(val_metrics, "val", self.evaluation.artifact.facts.precision_target)
        provenance = self.evaluation.model.provenance
        if self.is_outdated:
            yield Statement("It was trained on earlier data.", "Materialise its `model` again.")
        if provenance.recall_ceiling < 0.995:
            text = f"The others, {provenance.collisions:,} in all, found no cell of their own."
            yield Statement(f"Its grid can hold {provenance.recall_ceiling:.1%} of the training objects.", text)
        if provenance.training and (skipped := provenance.training.skipped_steps):
            yield Statement(f"The training skipped {counted(skipped, 'step')}.", "The gradients were not finite.")
        if not all(origin.place for origin in self.dataset.origins):
            yield Statement("The demo's images are synthetic,", "and much easier than photos.")


@dataclass(frozen=True)
class WriteLeaderboard(Stage[Ranking]):
    revision = 2

    title: str
    evaluations: dict[str, Evaluation]  # by model, the best first; all are on the same val split
    history: dict[str, list[HashedFile]]  # by model

    def run(self, work: Workspace) -> Ranking:
        metrics = {name: evaluation.table() for name, evaluation in self.evaluations.items()}
        ranked = list(self.evaluations)
        leader = self.evaluations[ranked[0]]
        val = leader.val.load()
        entries: list[Entry] = []
        for name in ranked:
            evaluation = self.evaluations[name]
            model = evaluation.model
            entry = Entry(
                name=name,
                version=model.version,
                kind=model.card.kind,
                metrics=metrics[name],
                latency_ms=evaluation.predictions.artifact.facts.latency_ms,
                megabytes=sum(path.stat().st_size for path in model.folder.rglob(WEIGHTS_FILE)) / 1e6,
                seconds=model.provenance.seconds,
                against_leader=_compare(val, evaluation.predictions, leader.predictions) if entries else None,
            )
            entries.append(entry)
        history = pd.concat(
            tables.read_state_table(file.path, file.read_bytes()).to_pandas().assign(model=name)
            for name, files in self.history.items()
            for file in files
        )
        ranking = Ranking.of(entries)
        (work.folder / PAGE_FILE).write_text(leaderboard(self.title, ranking, history), encoding="utf-8")
        return ranking


def _compare(dataset: Dataset, first: Predictions, second: Predictions) -> Difference | None:
    """On the images that are new to both. None if those hold no object."""
    shared = first.covered(second.covered(dataset))
    if not shared.has_scored_objects:
        return None
    return compare(match(EvalSet(shared, first.table())), match(EvalSet(shared, second.table())), RESAMPLES).overall


def _provenance(model: TrainedModel, data_version: str, overrides: dict[str, Any]) -> dict[str, str]:
    """The rows of "What made it"."""
    card = model.card
    provenance = model.provenance
    rows = {"Model version": provenance.version, "Data version": data_version}
    if isinstance(card, EnsembleCard):
        members = (f"{name} {provenance.members[name]} ({weight:.0%})" for name, weight in card.weights.items())
        return rows | {
            "Members": ", ".join(members),
            "Parameters": f"{provenance.parameters:,}",
            "Weights and thresholds": "chosen on val",
        }
    training = provenance.training
    assert training
    settings = provenance.settings | {
        "image_size": card.image_size,
        "batch_size": training.batch_size,
        "tta": bool(card.tta),
    }
    epochs = counted(training.epochs, "epoch")
    start = "pretrained weights" if provenance.settings.get("pretrained") else "random weights"
    return rows | {
        "Settings": _listed({name: value for name, value in settings.items() if value is not None}),
        "Run overrides": _listed(overrides) or "none",
        "Started from": f"the champion {provenance.parent}" if provenance.parent else start,
        "Training": f"{epochs} in {duration(training.seconds)}, keeping epoch {training.best_epoch}",
        "Parameters": f"{provenance.parameters:,}",
        "Thresholds": "chosen on val",
        "Hardware": training.hardware,
        "Trained at": f"{provenance.created_at:%Y-%m-%d %H:%M} UTC",
    }


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in settings.items()
    ).replace('"', "")
