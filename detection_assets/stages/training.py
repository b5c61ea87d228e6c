"""The stages that make a model. PyTorch is imported only where there is work to do."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from detection_assets.errors import UserError, require_extra
from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.inference.fusion import choose_weights, cluster
from detection_assets.inference.predictor import WEIGHTS_FILE
from detection_assets.models.design import ObjectShapes, design_card, with_network
from detection_assets.models.ensemble import ENSEMBLE
from detection_assets.release.model import (
    TRAINED_ON_FILE,
    Provenance,
    TrainedModel,
    now,
    read_trained_on,
    write_trained_on,
)
from detection_assets.reports import drawing
from detection_assets.settings.card import CARD_FILE, EnsembleCard, ModelCard, TtaPass, read_network_card
from detection_assets.settings.choice import Choice
from detection_assets.settings.models import ModelSettings, RunSettings
from detection_assets.settings.search import SearchResult
from detection_assets.stages.evaluation import Predictions
from detection_assets.stages.subsets import Subset
from detection_assets.store.files import HashedFile
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.seals import list_files
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace, identity, keyed_fields
from detection_assets.training.cell_grid import CellGrid
from detection_assets.training.image_cache import SHARDS

PREVIEW_FILE = "preview.jpg"

_WEIGHING_IMAGES = 1000


@dataclass(frozen=True)
class Recipe:
    """A model's settings as an input. The user's files that they name count by content, and not by path."""

    settings: ModelSettings
    files: dict[str, list[HashedFile]]

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        files = settings.local_files()
        if settings.start_from:
            files |= {"start_from": [settings.start_from / name for name in (CARD_FILE, WEIGHTS_FILE, TRAINED_ON_FILE)]}
        return cls(settings, {name: list(map(HashedFile.of, paths)) for name, paths in files.items()})

    def identity(self) -> Any:
        return [self.settings.kind, self.settings.revision, identity(keyed_fields(self.settings) | self.files)]

    def values(self) -> dict[str, Any]:
        """For a model's provenance: every setting that shapes the weights."""
        files = {name: f"local files {fingerprint(identity(files))}" for name, files in self.files.items()}
        return self.settings.model_dump(mode="json", exclude=set(RunSettings.model_fields)) | files

    def made(self, model: TrainedModel) -> bool:
        """Whether the model has these settings and this revision. One that its release lacked counts as its default."""
        recorded = model.provenance.settings
        changed = {"kind", *keyed_fields(self.settings)}
        return model.provenance.revision == self.settings.revision and all(
            recorded[name] == value if name in recorded else name not in changed
            for name, value in self.values().items()
        )


def data_version(train: Subset, val: Subset) -> str:
    return fingerprint(train.identity(), val.identity())


class TargetFacts(Facts):
    images: int
    tiles: int | None
    objects: int
    image_size: int
    framing: str  # the name of its shards
    shapes: ObjectShapes
    collisions: int
    recall_ceiling: float
    images_decoded: int


@dataclass(frozen=True)
class BuildTargets(Stage[TargetFacts]):
    revision = 3

    train: Subset
    recipe: Recipe  # of `for_targets` settings

    def run(self, work: Workspace) -> TargetFacts:
        from detection_assets.training.targets import write_train_set

        train = self.train.stream(work.folder)
        # No preset changes the targets, so any will do until training chooses.
        card, shapes = design_card(self.recipe.settings.sized(gpu=False), train)
        card.write(work.folder)
        written = write_train_set(card, train, work.memos / SHARDS, work.folder)
        if grid := CellGrid.read(work.folder):
            pictures = []
            for view in np.flatnonzero(grid.views.objects)[: drawing.PREVIEW_IMAGES].tolist():
                pixels = written.train_set.batch([view]).images[0].numpy()
                taught = grid.owners[view] >= 0
                pictures.append(
                    drawing.drawn_cells(pixels, grid.boxes(view), grid.cell_boxes[taught], grid.owners[view][taught])
                )
            (work.folder / PREVIEW_FILE).write_bytes(drawing.strip(pictures))
        return TargetFacts(
            images=len(train.images),
            tiles=len(written.train_set) if card.tile else None,
            objects=written.objects,
            image_size=card.image_size,
            framing=card.framing.name,
            shapes=shapes,
            collisions=written.collisions,
            recall_ceiling=1 - written.collisions / written.objects,
            images_decoded=written.images_decoded,
        )


@dataclass(frozen=True)
class Targets:
    artifact: Artifact[TargetFacts]
    train: Subset  # that it was made from

    def identity(self) -> str:
        return self.artifact.key


@dataclass(frozen=True)
class RunSearch(Stage[SearchResult]):
    train: Subset
    val: Subset | None  # None under cross-validation
    recipe: Recipe
    gpu: bool = False  # whose presets fill in what the settings leave open

    def run(self, work: Workspace) -> SearchResult:
        require_extra("search", "optuna")
        from detection_assets.training.search import SearchJob, search

        settings = self.recipe.settings.model_copy(update={"device": work.placement.device})
        val = self.val.load() if self.val else None
        return search(SearchJob(settings, self.train.load(), val, work.memos / SHARDS, work.checkpoints, self.gpu))


