"""The pages: a dataset's profile, a model's report and the leaderboard."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation.bootstrap import Difference, compare
from detection_assets.evaluation.diff import Diff
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.gate import Verdict
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.scoring import RESAMPLES, Scoring
from detection_assets.inference.predictor import WEIGHTS_FILE
from detection_assets.release.model import TrainedModel
from detection_assets.reports import drawing
from detection_assets.reports.leaderboard import Entry, leaderboard
from detection_assets.reports.model_report import ReportInputs, model_report
from detection_assets.reports.pages import duration
from detection_assets.reports.profile_report import Origin, profile_report
from detection_assets.settings.card import EnsembleCard
from detection_assets.stages.evaluation import Evaluation, Predictions
from detection_assets.stages.subsets import SplitDataset
from detection_assets.stages.training import PREVIEW_FILE
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace

PAGE_FILE = "page.html"
SUMMARY_FILE = "summary.md"


@dataclass(frozen=True)
class Described:
    """A dataset, with what its pages say of where it came from."""

    data: SplitDataset  # whole, since a page shows names and paths
    origins: list[Origin]


@dataclass(frozen=True)
class WriteProfile(Stage[Facts]):
    revision = 2

    title: str
    dataset: Described

    def run(self, work: Workspace) -> Facts:
        dataset = self.dataset.data.load()
        splits = self.dataset.data.splits
        sources = self.dataset.data.masks.facts.sources
        page = profile_report(self.title, dataset, splits.table("problems"), self.dataset.origins, sources, splits.key)
        (work.folder / PAGE_FILE).write_text(page, encoding="utf-8")
        (work.folder / PREVIEW_FILE).write_bytes(drawing.preview(dataset.images, dataset.instances, dataset.classes))
        return Facts()


@dataclass(frozen=True)
class Rival:
    """The champion that a report compares its model with."""

    title: str
    diff: Artifact[Diff]  # from it to the model
    is_damaged: bool = False


@dataclass(frozen=True)
class WriteReport(Stage[Facts]):
    revision = 2

    title: str
    dataset: Described
    evaluation: Evaluation
    verdicts: list[Verdict]
    overrides: dict[str, Any]
    rival: Rival | None = None

    def run(self, work: Workspace) -> Facts:
        model = self.evaluation.model
        predictions = self.evaluation.predictions
        val = self.evaluation.val.load()
        eval_sets = {"val": predictions.eval_set(val), "test": predictions.eval_set(self.evaluation.test.load())}
        thresholds = self.evaluation.artifact.facts.score_thresholds
        scorings = {
            split: Scoring(eval_set, thresholds) for split, eval_set in eval_sets.items() if not eval_set.ignored.all()
        }
        diff = self.rival.diff.facts if self.rival else None
        comparison = diff.accuracy.overall if diff and diff.accuracy else None
        inputs = ReportInputs(
            title=self.title,
            scorings=scorings,
            metrics=self.evaluation.table(),
            epochs=tables.read_table(model.folder / "epochs.parquet") if model.provenance.training else None,
            provenance=_provenance(model, self.overrides),
            verdicts=self.verdicts,
            rival=self.rival.title if self.rival else "",
            comparison=comparison,
            diff=diff,
            source_metrics=self.evaluation.artifact.table("source_metrics"),
            notes=self._notes(compared=comparison is not None),
            search=model.provenance.search,
            choice=model.provenance.choice,
        )
        (work.folder / PAGE_FILE).write_text(model_report(inputs), encoding="utf-8")
        shown = list(scorings.values())[-1]
        preview = drawing.preview(
            shown.eval_set.images, shown.eval_set.detections[shown.reported()], shown.eval_set.classes
        )
        (work.folder / PREVIEW_FILE).write_bytes(preview)
        return Facts()

    def _notes(self, *, compared: bool) -> list[str]:
        notes = []
        if not self.rival:
            notes.append("There is no earlier champion to compare it with.")
        elif self.rival.is_damaged:
            notes.append(f"The release of {self.rival.title} is damaged, so the two cannot be compared.")
        elif not compared:
            notes.append(f"It cannot be compared with {self.rival.title}, which has trained on today's val images.")
        provenance = self.evaluation.model.provenance
        if provenance.collisions:
            notes.append(
                f"{provenance.collisions:,} training objects found no cell of their own, "
                f"so the grid can represent {provenance.recall_ceiling:.1%} of them."
            )
        if provenance.training and (skipped := provenance.training.skipped_steps):
            notes.append(f"The training skipped {skipped:,} of its steps, whose gradients were not finite.")
        if not all(origin.place for origin in self.dataset.origins):
            notes.append("The demo's images are synthetic, and much easier than photos.")
        return notes


class LeaderboardFacts(Facts):
    leader: str


@dataclass(frozen=True)
class WriteLeaderboard(Stage[LeaderboardFacts]):
    title: str
    evaluations: dict[str, Evaluation]  # by model, the best first; all are on the same val split
    history: dict[str, list[HashedFile]]  # by model

    def run(self, work: Workspace) -> LeaderboardFacts:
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
        page, summary = leaderboard(self.title, entries, history)
        (work.folder / PAGE_FILE).write_text(page, encoding="utf-8")
        (work.folder / SUMMARY_FILE).write_text(summary, encoding="utf-8")
        return LeaderboardFacts(leader=ranked[0])


def _compare(dataset: Dataset, first: Predictions, second: Predictions) -> Difference | None:
    """On the images that are new to both. None if those hold no object."""
    shared = first.covered(second.covered(dataset))
    if not shared.has_scored_objects:
        return None
    return compare(match(EvalSet(shared, first.table())), match(EvalSet(shared, second.table())), RESAMPLES).overall


def _provenance(model: TrainedModel, overrides: dict[str, Any]) -> dict[str, str]:
    """The rows of "What made it"."""
    card = model.card
    provenance = model.provenance
    rows = {"Model version": provenance.version, "Data version": provenance.data_version}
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
    start = "pretrained weights" if provenance.settings.get("pretrained") else "random weights"
    return rows | {
        "Settings": _listed({name: value for name, value in settings.items() if value is not None}),
        "Run overrides": _listed(overrides) or "none",
        "Started from": f"the champion {provenance.parent}" if provenance.parent else start,
        "Training": f"{training.epochs} epochs in {duration(training.seconds)}, keeping epoch {training.best_epoch}",
        "Parameters": f"{provenance.parameters:,}",
        "Thresholds": "chosen on val",
        "Hardware": training.hardware,
        "Trained at": f"{provenance.created_at:%Y-%m-%d %H:%M} UTC",
    }


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {json.dumps(value)}" for name, value in settings.items()).replace('"', "")
