"""Work on the `unlabelled` folder: a Kaggle submission, and which images to label next."""

from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset, Dialect, LabelIds
from detection_assets.datasets.duplicates import closest_matches
from detection_assets.datasets.images import ImageFile, ImageHeader, image_files, inspect_image
from detection_assets.errors import UserError
from detection_assets.evaluation.thresholds import above
from detection_assets.evaluation.usefulness import by_uncertainty, varied_order
from detection_assets.formats.submission import with_competition, write_submission
from detection_assets.inference.predictor import Predictor
from detection_assets.release.bundle import Bundle
from detection_assets.release.model import TrainedModel
from detection_assets.settings.datasets import Competition
from detection_assets.stages import embeddings
from detection_assets.stages.copies import confirm, signature_memo, signatures_of
from detection_assets.stages.ingest import Photos
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.memos import Memo
from detection_assets.store.stage import Facts, Stage, Workspace

SUBMISSION_FILE = "submission.csv"
_MOST_CANDIDATES = 10_000  # the least certain photos, which are put in a varied order
_MOST_LABELLED = 5_000  # that they are compared with
_FAINT = 0.25  # of its class's threshold: a detection below this adds little to a photo's uncertainty


@dataclass(frozen=True)
class LabelForm:
    """How a dataset's labels name things, which a submission must follow."""

    class_ids: LabelIds
    attribute_ids: LabelIds
    dialect: Dialect


class SubmissionFacts(Facts):
    rows: int
    note: str | None = None


@dataclass(frozen=True)
class WriteSubmission(Stage[SubmissionFacts]):
    model: TrainedModel
    score_thresholds: dict[str, float]
    images: pd.DataFrame  # `image_id`, `path` and `content_hash`
    form: LabelForm
    sample: HashedFile | None = None
    competition: Competition | None = None

    def run(self, work: Workspace) -> SubmissionFacts:
        if not self.model.card.masks:
            return SubmissionFacts(rows=0, note="this model predicts no masks, so it has no submission")
        images = _with_headers(self.images, work.memos)
        if len(broken := images[images.fault != ""]):
            raise UserError(
                f"A submission needs every image, and {broken.path.iloc[0]} cannot be read: {broken.fault.iloc[0]}."
            )
        with self.model.predictor(work.placement.device) as predictor:
            detections = predictor.predict_listed(images, min_score=self.score_thresholds)
        dataset = Dataset(images, detections, self.form.class_ids, self.form.attribute_ids, self.form.dialect)
        dataset = with_competition(dataset, self.competition)
        sample = Path(self.sample.path) if self.sample else None
        return SubmissionFacts(
            rows=write_submission(work.folder / SUBMISSION_FILE, detections, images, dataset, sample)
        )


class SuggestionFacts(Facts):
    images: int
    images_predicted: int  # that this bundle had not seen before
    labelled: int  # already
    detections: int
    unreadable: list[str]


class _Detection(NamedTuple):
    class_name: str
    score: float
    x1: float
    y1: float
    x2: float
    y2: float
    attributes: list[str]
    rle: str | None


