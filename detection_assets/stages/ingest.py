"""From a dataset's files to clean masks and boxes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from detection_assets.datasets import archives
from detection_assets.datasets.annotations import AnnotationFacts
from detection_assets.datasets.images import ImageHeader, inspect_image
from detection_assets.datasets.masks import DecodedFacts, decode_labels
from detection_assets.formats import demo, public
from detection_assets.formats.loading import DatasetFiles, read_labels
from detection_assets.formats.registry import readers
from detection_assets.settings.datasets import DecodingSettings, LabelSettings, PublicSource
from detection_assets.store import tables
from detection_assets.store.files import HashedFile, unchanged
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.memos import Memo
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace


@dataclass(frozen=True)
class FetchSource(Stage[Facts]):
    """A dataset that is not the user's own, in `data`. Its memos are the downloaded archives."""

    source: PublicSource | None  # None: the demo

    def run(self, work: Workspace) -> Facts:
        if self.source:
            public.fetch(self.source, work.folder / "data", work.memos)
        else:
            demo.generate(work.folder / "data")
        return Facts()


@dataclass(frozen=True)
class Unpack(Stage[Facts]):
    """An archive's contents, in `data`."""

    archive: HashedFile

    def run(self, work: Workspace) -> Facts:
        archives.unpack(Path(self.archive.path), work.folder / "data")
        return Facts()


class FileCounts(Facts):
    format: str
    photos: int
    label_files: int


class FileFacts(FileCounts):
    reader_revision: int = 1
    root: str
    image_root: str
    unread: dict[str, str] = {}  # as `unread_media` gives them


@dataclass(frozen=True)
class Scan:
    """A dataset's files as they stood at one moment."""

    files: pd.DataFrame  # with the columns of `FILES`
    facts: FileFacts

    @classmethod
    def of(cls, found: DatasetFiles, files: pd.DataFrame) -> Self:
        facts = FileFacts(
            format=found.format,
            reader_revision=getattr(readers()[found.format], "REVISION", 1),
            root=found.root,
            image_root=found.image_root,
            photos=len(found.photos),
            label_files=len(found.label_files),
            unread=found.unread,
        )
        return cls(files, facts)


@dataclass(frozen=True)
class ListFiles(Stage[FileFacts]):
    scan: Scan

    def run(self, work: Workspace) -> FileFacts:
        tables.write_table(work.folder / "files.parquet", self.scan.files, tables.FILES)
        return self.scan.facts


@dataclass(frozen=True)
class ReadLabels(Stage[AnnotationFacts]):
    revision = 2

    files: Artifact[FileFacts]
    settings: LabelSettings

    def run(self, work: Workspace) -> AnnotationFacts:
        listed = self.files.table("files")
        labels = listed[listed.role == "labels"]
        photos = listed[listed.role == "photo"]
        facts = self.files.facts
        files = DatasetFiles(
            facts.format, facts.root, facts.image_root, labels.path.tolist(), photos.path.tolist(), facts.unread
        )
        tables.write_table(work.folder / "photos.parquet", photos, tables.FILES)
        with unchanged(list(map(HashedFile, files.label_files, labels.content_hash.tolist()))):
            return read_labels(files, self.settings, work.folder)


class MaskFacts(DecodedFacts):
    images_opened: int
    photos_digest: str  # of the usable photos' contents


@dataclass(frozen=True)
class DecodeMasks(Stage[MaskFacts]):
    revision = 3

    annotations: Artifact[AnnotationFacts]
    settings: DecodingSettings
    source: str  # its name

    def run(self, work: Workspace) -> MaskFacts:
        photos = self.annotations.table("photos")
        photos = photos[photos.path.isin(self.annotations.table("images", ["path"]).path)]
        hashes = dict(zip(photos.path.tolist(), photos.content_hash.tolist(), strict=True))
        memo = Memo(work.memos / "headers-2", ImageHeader)
        by_hash = memo.map(inspect_image, {content: HashedFile(path, content) for path, content in hashes.items()})
        headers = {path: by_hash[content] for path, content in hashes.items()}
        facts = decode_labels(
            self.annotations.folder,
            self.annotations.facts,
            headers,
            self.settings,
            work.folder,
            content_hashes=hashes,
            source=self.source,
        )
        usable = tables.read_table(work.folder / "images.parquet", ["content_hash"]).content_hash
        return MaskFacts(**dict(facts), images_opened=memo.misses, photos_digest=fingerprint(sorted(set(usable))))


@dataclass(frozen=True)
class Photos:
    """A dataset's usable photos as an input: their contents, whatever their names, order and labels."""

    sources: list[Artifact[MaskFacts]]

    def identity(self) -> list[str]:
        return [masks.facts.photos_digest for masks in self.sources]

    def files(self) -> dict[str, HashedFile]:
        """One file for each content hash, in the hashes' order."""
        images = pd.concat(masks.table("images", ["content_hash", "path"]) for masks in self.sources)
        images = images.sort_values("content_hash")
        pairs = zip(images.content_hash.tolist(), images.path.tolist(), strict=True)
        return {content_hash: HashedFile(path, content_hash) for content_hash, path in pairs}
