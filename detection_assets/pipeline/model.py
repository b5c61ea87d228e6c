"""A model's stages, from its targets to its export. PyTorch is imported only where there is work to do."""

import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.errors import UserError
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.gate import Verdict, check_gate
from detection_assets.evaluation.scoring import Scoring
from detection_assets.evaluation.thresholds import choose_thresholds
from detection_assets.formats.base import numeric_ids
from detection_assets.inference.predictor import ONNX_FILE, Predictor
from detection_assets.pipeline.data import DatasetStages
from detection_assets.pipeline.ensemble import assemble
from detection_assets.pipeline.revisions import REVISIONS
from detection_assets.pipeline.training import Training, trained_on
from detection_assets.release.parity import compare_engines
from detection_assets.settings.card import Card, ModelCard, network_folders, read_card
from detection_assets.settings.models import AnyModelSettings, EnsembleSettings, NetworkSettings
from detection_assets.store import tables
from detection_assets.store.artifacts import Artifact, Facts

if TYPE_CHECKING:
    from detection_assets.training.torchrun import Channel

JUDGED_SPLITS = ("val", "test")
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
        return self.data.parent(artifact, f"{self.name}/{stage}")

    def targets(self) -> Artifact:
        return Training(self.data, self.name).targets()

    def model(
        self,
        settings: NetworkSettings | None = None,
        *,
        force: bool = False,
        say: Callable[[str], None] = print,
        channel: "Channel | None" = None,
    ) -> Artifact:
        if isinstance(self.settings, EnsembleSettings):
            return assemble(self.data, self.name, self.settings)
        return Training(self.data, self.name, settings).model(force=force, say=say, channel=channel)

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
            eval_sets = self.eval_sets(predictions)
            if "val" not in eval_sets:
                raise UserError(f"{self.key}/predictions are of images that have left val. Materialise them again.")
            scorings = {split: Scoring(eval_set) for split, eval_set in eval_sets.items()}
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
                "detection_cap": max(eval_set.cap for eval_set in eval_sets.values()),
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

            dataset, card = self.data.dataset(), read_card(model.folder)
            card.score_thresholds = {name: thresholds.get(name, 0.5) for name in card.classes}
            card.class_ids, card.attribute_ids = (
                numeric_ids(dataset.class_ids, 1),
                numeric_ids(dataset.attribute_ids, 0),
            )
            unserved = shutil.ignore_patterns("facts.json", "epochs.parquet", "last.safetensors")
            shutil.copytree(model.folder, folder, ignore=unserved, dirs_exist_ok=True)
            card.write(folder)
            obstacles = []
            for number, network in enumerate(network_folders(folder)):
                detector = load_detector(ModelCard.read(network), network / "weights.safetensors")
                graph = self.data.cache("graphs") / f"{self.name}.{number}.{REVISIONS['export']}.onnx"
                obstacles.append(write_onnx(detector, network / ONNX_FILE, graph))
            if obstacle := next(filter(None, obstacles), None):
                for unverified in folder.rglob(ONNX_FILE):
                    unverified.unlink()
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

        used = {name: thresholds.get(name) for name in Card.read(model.folder).classes}
        return self.data.build(f"{self.name}/export", [model.version, used], make)

    def gate(self) -> list[Verdict]:
        metrics = self.current("metrics")
        return check_gate(
            self.data.settings.gate_of(self.name), self.key, metrics.table("metrics"), metrics.facts["val_split"]
        )

    def predictor(self, folder: Path, *, last_epoch: bool = False) -> Predictor:
        device = "auto" if self.settings.device == "cuda" else self.settings.device  # not every worker has a GPU
        return Predictor(folder, engine="torch", device=device, last_epoch=last_epoch)

    def eval_sets(self, predictions: Artifact, dataset: Dataset | None = None) -> dict[str, EvalSet]:
        """For val, and test if there is one: today's labels on the images that were predicted."""
        dataset, found = dataset or self.data.dataset(), predictions.table("predictions")
        images = dataset.images.merge(predictions.table("images"), on=tables.ASSIGNMENTS.names)
        card = Card.read(self.parent(predictions, "model").folder)
        return {split: eval_set_of(card, dataset.of_images(own), found) for split, own in images.groupby("split")}


def eval_set_of(card: Card, dataset: Dataset, detections: pd.DataFrame) -> EvalSet:
    return EvalSet(dataset, detections, masks=card.masks, classes_with_attributes=card.classes_with_attributes)


def _latency(predictor: Predictor, images: pd.DataFrame) -> float:
    """The median milliseconds from one image's file to its detections."""
    times = []
    for row in range(min(len(images), 5)):
        started = time.perf_counter()
        predictor.predict_listed(images[row : row + 1])
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)
