"""Likely label mistakes in every split."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from detection_assets.evaluation import suspects
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import Scoring
from detection_assets.geometry.boxes import XYXY, box_iou
from detection_assets.release.model import TrainedModel
from detection_assets.reports.suspects_report import suspects_report
from detection_assets.stages import embeddings
from detection_assets.stages.reports import PAGE_FILE
from detection_assets.stages.subsets import SplitDataset, Subset
from detection_assets.store import tables
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace

_MOST_OBJECTS = 100_000  # whose appearance is judged
_MOST_SUSPECTS = 10_000


@dataclass(frozen=True)
class DetectEverywhere(Stage[Facts]):
    """A model's boxes, in the images that it trained on too. They go by content hash, in place of ids."""

    model: TrainedModel
    score_thresholds: dict[str, float]
    subsets: list[Subset]

    def run(self, work: Workspace) -> Facts:
        images = pd.concat(subset.images() for subset in self.subsets).drop_duplicates("content_hash")
        images = images.sort_values(["width", "height"], kind="stable")  # only like shapes share a batch
        with self.model.predictor(work.placement.device, boxes_only=True) as predictor:
            found = predictor.predict_listed(
                images.assign(image_id=images.content_hash), min_score=self.score_thresholds
            )
        tables.write_table(work.folder / "predictions.parquet", found.assign(split=None), tables.PREDICTIONS)
        return Facts()


@dataclass(frozen=True)
class FindSuspects(Stage[Facts]):
    data: SplitDataset
    detections: Artifact[Facts]  # of `DetectEverywhere`
    by_appearance: bool = True  # which needs the encoder's weights

    def run(self, work: Workspace) -> Facts:
        dataset = self.data.load().split(*tables.SPLITS)
        found = self.detections.table("predictions").rename(columns={"image_id": "content_hash"})
        scoring = Scoring(EvalSet(dataset, found.merge(dataset.images[["content_hash", "image_id"]]), masks=False))
        missing = suspects.unlabelled_detections(scoring).nlargest(_MOST_SUSPECTS, "suspicion")
        contradicted = suspects.contradicted_labels(scoring)
        if self.by_appearance:
            labels = dataset.instances.loc[~dataset.instances.is_crowd, ["image_id", "class_name", *XYXY]]
            objects = pd.concat([_sample(labels, contradicted), missing]).merge(dataset.images, on="image_id")
            objects = objects.sort_values("content_hash", kind="stable", ignore_index=True)
            findings = suspects.by_appearance(objects, embeddings.of_objects(objects, work.memos / "object_embeddings"))
        else:
            findings = pd.concat([contradicted, missing])
        findings = findings.nlargest(_MOST_SUSPECTS, "suspicion").merge(dataset.images, on="image_id")
        tables.write_table(work.folder / "findings.parquet", findings.drop(columns="unknown_classes"))
        return Facts()


def _sample(labels: pd.DataFrame, doubted: pd.DataFrame) -> pd.DataFrame:
    """Of a large dataset: whole images, first those in which the detector doubts a label."""
    order = pd.util.hash_pandas_object(labels.image_id, index=False).where(~labels.image_id.isin(doubted.image_id), 0)
    return labels.loc[order.sort_values(kind="stable").index[:_MOST_OBJECTS]].sort_index()


class SuspectFacts(Facts):
    suspects: int
    dismissed: int


@dataclass(frozen=True)
class ListSuspects(Stage[SuspectFacts]):
    """Those that nobody has dismissed, and their page."""

    title: str
    data: SplitDataset
    findings: Artifact[Facts]
    dismissals: pd.DataFrame  # with the columns of `DISMISSALS`

    def run(self, work: Workspace) -> SuspectFacts:
        findings = self.findings.table("findings")
        keys = as_dismissals(findings)
        pairs = keys.reset_index().merge(self.dismissals, on=["content_hash", "kind", "class_name"])
        overlaps = box_iou(*(pairs[[side + end for side in XYXY]].to_numpy(float) for end in ("_x", "_y")))
        findings["id"] = [fingerprint(*key)[:8] for key in keys.round(3).to_numpy().tolist()]
        standing = findings.drop(pairs["index"][overlaps >= 0.5].unique())
        standing = standing.assign(rank=np.arange(1, len(standing) + 1))
        tables.write_table(work.folder / "suspects.parquet", standing, tables.SUSPECTS)
        page = suspects_report(self.title, standing, self.data.load())
        (work.folder / PAGE_FILE).write_text(page, encoding="utf-8")
        return SuspectFacts(suspects=len(standing), dismissed=len(findings) - len(standing))


def as_dismissals(findings: pd.DataFrame) -> pd.DataFrame:
    """What stays the same when a photo is renamed or resized, or another model finds the suspect again."""
    fractions = findings[XYXY].to_numpy(float) / findings[["width", "height"] * 2].to_numpy(float)
    rows = findings.assign(class_name=findings.labelled_as.fillna(findings.class_name).astype(str))
    return rows.assign(**dict(zip(XYXY, fractions.T, strict=True)))[tables.DISMISSALS.names]
