"""The steps that write for people and other programs: the leaderboard and submissions."""

from pathlib import Path

import pandas as pd

from detection_assets.datasets.photos import photo_key
from detection_assets.errors import UserError
from detection_assets.formats import rle_csv
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.sources import mirror_of
from detection_assets.reports.leaderboard import Ranking
from detection_assets.stages.evaluation import Evaluation
from detection_assets.stages.reports import PAGE_FILE, WriteLeaderboard
from detection_assets.stages.unlabelled import (
    SUBMISSION_FILE,
    LabelForm,
    SubmissionFacts,
    WriteSubmission,
)
from detection_assets.state.history import History
from detection_assets.store.atomic import copy_file, discard
from detection_assets.store.files import HashedFile
from detection_assets.store.stage import Artifact, Placement


def measured(dataset: DatasetPipeline) -> dict[str, Evaluation]:
    """The models that have metrics, the best on val first."""
    models = [ModelPipeline(dataset, name) for name in dataset.settings.models]
    evaluations = {model.name: model.metrics() for model in models if model.was_built("metrics")}
    if not evaluations:
        raise UserError(f"No model of {dataset.name} has metrics yet. Run `detection-assets run {dataset.name}`.")
    return dict(sorted(evaluations.items(), key=lambda item: -item[1].val_ap))


def leaderboard(dataset: DatasetPipeline) -> tuple[Artifact[Ranking], Path]:
    """Of the models that have metrics. Its markdown summary stands beside the page."""
    stage = WriteLeaderboard(dataset.name, measured(dataset), History(dataset.state).metrics())
    artifact = dataset.cache.build("leaderboard", stage)
    return artifact, dataset.reports.publish(artifact.folder / PAGE_FILE, "leaderboard.html")


def submission(model: ModelPipeline) -> tuple[Artifact[SubmissionFacts], Path]:
    dataset = model.dataset
    evaluation = model.metrics()
    images = dataset.scan_unlabelled()
    labels = dataset.masks().facts
    card = evaluation.model.card
    if unknown := (card.classes - labels.class_ids.keys()) | (card.attributes - labels.attribute_ids.keys()):
        raise UserError(
            f"{model.key} predicts {min(unknown)!r}, which the labels no longer have. Materialise its model."
        )
    stage = WriteSubmission(
        model=evaluation.model,
        score_thresholds=evaluation.artifact.facts.score_thresholds,
        images=images,
        form=LabelForm(labels.class_ids, labels.attribute_ids, labels.dialect),
        sample=_sample_submission(dataset, images),
        competition=dataset.settings.competition,
    )
    artifact = dataset.cache.build(f"{model.name}/submission", stage, Placement(model.settings.device))
    target = dataset.store.root / "submissions" / f"{model.key}.csv"
    if artifact.facts.rows:
        copy_file(artifact.folder / SUBMISSION_FILE, target)
    else:
        discard(target)  # of an earlier version, which had masks
    return artifact, target


def _sample_submission(dataset: DatasetPipeline, images: pd.DataFrame) -> HashedFile | None:
    """The one for these images, in their folder or beside it or the labels. Each stage of a competition has its own."""
    assert dataset.settings.unlabelled
    unlabelled = mirror_of(dataset.cache).local(dataset.settings.unlabelled)
    folders = [unlabelled, unlabelled.parent, Path(dataset.sources[0].listed_files().facts.root)]
    stems = set(map(photo_key, images.path))
    for path in (path for folder in folders for path in sorted(folder.glob("*sample_submission*.csv"))):
        header, columns, rows = rle_csv.table(str(path))
        names = (rle_csv.parse_row(header, columns, cells)[0]["image"] for _, cells in rows)
        if not stems.isdisjoint(map(photo_key, names)):
            return HashedFile.of(path)
    return None
