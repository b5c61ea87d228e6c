"""The steps that lead to the labelling tool: what to label next, and which labels to look at again."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from detection_assets.datasets.dataset import Dataset, multi_hot
from detection_assets.errors import NoWeights, UserError
from detection_assets.evaluation.eval_set import ON_LABEL_IOU
from detection_assets.geometry.boxes import XYXY, box_area, box_iou
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.outputs import measured
from detection_assets.pipeline.serving import served
from detection_assets.release.bundle import Bundle
from detection_assets.stages.reports import PAGE_FILE
from detection_assets.stages.suspects import DetectEverywhere, FindSuspects, ListSuspects, SuspectFacts, as_dismissals
from detection_assets.stages.unlabelled import Suggest, SuggestionFacts
from detection_assets.state.dismissals import Dismissals
from detection_assets.state.registry import Registry
from detection_assets.store import tables
from detection_assets.store.buckets import Url
from detection_assets.store.stage import Artifact, Facts, Placement

logger = logging.getLogger(__name__)

_DETECTIONS = "_suspects/detections"


def suggestions(dataset: DatasetPipeline) -> Artifact[SuggestionFacts] | None:
    """None while there is no champion."""
    registry = Registry(dataset.state)
    if not (champion := registry.champion()):
        dataset.cache.forget("suggestions")
        return None
    return _suggest(dataset, "suggestions", registry.open(champion), dataset.scan_unlabelled())


class Prelabelled(NamedTuple):
    dataset: Dataset  # the most useful photo first
    facts: SuggestionFacts


def prelabelled(dataset: DatasetPipeline, folder: Path | Url, top: int | None, model: str | None = None) -> Prelabelled:
    """The photos of a folder that are most worth labelling, with a model's detections as their labels."""
    chosen = served(dataset, model)
    dataset.files()
    bundle = replace(chosen.bundle, calibration=chosen.calibration)
    artifact = _suggest(dataset, "_requested/suggestions", bundle, dataset.scan_unlabelled(folder))
    images = artifact.table("images").drop_duplicates("content_hash")[:top]
    card = bundle.model.card
    found = artifact.table("predictions")
    instances = _as_labels(found).assign(attributes_known=found.class_name.isin(card.classes_with_attributes))
    whole = Dataset(images, instances, *dataset.class_ids(card.classes, card.attributes).in_order())
    return Prelabelled(whole.of_images(images), artifact.facts)


def _suggest(dataset: DatasetPipeline, asset: str, bundle: Bundle, images: pd.DataFrame) -> Artifact[SuggestionFacts]:
    stage = Suggest(bundle, images, dataset.photos(), same_bytes_only=dataset.settings.duplicates == "identical")
    try:
        return dataset.cache.build(asset, stage)
    except NoWeights as error:
        logger.warning(f"{error}, so the photos are ranked by uncertainty alone")
        return dataset.cache.build(asset, replace(stage, for_variety=False))


def suspects(dataset: DatasetPipeline) -> tuple[Artifact[SuspectFacts], Path]:
    """The artifact and its page. Missing labels are looked for with the model that is best on val."""
    data = dataset.splits()
    leader, evaluation = next(iter(measured(dataset).items()))
    subsets = [data.subset(split, "images") for split in tables.SPLITS]
    detecting = DetectEverywhere(evaluation.model, evaluation.artifact.facts.score_thresholds, subsets)
    placement = Placement(ModelPipeline(dataset, leader).settings.device)
    stage = FindSuspects(data, dataset.cache.build(_DETECTIONS, detecting, placement))
    try:
        findings = dataset.cache.build("_suspects/findings", stage)
    except NoWeights as error:
        logger.warning(
            f"{error}, so only the detector looks for label mistakes, and it misses those that it has learnt"
        )
        findings = dataset.cache.build("_suspects/findings", replace(stage, by_appearance=False))
    dismissals = Dismissals(dataset.state).for_files(data.splits.table("images", ["content_hash"]).content_hash)
    artifact = dataset.cache.build("suspects", ListSuspects(dataset.name, data, findings, dismissals))
    return artifact, dataset.reports.publish(artifact.folder / PAGE_FILE, "suspects.html")


def dismiss(dataset: DatasetPipeline, ids: list[str]) -> None:
    """The ids are those of the list as it was last made, which is the one that the user has seen."""
    listed = dataset.cache.current("suspects", SuspectFacts).table("suspects")
    if unknown := set(ids) - set(listed.id):
        raise UserError(f"{dataset.name} has no suspect {min(unknown)}. It may have been dismissed or mended already.")
    Dismissals(dataset.state).add(as_dismissals(listed[listed.id.isin(ids)]))


class Review(NamedTuple):
    dataset: Dataset  # the likeliest suspect's photo first
    detections: int  # that stand among its labels


def for_review(dataset: DatasetPipeline, listed: pd.DataFrame) -> Review:
    """The photos of some of today's suspects, with their labels.

    What comes back will count as labelled for every class, so an unknown class is filled in with detections.
    """
    whole = dataset.dataset()
    images = whole.images.set_index("image_id").loc[listed.image_id.unique()].reset_index()
    part = whole.of_images(images.assign(split=None, unknown_classes=None))
    found = dataset.cache.current(_DETECTIONS, Facts).table("predictions").rename(columns={"image_id": "content_hash"})
    found = found.merge(images[["content_hash", "image_id", "unknown_classes"]].dropna())
    unknown = multi_hot(found.unknown_classes, whole.classes) & (found.class_name.to_numpy()[:, None] == whole.classes)
    pairs = found.reset_index().merge(part.instances[["image_id", *XYXY]], on="image_id", suffixes=("", "_label"))
    iou = box_iou(pairs[XYXY].to_numpy(float), pairs[[f"{side}_label" for side in XYXY]].to_numpy(float))
    found = found[unknown.any(axis=1) & ~found.index.isin(pairs["index"][iou >= ON_LABEL_IOU])]
    instances = pd.concat([part.instances, _as_labels(found)], ignore_index=True)
    ids = dataset.class_ids(whole.classes, whole.attribute_ids)
    return Review(Dataset(part.images, instances, *ids.in_order()), len(found))


def _as_labels(detections: pd.DataFrame) -> pd.DataFrame:
    area = box_area(detections[XYXY].to_numpy(float))
    labels = detections.assign(area=area, stated_area=float("nan"), is_crowd=False, is_difficult=False)
    return labels.assign(attributes_known=False)[tables.INSTANCES.names]
