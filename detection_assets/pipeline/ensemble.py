"""An ensemble's `model` stage: a copy of each member, and weights chosen on val."""

import shutil
from pathlib import Path

import pandas as pd

from detection_assets.errors import UserError
from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.inference.fusion import choose_weights, cluster
from detection_assets.pipeline.data import DatasetStages
from detection_assets.pipeline.training import trained_on, write_trained_on
from detection_assets.release.registry import now
from detection_assets.settings.card import EnsembleCard, ModelCard
from detection_assets.settings.models import EnsembleSettings
from detection_assets.store.artifacts import Artifact, Facts
from detection_assets.store.fingerprints import fingerprint

_WEIGHING_IMAGES = 1000


def assemble(data: DatasetStages, name: str, settings: EnsembleSettings) -> Artifact:
    data.require_passed_audit()
    predictions = {member: data.current(f"{member}/predictions") for member in settings.members}
    models = {member: data.parent(own, f"{member}/model") for member, own in predictions.items()}

    def make(folder: Path) -> Facts:
        cards = [ModelCard.read(model.folder) for model in models.values()]
        seen = set().union(*(trained_on(model.folder) for model in models.values()))
        dataset = data.dataset(objects_in="val")
        images = dataset.unseen(seen).split("val").images
        for own in predictions.values():
            images = images.merge(own.table("images"))
        val = dataset.of_images(images.sort_values("content_hash")[:_WEIGHING_IMAGES])
        if val.instances.empty:
            raise UserError(f"The members of {name} share no val objects. Materialise '*{data.name}/{name}/model'.")
        found = [own.table("predictions").merge(val.images[["image_id"]]) for own in predictions.values()]
        limit = max(card.max_detections for card in cards)
        masks, described = all(card.masks for card in cards), all(card.attributes for card in cards)

        def ap(fused: pd.DataFrame) -> float:
            eval_set = EvalSet(val, fused, masks=masks)
            return coco.mean_ap(eval_set, eval_set.shapes[-1])

        def union(field: str) -> list[str]:
            return list(dict.fromkeys(label for card in cards for label in getattr(card, field)))

        weights = dict(zip(models, choose_weights(cluster(found), len(found), limit, ap), strict=True))
        EnsembleCard(
            settings=settings,
            weights=weights,
            classes=union("classes"),
            masks=masks,
            attributes=union("attributes") if described else [],
            classes_with_attributes=union("classes_with_attributes") if described else [],
            max_detections=limit,
        ).write(folder)
        for member, model in models.items():
            shutil.copytree(model.folder, folder / "members" / member, ignore=shutil.ignore_patterns("*.parquet"))
        write_trained_on(folder, seen)
        return {
            "members": {member: model.version for member, model in models.items()},
            "weights": weights,
            "data_version": fingerprint(data.digests("labels", "train", "val")),
            "created_at": now().isoformat(),
            **{fact: sum(model.facts[fact] for model in models.values()) for fact in ("seconds", "parameters")},
        }

    inputs = [[(member, own.version) for member, own in predictions.items()], data.digests("labels", "val")]
    artifact = data.build(f"{name}/model", inputs, make)
    (artifact.folder.parent / "epochs.parquet").unlink(missing_ok=True)  # of a network that once had this name
    return artifact
