"""A dataset's steps, from its files to its profile."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from detection_assets.datasets import archives
from detection_assets.datasets.annotations import AnnotationFacts
from detection_assets.datasets.audit import Census, Finding, audit, not_shrunk
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.duplicates import signature
from detection_assets.datasets.photos import list_images
from detection_assets.datasets.splits import Assignment
from detection_assets.errors import DamagedError, UserError
from detection_assets.formats.loading import find_files
from detection_assets.formats.registry import DEMO
from detection_assets.formats.submission import with_competition
from detection_assets.project import DatasetSettings, Project, load_project
from detection_assets.reports.profile_report import Source
from detection_assets.settings.datasets import DecodingSettings, LabelSettings, SplitSettings
from detection_assets.stages.ingest import (
    DecodeMasks,
    FetchSource,
    FileFacts,
    ListFiles,
    MaskFacts,
    Photos,
    ReadLabels,
    Scan,
    Unpack,
)
from detection_assets.stages.reports import PAGE_FILE, Described, WriteProfile
from detection_assets.stages.splitting import (
    AssignSplits,
    Audit,
    AuditFacts,
    CopyFacts,
    Decoded,
    FindCopies,
    InputSize,
    Remembered,
    signature_memo,
)
from detection_assets.stages.subsets import SplitDataset
from detection_assets.state import renaming
from detection_assets.state.class_ids import ClassIds
from detection_assets.state.folder import ACCEPTED_FILE, State
from detection_assets.state.pictures import Pictures
from detection_assets.state.split_memory import SplitMemory, has_memory
from detection_assets.state.upgrade import upgrade
from detection_assets.store.atomic import copy_file
from detection_assets.store.cache import Cache, SourceCache
from detection_assets.store.files import HashedFile, content_hashes
from detection_assets.store.root import Store
from detection_assets.store.stage import Artifact, Facts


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

    def scan(self) -> Scan:
        """The dataset's files as they are now, with their content hashes."""
        path = self._unpacked("_archive", self.settings.path) or self._fetched_source()
        images = self._unpacked("_image_archive", self.settings.images)
        found = find_files(path, self.settings.model_copy(update={"images": images}))
        if not found.photos:
            hint = "; ".join(found.unread.values()) or "If they lie elsewhere, set `images`"
            raise UserError(f"No images were found in {found.image_root}. {hint}.")
        roles = dict.fromkeys(found.photos, "photo") | dict.fromkeys(found.label_files, "labels")
        self.store.claim()
        hashes = content_hashes(self.cache.memos / "hashes", roles)
        return Scan.of(found, pd.DataFrame({"path": list(roles), "role": list(roles.values()), "content_hash": hashes}))

    def scan_unlabelled(self) -> pd.DataFrame:
        """The `unlabelled` folder's images, with `image_id`, `path` and `content_hash`."""
        assert self.settings.unlabelled
        images = list_images(self.settings.unlabelled)
        return images.assign(content_hash=content_hashes(self.cache.memos / "unlabelled_hashes", images.path))

    def files(self) -> Artifact[FileFacts]:
        return self.cache.build("files", ListFiles(self.scan()))

    def listed_files(self) -> Artifact[FileFacts]:
        """The files as they were last listed, so that all of a run's steps see the same ones."""
        if self.cache.was_built("files"):
            with suppress(DamagedError):
                return self.cache.current("files", FileFacts)
        return self.files()

    def annotations(self) -> Artifact[AnnotationFacts]:
        return self.cache.build("annotations", ReadLabels(self.listed_files(), self.settings.part(LabelSettings)))

    def masks(self) -> Artifact[MaskFacts]:
        return self.cache.build("masks", DecodeMasks(self.annotations(), self.settings.part(DecodingSettings)))

    def copies(self, masks: Artifact[MaskFacts]) -> Artifact[CopyFacts]:
        stage = FindCopies(Photos(masks), same_bytes_only=self.settings.duplicates == "identical")
        return self.cache.build("_copies", stage)  # a name that no model can take

    def splits(self) -> SplitDataset:
        """New images are dealt and remembered first. The stage then only writes down what the state says."""
        masks = self.masks()
        decoded = Decoded(masks, self.copies(masks))
        pins = self._pins()
        with self.state.locked("memory"):
            if not self.state.read(ClassIds.FILE, ClassIds) or not has_memory(self.state):
                self.store.require_writable()
                self._take_over_earlier_state(masks)
            stage = self._split_stage(decoded, pins)
            if not self.cache.holds("splits", stage):
                self.store.require_writable()
                Pictures(self.state).learn(self._signatures(masks), decoded.pairs(same=True))
                dealt = self._split_stage(decoded, pins).deal()
                self._split_memory.remember_group_keys(dealt.group_keys)
                self._split_memory.remember(dealt.to_remember)
                stage = self._split_stage(decoded, pins)
            return SplitDataset(self.cache.build("splits", stage), masks)

    def audit(self, *, accept_shrink: bool = False) -> Artifact[AuditFacts]:
        return self._audit(self.splits(), accept_shrink=accept_shrink)

    def first_audit(self) -> tuple[list[Finding], pd.DataFrame]:
        """The findings and the problems that a first run would give. Nothing is remembered."""
        masks = self.masks()
        no_memory = Remembered(self.settings.part(SplitSettings), None, None, None, [], [])
        dataset, problems = AssignSplits(Decoded(masks, self.copies(masks)), no_memory, self._pins()).outcome()
        census = Census.of(dataset)
        shrinkage = not_shrunk(census, census)
        rows = problems.to_pandas()
        return audit(dataset, rows, masks.facts, self.settings.max_dropped, shrinkage, framings={}), rows

    def audited(self) -> SplitDataset:
        """The split dataset, if it passes. Dagster enforces a blocking check only within one run."""
        data = self.splits()
        if failed := self._audit(data).facts.blocking:
            raise UserError(f"{self.name} failed its audit: {'; '.join(finding.summary for finding in failed)}.")
        return data

    def profile(self) -> tuple[Artifact[Facts], Path]:
        artifact = self.cache.build("profile", WriteProfile(self.name, self.described()))
        return artifact, self.publish(artifact.folder / PAGE_FILE, "profile.html")

    def dataset(self) -> Dataset:
        """The whole split dataset, in memory. Images that are set aside have no split."""
        return with_competition(self.splits().load(), self.settings.competition)

    def described(self) -> Described:
        data = self.splits()
        files = self.listed_files().facts
        origin = f"in {self.settings.source or self.settings.path}"
        return Described(data, Source(files.format, files.root, origin, synthetic=self.settings.format == DEMO))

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
            images = data.splits.table("images", list(Assignment._fields))
            self._split_memory.remember(map(Assignment._make, images[images.split == "train"].to_numpy().tolist()))

    def find_former_self(self) -> None:
        """For a command that only reads: if the dataset may have been renamed, take the steps that would tell."""
        if not has_memory(self.state) and (self.settings.renamed_from or self._orphans()):
            with self.state.locked("run"):
                self.files()
                self.splits()

    def publish(self, page: Path, name: str) -> Path:
        """Copy a page to `<output>/reports`."""
        target = self.store.root / "reports" / self.name / name
        copy_file(page, target)
        return target

    @property
    def _split_memory(self) -> SplitMemory:
        return SplitMemory(self.state, self.settings.part(SplitSettings))

    def _pins(self) -> HashedFile | None:
        return HashedFile.of(self.settings.splits) if self.settings.splits else None

    def _split_stage(self, decoded: Decoded, pins: HashedFile | None) -> AssignSplits:
        labels = decoded.masks.facts
        ids = ClassIds.updated(self.state, labels.class_ids, labels.attribute_ids, self.settings.rename_classes)
        links = None if self.settings.duplicates == "identical" else Pictures(self.state).snapshot()
        memory = self._split_memory
        remembered = Remembered(
            memory.settings, memory.snapshot(), memory.group_keys(), links, list(ids.classes), list(ids.attributes)
        )
        return AssignSplits(decoded, remembered, pins)

    def _signatures(self, masks: Artifact[MaskFacts]) -> dict[str, bytes]:
        return signature_memo(self.cache.memos).map(signature, Photos(masks).files())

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
        recognised = renaming.recognise(orphans, self._signatures(masks), masks.facts.class_ids) if orphans else None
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
        shrinkage = not_shrunk(census, accepted or census, renamed=self.settings.rename_classes)
        sizes = {name: InputSize(model.fixed_image_size, model.tile) for name, model in self.settings.networks.items()}
        artifact = self.cache.build("audit", Audit(data, self.settings.max_dropped, shrinkage, sizes))
        if not artifact.facts.blocking:
            self.state.write(ACCEPTED_FILE, census)
        return artifact

    def _unpacked(self, name: str, place: Path | None) -> Path | None:
        """An archive's contents, which the cache keeps under `name`. Any other place is itself."""
        if not (place and archives.is_archive(place)):
            return place
        self.store.claim()
        [content_hash] = content_hashes(self.cache.memos / f"{name}_hash", [str(place)])
        return archives.contents(self.cache.build(name, Unpack(HashedFile(str(place), content_hash))).folder / "data")

    def _fetched_source(self) -> Path:
        """A public set or the demo, downloaded or generated on first use."""
        source = self.settings.source
        return SourceCache(self.store, "_sources").build(source or DEMO, FetchSource(source)).folder / "data"
