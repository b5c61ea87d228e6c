"""Work on the `unlabelled` folder: a Kaggle submission, and which images to label next."""

from pathlib import Path

import numpy as np
import pandas as pd

from detection_assets.datasets.images import inspect_image
from detection_assets.datasets.photos import photo_key
from detection_assets.errors import UserError
from detection_assets.evaluation.thresholds import above
from detection_assets.formats import rle_csv
from detection_assets.formats.submission import write_submission
from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.champion import served
from detection_assets.pipeline.data import DatasetStages
from detection_assets.pipeline.model import ModelStages
from detection_assets.store import tables
from detection_assets.store.artifacts import Artifact, Facts
from detection_assets.store.atomic import copy_file
from detection_assets.store.cache import cached
from detection_assets.store.fingerprints import file_hash


def submission(stages: ModelStages) -> tuple[Artifact, Path]:
    data, metrics = stages.data, stages.current("metrics")
    model, images = stages.parent(metrics, "model"), data.unlabelled()
    sample = _sample(data, images)

    def make(folder: Path) -> Facts:
        predictor, sized = stages.predictor(model.folder), _inspected(data, images)
        if not predictor.card.masks:
            return {"rows": 0, "note": "this model predicts no masks, so it has no submission"}
        if len(broken := sized[sized.fault != ""]):
            raise UserError(
                f"A submission needs every image, and {broken.path.iloc[0]} cannot be read: {broken.fault.iloc[0]}."
            )
        predictor.card.score_thresholds = metrics.facts["score_thresholds"]
        found = predictor.predict_listed(sized)
        return {"rows": write_submission(folder / "submission.csv", found, sized, data.dataset(), sample)}

    inputs = [metrics.version, images, sample and file_hash(str(sample)), data.settings.competition]
    artifact, target = (
        data.build(f"{stages.name}/submission", inputs, make),
        data.store.root / "submissions" / f"{stages.key}.csv",
    )
    if artifact.facts["rows"]:
        copy_file(artifact.folder / "submission.csv", target)
    return artifact, target


def suggestions(data: DatasetStages) -> Artifact:
    """The champion's detections, and the images ranked by how unsure of them it is."""
    bundle, images = served(data)[1], data.unlabelled()

    def make(folder: Path) -> Facts:
        sized, predictor = _inspected(data, images), Predictor(bundle)
        readable = sized[sized.fault == ""]
        if readable.empty:
            raise UserError(f"No image in {data.settings.unlabelled} can be read: {sized.fault.iloc[0]}.")
        found = _reusing_earlier(data, bundle, readable, predictor)
        tables.write_table(folder / "scored.parquet", found.assign(split=None), tables.PREDICTIONS)
        tables.write_table(folder / "images.parquet", readable[["image_id", "content_hash"]])
        reported = found[above(found, predictor.card.score_thresholds)]
        tables.write_table(folder / "predictions.parquet", reported.assign(split="unlabelled"), tables.PREDICTIONS)
        ranked = rank_by_uncertainty(readable, found, predictor.card.score_thresholds)
        ranked["detections"] = ranked.image_id.map(reported.image_id.value_counts()).fillna(0).astype(int)
        tables.write_table(folder / "suggestions.parquet", ranked, tables.SUGGESTIONS)
        unreadable = sized.path[sized.fault != ""].tolist()
        return {"champion": bundle.name, "images": len(readable), "detections": len(reported), "unreadable": unreadable}

    return data.build("suggestions", [bundle.name, images], make)


def rank_by_uncertainty(images: pd.DataFrame, detections: pd.DataFrame, thresholds: dict[str, float]) -> pd.DataFrame:
    """An image's uncertainty is the mean of its five detections nearest their thresholds: 1 on it, 0 far from it."""
    threshold = detections.class_name.map(thresholds).to_numpy(float).clip(1e-6, 1 - 1e-6)
    doubt = np.minimum(detections.score / threshold, (1 - detections.score) / (1 - threshold)).sort_values(
        ascending=False
    )
    uncertainty = doubt.groupby(detections.image_id).head(5).groupby(detections.image_id).sum() / 5
    ranked = images.assign(uncertainty=images.image_id.map(uncertainty).fillna(0.0))
    return ranked.sort_values("uncertainty", ascending=False, kind="stable").assign(rank=np.arange(1, len(images) + 1))


def _reusing_earlier(data: DatasetStages, bundle: Path, images: pd.DataFrame, predictor: Predictor) -> pd.DataFrame:
    """Every detection in `images`, predicting only those that this champion has not yet seen."""
    earlier, parts = data.store.find(f"{data.name}/suggestions"), []
    if earlier and earlier.facts["champion"] == bundle.name:
        known, scored = images.merge(earlier.table("images")).image_id, earlier.table("scored")
        parts.append(scored[scored.image_id.isin(known)])
        images = images[~images.image_id.isin(known)]
    if len(images):
        parts.append(predictor.predict_listed(images, min_score=0))
    return pd.concat(parts, ignore_index=True)


def _inspected(data: DatasetStages, images: pd.DataFrame) -> pd.DataFrame:
    found, _ = cached(
        data.cache("unlabelled_inspected.parquet"),
        dict(zip(images.content_hash, images.path, strict=True)),
        inspect_image,
    )
    return images.join(pd.DataFrame([found[content] for content in images.content_hash]))


def _sample(data: DatasetStages, images: pd.DataFrame) -> Path | None:
    """The sample submission for these images, in their folder or beside it or the labels. A stage may have its own."""
    assert data.settings.unlabelled
    folders = [data.settings.unlabelled, data.settings.unlabelled.parent, Path(data.current("files").facts["root"])]
    stems = set(map(photo_key, images.path))
    for file in (file for folder in folders for file in sorted(folder.glob("*sample_submission*.csv"))):
        header, rows = rle_csv.table(str(file))
        names = (rle_csv.parse_row(header, rle_csv.columns_of(header), cells)[0]["image"] for _, cells in rows)
        if not stems.isdisjoint(map(photo_key, names)):
            return file
    return None
