"""The stages that train a network. PyTorch is imported only where there is work to do."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.errors import require_extra
from detection_assets.pipeline.data import DatasetStages
from detection_assets.release.registry import Registry, now
from detection_assets.settings.card import ModelCard, read_card
from detection_assets.settings.models import NetworkSettings
from detection_assets.store import tables
from detection_assets.store.artifacts import Artifact, Facts
from detection_assets.store.atomic import copy_file, discard
from detection_assets.store.cache import content_hashes
from detection_assets.store.fingerprints import fingerprint

if TYPE_CHECKING:
    from detection_assets.training.torchrun import Channel

_TARGET_SETTINGS = {"kind", "backbone", "checkpoint", "image_size", "tile", "tile_overlap"}
_TARGET_SETTINGS |= {"masks", "attributes", "grid_size", "boxes_per_cell"}


@dataclass(frozen=True)
class Training:
    data: DatasetStages
    name: str
    overridden: NetworkSettings | None = None  # a run's settings, in place of the project's

    @property
    def _settings(self) -> NetworkSettings:
        return self.overridden or self.data.settings.networks[self.name]

    @property
    def _checkpoints(self) -> Path:
        return self.data.store.root / "checkpoints" / self.data.name / self.name

    @property
    def _live_epochs(self) -> Path:
        return self.data.store.home(f"{self.data.name}/{self.name}/model") / "epochs.parquet"

    def targets(self, settings: NetworkSettings | None = None) -> Artifact:
        self.data.require_passed_audit()
        chosen = settings or self._settings

        def make(folder: Path) -> Facts:
            from detection_assets.models.kinds import design_card
            from detection_assets.training.train_set import write_train_set

            train = self.data.dataset().split("train")
            card = design_card(chosen, train)
            card.write(folder)
            facts = write_train_set(card, train, self.data.cache("shards"), folder)
            return facts | {"image_size": card.image_size, "framing": card.framing.name}

        inputs = [
            self.data.digests("labels", "train"),
            chosen.model_dump(include=_TARGET_SETTINGS),
            self._files(chosen),
        ]
        return self.data.build(f"{self.name}/targets", inputs, make)

    def model(self, *, force: bool, say: Callable[[str], None], channel: "Channel | None") -> Artifact:
        """Train, unless this data and these settings have been trained. `force` trains again, from a cold start."""
        self.data.require_passed_audit()
        search = self._search(force, say) if self._settings.search else None
        chosen = self._settings.overridden(search.facts["winner"] | {"search": None}) if search else self._settings
        targets = self.targets(chosen)  # overrides and a search's winner may call for other targets

        def inputs(tta: bool) -> list[Any]:
            return [targets.version, search and search.version, *self._inputs(chosen), tta]

        def make(folder: Path) -> Facts:
            if not force and (twin := self.data.built(f"{self.name}/model", inputs(not chosen.tta))):
                shutil.copytree(twin.folder, folder, dirs_exist_ok=True)  # `tta` changes nothing in training
                card, facts = ModelCard.read(folder), twin.facts
                card.model_copy(update={"settings": card.settings.model_copy(update={"tta": chosen.tta})}).write(folder)
            else:
                facts = self._train(chosen, targets, folder, fingerprint(inputs(False)), force, say, channel)
            own, given = (
                each.model_dump(mode="json") for each in (self.data.settings.models[self.name], self._settings)
            )
            return facts | {
                "targets": targets.version,
                "search": search and search.facts,
                "data_version": fingerprint(self.data.digests("labels", "train", "val")),
                "overrides": {key: value for key, value in given.items() if value != own[key]},
                "created_at": now().isoformat(),
                "collisions": targets.facts["collisions"],
                "recall_ceiling": targets.facts["recall_ceiling"],
            }

        artifact = self.data.build(f"{self.name}/model", inputs(chosen.tta), make, force=force)
        copy_file(artifact.folder / "epochs.parquet", self._live_epochs)
        if not artifact.reused:
            discard(self._checkpoints)
        return artifact

    def _train(
        self,
        settings: NetworkSettings,
        targets: Artifact,
        folder: Path,
        identity: str,
        cold: bool,
        say: Callable[[str], None],
        channel: "Channel | None",
    ) -> Facts:
        from detection_assets.training.progress import Progress
        from detection_assets.training.recipe import TrainJob, fit
        from detection_assets.training.torchrun import fit_on_ranks

        settings = settings.sized(gpu=_has_gpu(settings))
        dataset = self.data.dataset(objects_in="val")  # training's own objects stay on disk, in the pack
        parent = None if cold else self._warm_parent(settings, dataset)
        if parent:
            say(f"Starting from the champion, {parent.name}")
        images = dataset.split("train").images
        own_images, inherited = set(images.content_hash.tolist()), trained_on(parent) if parent else set()
        write_trained_on(folder, own_images | inherited)
        job = TrainJob(
            ModelCard.read(targets.folder).model_copy(update={"settings": settings}),
            targets.folder,
            images,
            dataset.split("val"),
            self.data.cache("shards"),
            parent,
            self._checkpoints / f"{fingerprint(identity, settings.size, parent and parent.name)}.safetensors",
            len(own_images - inherited) / len(own_images),
        )
        progress = Progress(say, self._live_epochs)
        facts = fit_on_ranks(job, folder, progress, channel) if settings.devices > 1 else fit(job, folder, progress)
        return facts | {"parent": parent and parent.name}

    def _search(self, force: bool, say: Callable[[str], None]) -> Artifact:
        inputs = [self.data.digests("labels", "train"), *self._inputs(self._settings)]
        progress = self._checkpoints / f"search-{fingerprint(inputs)}"

        def make(folder: Path) -> Facts:
            require_extra("search", "optuna")
            from detection_assets.training.search import SearchJob, search

            dataset, shards = self.data.dataset(), self.data.cache("shards")
            train, val = dataset.split("train"), dataset.split("val")
            return search(SearchJob(self._settings, train, val, shards, progress, _has_gpu(self._settings)), say)

        artifact = self.data.build(f"{self.name}/search", inputs, make, force=force)
        discard(progress)
        return artifact

    def _inputs(self, settings: NetworkSettings) -> list[Any]:
        plain = settings.model_dump(mode="json", exclude={"weights", "tta"})
        return [self.data.digests("labels", "val"), plain, self._files(settings)]

    def _files(self, settings: NetworkSettings) -> list[str]:
        return content_hashes(self.data.cache(f"{self.name}_weights.parquet"), map(str, settings.local_files))

    def _warm_parent(self, settings: NetworkSettings, dataset: Dataset) -> Path | None:
        """The champion's bundle, if it has these settings and has seen nothing that is now judged on."""
        registry = Registry(self.data.store, self.data.name)
        if not (settings.warm_start and (champion := registry.champion())):
            return None
        bundle = registry.bundle(champion)
        judged, unseen = (each.split("val", "test").images for each in (dataset, dataset.unseen(trained_on(bundle))))
        theirs, ours = (each.model_dump(exclude={"tta", "devices"}) for each in (read_card(bundle).settings, settings))
        return bundle if theirs == ours and len(unseen) == len(judged) else None


def _has_gpu(settings: NetworkSettings) -> bool:
    from detection_assets.inference.devices import choose_hardware

    return choose_hardware(settings.device, "float32").device.type == "cuda"


def trained_on(folder: Path) -> set[str]:
    """The content hashes of the images that a model and its ancestors trained on."""
    return set(tables.read_table(folder / "trained_on.parquet").content_hash.tolist())


def write_trained_on(folder: Path, hashes: set[str]) -> None:
    tables.write_table(folder / "trained_on.parquet", pd.DataFrame({"content_hash": sorted(hashes)}))