@dataclass(frozen=True)
class TrainNetwork(Stage[Provenance]):
    targets: Targets
    val: Subset
    recipe: Recipe  # of sized settings
    parent: TrainedModel | None = None  # to start from; it lies among the releases
    search: SearchResult | None = None  # that chose the settings
    attempt: int = 0  # how many times it has been forced
    choice: Choice | None = None  # that gave the settings

    def run(self, work: Workspace) -> Provenance:
        from detection_assets.training import recipe, torchrun
        from detection_assets.training.progress import Progress

        targets = self.targets.artifact
        images = self.targets.train.images()  # their objects stay on disk
        own_hashes = set(images.content_hash.tolist())
        start = self.parent.folder if self.parent else self.recipe.settings.start_from
        inherited_hashes = read_trained_on(start) if start else set()
        write_trained_on(work.folder, own_hashes | inherited_hashes)
        placement = work.placement
        job = recipe.TrainJob(
            card=with_network(read_network_card(targets.folder), self.recipe.settings, targets.facts.shapes),
            settings=self.recipe.settings.model_copy(update={"device": placement.device, "devices": placement.devices}),
            targets=targets.folder,
            images=images,
            val=self.val.load(),
            shards=work.memos / SHARDS,
            parent=self.parent.folder if self.parent else None,
            checkpoint=work.checkpoints,
            new_share=len(own_hashes - inherited_hashes) / len(own_hashes),
        )
        progress = Progress(placement.epochs_table)
        if placement.devices > 1:
            summary = torchrun.fit_on_ranks(job, work.folder, progress, placement.channel)
        else:
            summary = recipe.fit(job, work.folder, progress)

        # The weights are in the version, since the same inputs give others on a GPU, or under `minutes`.
        weights = {name: held for name, held in list_files(work.folder).files.items() if name.endswith(".safetensors")}
        version = fingerprint(self.key, weights)
        provenance = Provenance(
            version=version,
            twin_version=fingerprint(version, "twin"),
            created_at=now(),
            data_version=data_version(self.targets.train, self.val),
            seconds=summary.seconds,
            parameters=summary.parameters,
            warm_started=self.parent is not None,
            revision=self.recipe.settings.revision,
            settings=self.recipe.values(),
            parent=self.parent.version if self.parent else None,
            training=summary,
            search=self.search,
            choice=self.choice,
            collisions=targets.facts.collisions,
            recall_ceiling=targets.facts.recall_ceiling,
        )
        provenance.write(work.folder)
        return provenance


@dataclass(frozen=True)
class ApplyTta(Stage[Provenance]):
    """Trained weights, or a release's, as a model with or without test-time augmentation."""

    model: TrainedModel
    tta: list[TtaPass]

    def run(self, work: Workspace) -> Provenance:
        card = self.model.card
        assert isinstance(card, ModelCard)
        provenance = self.model.provenance
        if bool(card.tta) != bool(self.tta):
            swapped = {"version": provenance.twin_version, "twin_version": provenance.version}
            provenance = provenance.model_copy(update=swapped)
        self.model.copy_to(work.folder)
        card.model_copy(update={"tta": self.tta}).write(work.folder)
        provenance.write(work.folder)
        return provenance


@dataclass(frozen=True)
class AssembleEnsemble(Stage[Provenance]):
    """A copy of each member, and the weights by which their detections are fused, chosen on val."""

    members: dict[str, Predictions]
    val: Subset

    def run(self, work: Workspace) -> Provenance:
        models = {name: predictions.model for name, predictions in self.members.items()}
        cards = [model.card for model in models.values()]
        masks = all(card.masks for card in cards)
        with_attributes = cards if all(card.attributes for card in cards) else []
        max_detections = max(card.max_detections for card in cards)
        weights = self._choose_weights(masks, max_detections)
        EnsembleCard(
            kind=ENSEMBLE,
            weights=weights,
            classes=_union([card.classes for card in cards]),
            masks=masks,
            attributes=_union([card.attributes for card in with_attributes]),
            classes_with_attributes=_union([card.classes_with_attributes for card in with_attributes]),
            max_detections=max_detections,
        ).write(work.folder)
        for name, model in models.items():
            model.copy_to(work.folder / "members" / name)
        write_trained_on(work.folder, set().union(*(model.trained_on() for model in models.values())))
        members = {name: model.version for name, model in models.items()}
        origins = [model.provenance for model in models.values()]
        provenance = Provenance(
            version=fingerprint(list(members.items()), weights),
            created_at=now(),
            data_version=", ".join(dict.fromkeys(origin.data_version for origin in origins)),
            seconds=sum(origin.seconds for origin in origins),
            parameters=sum(origin.parameters for origin in origins),
            warm_started=any(origin.warm_started for origin in origins),
            members=members,
        )
        provenance.write(work.folder)
        return provenance

    def _choose_weights(self, masks: bool, max_detections: int) -> dict[str, float]:
        val = self.val.load()
        for predictions in self.members.values():
            val = predictions.covered(val)
        val = val.of_images(val.images.sort_values("content_hash")[:_WEIGHING_IMAGES])
        if not val.has_scored_objects:
            raise UserError(
                f"No val object is new to all of {', '.join(self.members)}. Materialise their models again."
            )
        sources = [predictions.table().merge(val.images[["image_id"]]) for predictions in self.members.values()]

        def mean_ap(fused: pd.DataFrame) -> float:
            eval_set = EvalSet(val, fused, masks=masks)
            return coco.mean_ap(eval_set, eval_set.shapes[-1])

        weights = choose_weights(cluster(sources), len(sources), max_detections, mean_ap)
        return dict(zip(self.members, weights, strict=True))


def _union(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))