@dataclass(frozen=True)
class Suggest(Stage[SuggestionFacts]):
    """A bundle's detections, and the pictures that are not labelled yet, the most useful first."""

    revision = 3

    bundle: Bundle
    images: pd.DataFrame  # `image_id`, `path` and `content_hash`
    labelled: Photos
    same_bytes_only: bool = False
    for_variety: bool = True  # which needs the encoder's weights

    def run(self, work: Workspace) -> SuggestionFacts:
        images = _with_headers(self.images, work.memos)
        readable = images[images.fault == ""]
        if readable.empty:
            raise UserError(f"No unlabelled image can be read, such as {images.path.iloc[0]}: {images.fault.iloc[0]}.")
        memo = Memo(work.memos / "unlabelled_detections", list[_Detection])
        weights = fingerprint(self.bundle.model.identity(), self._min_scores())
        keys = [f"{weights} {content_hash}" for content_hash in readable.content_hash]
        by_key = memo.map_batch(self._predict, dict(zip(keys, image_files(readable), strict=True)))
        rows = [(image_id, *row) for image_id, key in zip(readable.image_id, keys, strict=True) for row in by_key[key]]
        detections = pd.DataFrame(rows, columns=["image_id", *_Detection._fields]).astype({"score": float})

        thresholds = self.bundle.calibration.score_thresholds
        reported = detections[above(detections, thresholds)]
        tables.write_table(work.folder / "predictions.parquet", reported.assign(split="unlabelled"), tables.PREDICTIONS)
        is_labelled = readable.content_hash.isin(self._already_labelled(readable, work.memos))
        ranked = by_uncertainty(readable[~is_labelled], detections, thresholds)
        if self.for_variety and len(ranked):
            ranked = self._varied(ranked, work.memos)
        ranked["rank"] = np.arange(1, len(ranked) + 1)
        unsplit = ranked.assign(split=None, source=None, corrected_by=None, unknown_classes=None)
        tables.write_table(work.folder / "images.parquet", unsplit, tables.IMAGES)
        ranked["detections"] = ranked.image_id.map(reported.image_id.value_counts()).fillna(0).astype(int)
        tables.write_table(work.folder / "suggestions.parquet", ranked, tables.SUGGESTIONS)
        return SuggestionFacts(
            images=len(readable),
            images_predicted=memo.misses,
            labelled=is_labelled.sum(),
            detections=len(reported),
            unreadable=images.path[images.fault != ""].tolist(),
        )

    def _varied(self, ranked: pd.DataFrame, memos: Path) -> pd.DataFrame:
        candidates = ranked[:_MOST_CANDIDATES]
        known = self.labelled.table()[:_MOST_LABELLED]  # by hash, and so at random
        vectors = embeddings.of_photos(pd.concat([candidates[known.columns], known]), memos / "photo_embeddings")
        order = varied_order(candidates.uncertainty.to_numpy(), vectors[: len(candidates)], vectors[len(candidates) :])
        return pd.concat([candidates.iloc[order], ranked[_MOST_CANDIDATES:]])

    def _already_labelled(self, images: pd.DataFrame, memos: Path) -> set[str]:
        """The content hashes of the labelled photos, and of those `images` that hold one of their pictures."""
        labelled = self.labelled.table()
        if self.same_bytes_only:
            return set(labelled.content_hash.tolist())
        new = images[labelled.columns].drop_duplicates("content_hash")
        ours = signatures_of(new, Memo(memos / "unlabelled_signatures-2", bytes))
        theirs = signatures_of(labelled, signature_memo(memos))
        matches = closest_matches(ours.values, theirs.values)
        matches = [match._replace(second=len(ours.values) + match.second) for match in matches]
        confirmed = confirm(matches, pd.concat([new.loc[ours.hashes.index], labelled.loc[theirs.hashes.index]]))
        copies = ours.hashes.iloc[[match.first for match in compress(matches, confirmed)]]
        return {*labelled.content_hash.tolist(), *copies.tolist()}

    def _min_scores(self) -> dict[str, float]:
        """The masks of faint detections would take most of the time."""
        share = _FAINT if self.bundle.model.card.masks else 0
        return {name: share * threshold for name, threshold in self.bundle.calibration.score_thresholds.items()}

    def _predict(self, files: list[ImageFile]) -> list[list[_Detection]]:
        images = pd.DataFrame(files).assign(image_id=[str(position) for position in range(len(files))])
        table = Predictor(self.bundle.folder).predict_listed(images, min_score=self._min_scores())
        table["rle"] = table.rle.astype(object).where(table.rle.notna(), None)
        by_image: list[list[_Detection]] = [[] for _ in files]
        for image_id, *values in table[["image_id", *_Detection._fields]].itertuples(index=False):
            by_image[int(image_id)].append(_Detection(*values))
        return by_image


def _with_headers(images: pd.DataFrame, memos: Path) -> pd.DataFrame:
    files = dict(zip(images.content_hash, image_files(images), strict=True))
    headers = Memo(memos / "unlabelled_headers", ImageHeader).map(inspect_image, files)
    return images.join(pd.DataFrame([headers[content_hash] for content_hash in images.content_hash]))
