"""A dataset's steps, from its files to its profile."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from detection_assets.datasets.annotations import LabelCounts
from detection_assets.datasets.audit import Census, Finding, InputSize, audit, not_shrunk
from detection_assets.datasets.class_names import check_kept
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.duplicates import Signatures
from detection_assets.datasets.photos import list_images
from detection_assets.datasets.splits import Dealt
from detection_assets.errors import DamagedError, UserError
from detection_assets.formats.submission import with_competition
from detection_assets.pipeline.publishing import Reports
from detection_assets.pipeline.sources import SOURCE_PREFIX, SourcePipeline, mirror_of
from detection_assets.project import DatasetSettings, Project, load_project
from detection_assets.reports.profile_report import Origin
from detection_assets.settings.datasets import SplitSettings
from detection_assets.settings.models import SAM_TINY
from detection_assets.stages.box_masks import SegmentBoxes
from detection_assets.stages.copies import CopyFacts, FindCopies, signature_memo, signatures_of
from detection_assets.stages.ingest import (
    FileCounts,
    MaskFacts,
    Photos,
)
from detection_assets.stages.merging import DecodedSource, JoinFiles, JoinLabels, MergeSources
from detection_assets.stages.reports import PAGE_FILE, Described, WriteProfile
from detection_assets.stages.splitting import (
    AssignSplits,
    Audit,
    AuditFacts,
    Decoded,
    Remembered,
)
from detection_assets.stages.subsets import SplitDataset, Subset
from detection_assets.state import renaming
from detection_assets.state.class_ids import ClassIds
from detection_assets.state.folder import ACCEPTED_FILE, State
from detection_assets.state.pictures import Pictures
from detection_assets.state.split_memory import SplitMemory, has_memory
from detection_assets.state.upgrade import upgrade
from detection_assets.store.buckets import Url
from detection_assets.store.cache import Cache
from detection_assets.store.files import HashedFile, content_hashes
from detection_assets.store.root import Store
from detection_assets.store.stage import Artifact, Facts
from detection_assets.store.tables import ASSIGNMENTS

BOX_MASKS = "_box_masks"


@dataclass(frozen=True)
class DatasetPipeline:
    project: Project
    name: str
    store: Store

    @classmethod
    def open(cls, name: str, project: Project | None = None) -> Self:
        """A dataset of `project`, or else of the project file that the commands would read."""
        project = project or load_project()
        if name not in project.datasets:
            raise UserError(f"The project has no dataset {name!r}; it has {', '.join(project.datasets) or 'none'}.")
        return cls(project, name, Store(project.output))

    @property
    def settings(self) -> DatasetSettings:
        return self.project.datasets[self.name]

    @property
    def cache(self) -> Cache:
        return Cache(self.store, self.name)

    @property
    def state(self) -> State:
        return State(self.store, self.name)

    @property
    def reports(self) -> Reports:
        return Reports(self.state, list(self.settings.models))

    @cached_property
    def sources(self) -> list[SourcePipeline]:
        named = self.settings.named_sources
        local = mirror_of(self.cache).local
        places = [local(source.path) for source in named.values() if source.path]
        unlabelled = [local(self.settings.unlabelled)] if self.settings.unlabelled else []
        sources = []
        for name, settings in named.items():
            own = [local(place) for place in (settings.path, settings.images) if place]
            others = [place for place in places if not any(each.is_relative_to(place) for each in own)]
            cache = Cache(self.store, self.name, part=f"{SOURCE_PREFIX}{name}" if self.settings.sources else "")
            sources.append(SourcePipeline(name, settings, cache, others + unlabelled))
        return sources

    def scan_unlabelled(self, folder: Path | Url | None = None) -> pd.DataFrame:
        """The images of a folder, by default `unlabelled`, with `image_id`, `path` and `content_hash`."""
        folder = folder or self.settings.unlabelled
        assert folder
        images = list_images(mirror_of(self.cache).photos(folder))
        return images.assign(content_hash=content_hashes(self.cache.memos / "unlabelled_hashes", images.path.tolist()))

    def files(self) -> Artifact[FileCounts]:
        return self._joined_files([source.files() for source in self.sources])

    def listed_files(self) -> Artifact[FileCounts]:
        return self._joined_files([source.listed_files() for source in self.sources])

    def annotations(self) -> Artifact[LabelCounts]:
        parts: list[Artifact[LabelCounts]] = [source.annotations() for source in self.sources]
        return self.cache.build("annotations", JoinLabels(parts)) if self.settings.sources else parts[0]

    def masks(self) -> Artifact[MaskFacts]:
        parts = {source.name: DecodedSource(source.masks(), source.settings.split) for source in self.sources}
        photos = Photos([part.masks for part in parts.values()])
        written = [name for masks in photos.sources for name in masks.facts.written_classes]
        for settings in (self.settings, *(source.settings for source in self.sources)):
            check_kept(settings.classes or (), written)
        if not self.settings.sources:
            return photos.sources[0]
        stage = MergeSources(self.annotations(), parts, self.copies(photos), self.settings.classes)
        return self.cache.build("masks", stage)

    def photos(self) -> Photos:
        """With those that only correct another source's labels."""
        return Photos([source.masks() for source in self.sources])

    def copies(self, photos: Photos) -> Artifact[CopyFacts]:
        stage = FindCopies(photos, same_bytes_only=self.settings.duplicates == "identical")
        return self.cache.build("_copies", stage)  # a name that no model can take

    def splits(self) -> SplitDataset:
        """New images are dealt and remembered first. The stage then only writes down what the state says."""
        decoded = self._decoded()
        masks = decoded.masks
        pins = self._pins()
        with self.state.locked("memory"):
            if not self.state.read(ClassIds.FILE, ClassIds) or not has_memory(self.state):
                self.store.require_writable()
                self._take_over_earlier_state(masks)
            stage = self._split_stage(decoded, pins)
            if not self.cache.holds("splits", stage):
                self.store.require_writable()
                Pictures(self.state).learn(self._signatures(), decoded.same_pictures())
                self._remember(self._split_stage(decoded, pins).deal())
                stage = self._split_stage(decoded, pins)
            return SplitDataset(self.cache.build("splits", stage), masks)

    def audit(self, *, accept_shrink: bool = False) -> Artifact[AuditFacts]:
        artifact = self._audit(self.splits(), accept_shrink=accept_shrink)
        if accept_shrink and self.cache.was_built("profile"):  # which may say that training is blocked
            self.profile()
        return artifact

    def first_audit(self) -> tuple[list[Finding], pd.DataFrame]:
        """The findings and the problems that a first run would give. Nothing is remembered."""
        decoded = self._decoded()
        no_memory = Remembered(self.settings.part(SplitSettings), None, None, None, [], [])
        stage = AssignSplits(decoded, no_memory, self._pins())
        dealt = stage.deal()
        problems = stage.problems(dealt).to_pandas()
        census = Census.of(dealt.images, decoded.objects)
        facts = decoded.masks.facts
        limit = self.settings.max_dropped
        return audit(dealt.images, decoded.objects, problems, facts, limit, not_shrunk(census, census), {}), problems

    def audited(self) -> SplitDataset:
        """The split dataset, if it passes. Dagster enforces a blocking check only within one run."""
        data = self.splits()
        if failed := self._audit(data).facts.blocking:
            raise UserError(f"{self.name} failed its audit: {'; '.join(finding.summary for finding in failed)}.")
        return data

    def train_subset(self, data: SplitDataset) -> Subset:
        """What training reads, with the masks that `masks_from_boxes` asks for."""
        train = data.subset("train", "anonymous")
        asking = [source.name for source in self.sources if source.settings.masks_from_boxes]
        if not asking:
            self.cache.forget(BOX_MASKS)
            return train
        images = data.splits.table("images").query("split == 'train'")
        photos = images.loc[images.source.isin(asking) | images.corrected_by.isin(asking), ["content_hash"]]
        stage = SegmentBoxes(train, photos.sort_values("content_hash"), SAM_TINY)
        return replace(train, made_masks=self.cache.build(BOX_MASKS, stage))

    def profile(self) -> tuple[Artifact[Facts], Path]:
        artifact = self.cache.build("profile", WriteProfile(self.name, self.described(), self.audit()))
        return artifact, self.reports.publish(artifact.folder / PAGE_FILE, "profile.html")

    def dataset(self) -> Dataset:
        """The whole split dataset, in memory. Images that are set aside have no split."""
        return with_competition(self.splits().load(), self.settings.competition)

    def described(self) -> Described:
        data = self.splits()
        origins = []
        for source in self.sources:
            files = source.listed_files().facts
            place = source.settings.source or source.settings.path
            origins.append(Origin(source.name, files.format, files.root, str(place) if place else None))
        return Described(data, origins)

    def class_ids(self, classes: Collection[str], attributes: Collection[str]) -> ClassIds:
        """The ids under which results give these names, which today's labels may no longer have."""
        self.splits()  # which brings the labels' own ids into the state
        known = ClassIds.updated(self.state, dict.fromkeys(classes), dict.fromkeys(attributes))
        return ClassIds(
            classes={name: known.classes[name] for name in classes},
            attributes={name: known.attributes[name] for name in attributes},
        )

    def remember_as_trained_on(self, data: SplitDataset) -> None:
        """An image that a pin put in train stays there once a model has trained on it, even if the pin goes."""
        if self.settings.splits:
            images = data.splits.table("images", ASSIGNMENTS.names)
            self._split_memory.remember(images[images.split == "train"])

    def find_former_self(self) -> None:
        """For a command that only reads: if the dataset may have been renamed, take the steps that would tell."""
        if not has_memory(self.state) and (self.settings.renamed_from or self._orphans()):
            with self.state.locked("run"):
                self.files()
                self.splits()

    @property
    def _split_memory(self) -> SplitMemory:
        return SplitMemory(self.state, self.settings.part(SplitSettings))

    def _remember(self, dealt: Dealt) -> None:
        self._split_memory.remember_group_keys(dealt.group_keys)
        self._split_memory.remember(dealt.to_remember)

    def _joined_files(self, parts: list[Artifact[FileCounts]]) -> Artifact[FileCounts]:
        return self.cache.build("files", JoinFiles(parts)) if self.settings.sources else parts[0]

    def _decoded(self) -> Decoded:
        return Decoded(self.masks(), self.copies(self.photos()))

    def _pins(self) -> HashedFile | None:
        return HashedFile.of(self.settings.splits) if self.settings.splits else None

    def _split_stage(self, decoded: Decoded, pins: HashedFile | None) -> AssignSplits:
        labels = decoded.masks.facts
        ids = ClassIds.updated(self.state, labels.class_ids, labels.attribute_ids, self.settings.renames)
        links = None if self.settings.duplicates == "identical" else Pictures(self.state).snapshot()
        memory = self._split_memory
        remembered = Remembered(
            memory.settings, memory.snapshot(), memory.group_keys(), links, list(ids.classes), list(ids.attributes)
        )
        return AssignSplits(decoded, remembered, pins)

    def _signatures(self) -> Signatures:
        return signatures_of(self.photos().table(), signature_memo(self.cache.memos))

    def _take_over_earlier_state(self, masks: Artifact[MaskFacts]) -> None:
        """That of a former name, or of format 1."""
        if not has_memory(self.state):
            if former := self._former_self(masks):
                renaming.take_over(former, self.state)
            elif (self.state.folder / ACCEPTED_FILE).exists():
                raise DamagedError(
                    f"The split memory is missing from {self.state.folder}. Restore it from a backup, "
                    f"or delete {ACCEPTED_FILE} there to deal the splits afresh."
                )
        upgrade(self.state)

    def _former_self(self, masks: Artifact[MaskFacts]) -> State | None:
        orphans = self._orphans()
        recognised = renaming.recognise(orphans, self._signatures(), masks.facts.class_ids) if orphans else None
        if not self.settings.renamed_from:
            return recognised
        named = State(self.store, self.settings.renamed_from)
        if has_memory(named):  # the setting may be left over from an earlier renaming
            return recognised if recognised and renaming.descends(recognised, named) else named
        if orphans and not recognised:  # in an empty store, as on a CI runner, there is nothing to take over
            raise UserError(
                f"`renamed_from` of {self.name} is {named.dataset!r}, which the store does not have. "
                f"Its former datasets are {', '.join(orphan.dataset for orphan in orphans)}."
            )
        return recognised

    def _orphans(self) -> list[State]:
        return renaming.orphans(self.state, self.project.datasets)

    def _audit(self, data: SplitDataset, *, accept_shrink: bool = False) -> Artifact[AuditFacts]:
        census = data.splits.facts.census
        accepted = None if accept_shrink else self.state.read(ACCEPTED_FILE, Census)
        shrinkage = not_shrunk(census, accepted or census, renamed=self.settings.renames)
        sizes = {name: InputSize(model.fixed_image_size, model.tile) for name, model in self.settings.networks.items()}
        artifact = self.cache.build("audit", Audit(data, self.settings.max_dropped, shrinkage, sizes))
        if not artifact.facts.blocking:
            self.state.write(ACCEPTED_FILE, census)
        return artifact
