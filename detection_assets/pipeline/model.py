"""A model's stages, from its targets to its export. PyTorch is imported only where there is work to do."""

import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.errors import UserError
from detection_assets.evaluation.gate import Verdict, check_gate
from detection_assets.evaluation.scoring import Scoring
from detection_assets.evaluation.thresholds import choose_thresholds
from detection_assets.evaluation.trial import Trial
from detection_assets.formats.base import numeric_ids
from detection_assets.inference.detections import detect, load_pictures
from detection_assets.inference.predictor import ONNX_FILE, Predictor
from detection_assets.pipeline.data import DatasetStages
from detection_assets.release.parity import compare_engines
from detection_assets.release.registry import Registry, now
from detection_assets.settings.card import ModelCard
from detection_assets.settings.models import AnyModelSettings
from detection_assets.store import tables
from detection_assets.store.artifacts import Artifact, Facts
from detection_assets.store.atomic import copy_file, discard
from detection_assets.store.cache import content_hashes
from detection_assets.store.fingerprints import fingerprint

JUDGED_SPLITS = ("val", "test")
_TARGET_SETTINGS = {"kind", "backbone", "image_size", "masks", "attributes", "grid_size", "boxes_per_cell"}
_PARITY_IMAGES = 48


@dataclass(frozen=True)
class ModelStages:
    data: DatasetStages
    name: str

    @property
    def key(self) -> str:
        return f"{self.data.name}/{self.name}"

    @property
    def settings(self) -> AnyModelSettings:
        return self.data.settings.models[self.name]

    def current(self, stage: str) -> Artifact:
        return self.data.current(f"{self.name}/{stage}")

    def parent(self, artifact: Artifact, stage: str) -> Artifact:
        """The version of an earlier stage that `artifact` was made from, whichever is current."""
        return Artifact(self.data.store.home(f"{self.key}/{stage}") / artifact.facts[stage])

    def targets(self, settings: AnyModelSettings | None = None) -> Artifact:
        self.data.require_passed_audit()
        chosen = settings or self.settings

        def make(folder: Path) -> Facts:
            from detection_assets.models.kinds import design_card
            from detection_assets.training.pack import write_pack

            train = self.data.dataset().split("train")
            card = design_card(chosen, train)
            card.write(folder)
            return write_pack(card, train, self._shards(card), folder) | {"image_size": card.image_size}

        inputs = [self.data.digests("labels", "train"), chosen.model_dump(include=_TARGET_SETTINGS)]
        return self.data.build(f"{self.name}/targets", inputs, make)

    def model(
        self, settings: AnyModelSettings | None = None, *, force: bool = False, say: Callable[[str], None] = print
    ) -> Artifact:
        """Train, unless this data and these settings have been trained. `force` trains again, from a cold start."""
        chosen = settings or self.settings
        targets = self.targets(chosen)  # a run's overrides may call for other targets
        own_weights = (
            content_hashes(self.data.cache(f"{self.name}_weights.parquet"), [str(chosen.weights)])
            if chosen.weights
            else None
        )
        inputs = [
            targets.version,
            self.data.digests("labels", "val"),
            chosen.model_dump(mode="json", exclude={"weights"}),
            own_weights,
        ]
        checkpoints = self.data.store.root / "checkpoints" / self.key
        live_epochs = self.data.store.home(f"{self.key}/model") / "epochs.parquet"

        def make(folder: Path) -> Facts:
            from detection_assets.training.pack import Pack
            from detection_assets.training.progress import Progress
            from detection_assets.training.recipe import Fitting, fit

            dataset = self.data.dataset()
            card = ModelCard.read(targets.folder).model_copy(update={"settings": chosen})
            parent = None if force else self._warm_parent(chosen, dataset)
            if parent:
                say(f"Starting from the champion, {parent.name}")
            train, shards = dataset.split("train"), self._shards(card)
            own_images, inherited = set(train.images.content_hash), trained_on(parent) if parent else set()
            checkpoint = checkpoints / f"{fingerprint(inputs, parent and parent.name)}.safetensors"
            job = Fitting(
                Pack(card, targets.folder, train, shards),
                dataset.split("val"),
                shards,
                parent,
                checkpoint,
                len(own_images - inherited) / len(own_images),
            )
            facts = fit(job, folder, Progress(say, live_epochs))
            tables.write_table(
                folder / "trained_on.parquet", pd.DataFrame({"content_hash": sorted(own_images | inherited)})
            )
            own, given = self.settings.model_dump(mode="json"), chosen.model_dump(mode="json")
            return facts | {
                "targets": targets.version,
                "data_version": fingerprint(self.data.digests("labels", "train", "val")),
                "overrides": {key: value for key, value in given.items() if value != own[key]},
                "parent": parent and parent.name,
                "created_at": now().isoformat(),
                "collisions": targets.facts["collisions"],
                "recall_ceiling": targets.facts["recall_ceiling"],
            }

        artifact = self.data.build(f"{self.name}/model", inputs, make, force=force)
        copy_file(artifact.folder / "epochs.parquet", live_epochs)
        if not artifact.reused:
            discard(checkpoints)
        return artifact

    def predictions(self) -> Artifact:
        model = self.current("model")

        def make(folder: Path) -> Facts:
            images = self.data.dataset().unseen(trained_on(model.folder)).split(*JUDGED_SPLITS).images
            if not (images.split == "val").any():
                raise UserError(
                    f"{self.key} has trained on every image that is now in val. Materialise {self.key}/model again."
                )
            predictor = self.predictor(model.folder)
            found = predictor.predict_listed(images).merge(images[["image_id", "split"]], on="image_id")
            tables.write_table(folder / "predictions.parquet", found, tables.PREDICTIONS)
            tables.write_table(folder / "images.parquet", images, tables.ASSIGNMENTS)
            return {
                "model": model.version,
                "images": len(images),
                "detections": len(found),
                "latency_ms": _latency(predictor, images),
            }

        return self.data.build(
            f"{self.name}/predictions", [model.version, self.data.digests("images", *JUDGED_SPLITS)], make
        )

    def metrics(self) -> Artifact:
        predictions, settings = self.current("predictions"), self.data.settings
        model = self.parent(predictions, "model")

        def make(folder: Path) -> Facts:
            trials = self.trials(predictions)
            if "val" not in trials:
                raise UserError(f"{self.key}/predictions are of images that have left val. Materialise them again.")
            scorings = {split: Scoring(trial) for split, trial in trials.items()}
            thresholds = choose_thresholds(scorings["val"].matches("box"), settings.precision_target)
            for scoring in scorings.values():
                scoring.score_thresholds = thresholds
            metrics = pd.concat(
                scoring.table(settings.iou_thresholds).assign(split=split) for split, scoring in scorings.items()
            )
            tables.write_table(folder / "metrics.parquet", metrics, tables.METRICS)
            history = metrics.assign(
                version=model.version, created_at=datetime.fromisoformat(model.facts["created_at"])
            )
            tables.write_table(
                self.data.store.root / "history" / self.key / f"{model.version}.parquet", history, tables.METRIC_HISTORY
            )
            return {
                "model": model.version,
                "predictions": predictions.version,
                "score_thresholds": thresholds,
                "detection_cap": max(trial.cap for trial in trials.values()),
                "val_split": self.data.digests("labels", "val")[0],
            }

        inputs = [
            predictions.version,
            self.data.digests("labels", *JUDGED_SPLITS),
            settings.iou_thresholds,
            settings.precision_target,
        ]
        return self.data.build(f"{self.name}/metrics", inputs, make)

    def export(self) -> Artifact:
        metrics = self.current("metrics")
        model, thresholds = self.parent(metrics, "model"), metrics.facts["score_thresholds"]

        def make(folder: Path) -> Facts:
            from detection_assets.inference.torch_engine import load_detector
            from detection_assets.release.export import write_onnx

            dataset, card = self.data.dataset(), ModelCard.read(model.folder)
            card.score_thresholds = {name: thresholds.get(name, 0.5) for name in card.classes}
            card.class_ids, card.attribute_ids = (
                numeric_ids(dataset.class_ids, 1),
                numeric_ids(dataset.attribute_ids, 0),
            )
            card.write(folder)
            for name in ("weights.safetensors", "trained_on.parquet"):
                shutil.copyfile(model.folder / name, folder / name)
            detector = load_detector(card, folder / "weights.safetensors")
            if obstacle := write_onnx(detector, folder / ONNX_FILE):
                return {"model": model.version, "served_by": "PyTorch", "verified": True, "obstacle": obstacle}
            val = dataset.split("val")
            images = val.images[val.images.image_id.isin(val.instances.image_id.unique())]
            val = val.of_images(images.sort_values("content_hash")[:_PARITY_IMAGES])
            found = [
                Predictor(folder, engine=engine, device="cpu").predict_listed(val.images, min_score=0)
                for engine in ("torch", "onnx")
            ]
            parity = compare_engines(val, *found, masks=card.masks)
            return {"model": model.version, "served_by": "ONNX", "verified": parity.passed, **asdict(parity)}

        used = {name: thresholds.get(name) for name in ModelCard.read(model.folder).classes}
        return self.data.build(f"{self.name}/export", [model.version, used], make)

    def gate(self) -> list[Verdict]:
        metrics = self.current("metrics")
        return check_gate(
            self.data.settings.gate_of(self.name), self.key, metrics.table("metrics"), metrics.facts["val_split"]
        )

    def predictor(self, folder: Path, weights: str = "weights.safetensors") -> Predictor:
        return Predictor(folder, engine="torch", device=self.settings.device, weights=weights)

    def trials(self, predictions: Artifact, dataset: Dataset | None = None) -> dict[str, Trial]:
        """For val, and test if there is one: today's labels on the images that were predicted."""
        dataset, found = dataset or self.data.dataset(), predictions.table("predictions")
        images = dataset.images.merge(predictions.table("images"), on=tables.ASSIGNMENTS.names)
        card = ModelCard.read(self.parent(predictions, "model").folder)
        return {split: trial_of(card, dataset.of_images(own), found) for split, own in images.groupby("split")}

    def _shards(self, card: ModelCard) -> Path:
        return self.data.cache("shards") / str(card.image_size)

    def _warm_parent(self, settings: AnyModelSettings, dataset: Dataset) -> Path | None:
        """The champion's bundle, if it has these settings and has seen nothing that is now judged on."""
        registry = Registry(self.data.store, self.data.name)
        if not (settings.warm_start and (champion := registry.champion())):
            return None
        bundle = registry.bundle(champion)
        judged, unseen = (each.split(*JUDGED_SPLITS).images for each in (dataset, dataset.unseen(trained_on(bundle))))
        return bundle if ModelCard.read(bundle).settings == settings and len(unseen) == len(judged) else None


def trained_on(folder: Path) -> set[str]:
    """The content hashes of the images that a model and its ancestors trained on."""
    return set(tables.read_table(folder / "trained_on.parquet").content_hash.tolist())


def trial_of(card: ModelCard, dataset: Dataset, detections: pd.DataFrame) -> Trial:
    return Trial(dataset, detections, masks=card.masks, described=card.classes_with_attributes)


def _latency(predictor: Predictor, images: pd.DataFrame) -> float:
    """The median milliseconds from one resized image to its detections."""
    card, times = predictor.card, []
    for picture in next(load_pictures(images.image_id.tolist()[:9], images.path.tolist()[:9], card.image_size)):
        started = time.perf_counter()
        detect(card, predictor.engine, [picture])
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)
