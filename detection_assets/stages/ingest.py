"""From a dataset's files to clean masks and boxes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from detection_assets.datasets import archives
from detection_assets.datasets.annotations import AnnotationFacts
from detection_assets.datasets.images import ImageFile, ImageHeader, image_files, inspect_image
from detection_assets.datasets.masks import DecodedFacts, decode_labels
from detection_assets.formats import demo, public
from detection_assets.formats.loading import DatasetFiles, read_labels
from detection_assets.formats.registry import readers
from detection_assets.settings.datasets import DecodingSettings, LabelSettings, PublicSource
from detection_assets.store import tables
from detection_assets.store.files import HashedFile, unchanged
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.memos import Memo, Result, in_threads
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
    revision = 3

    files: Artifact[FileFacts]
    settings: LabelSettings

    def run(self, work: Workspace) -> AnnotationFacts:
        tables.write_table(work.folder / "photos.parquet", self._listed("photo", "path", "content_hash"))
        facts = self.files.facts
        labels, photos = (self._listed(role, "path").path.tolist() for role in ("labels", "photo"))
        files = DatasetFiles(facts.format, facts.root, facts.image_root, labels, photos, facts.unread)
        with unchanged(labels, self._listed("labels", "content_hash").content_hash):
            return read_labels(files, self.settings, work.folder)

    def _listed(self, role: str, *columns: str) -> pd.DataFrame:
        return tables.read_rows(self.files.folder / "files.parquet", "role", [role], list(columns))


class MaskFacts(DecodedFacts):
    images_opened: int
    photos_digest: str  # of the usable photos' contents


@dataclass(frozen=True)
class DecodeMasks(Stage[MaskFacts]):
    revision = 4

    annotations: Artifact[AnnotationFacts]
    settings: DecodingSettings
    source: str  # its name

    def run(self, work: Workspace) -> MaskFacts:
        memo = Memo(work.memos / "headers-2", ImageHeader)
        written = self.annotations
        facts = decode_labels(
            written.folder, written.facts, self._photos(memo), self.settings, work.folder, source=self.source
        )
        usable = tables.read_table(work.folder / "images.parquet", ["content_hash"]).content_hash
        return MaskFacts(**dict(facts), images_opened=memo.misses, photos_digest=photos_digest(usable))

    def _photos(self, memo: Memo[ImageHeader]) -> pd.DataFrame:
        """The labelled ones, with their headers."""
        photos = self.annotations.table("photos")
        photos = photos[tables.positions(photos.path, self.annotations.table("images", ["path"]).path) >= 0]
        distinct = photos.drop_duplicates("content_hash")
        headers = memo.results(on_photos(inspect_image, distinct), distinct.content_hash.tolist())
        rows = tables.positions(photos.content_hash, distinct.content_hash)
        return pd.DataFrame(headers, columns=ImageHeader._fields).iloc[rows].set_axis(photos.index).join(photos)


def photos_digest(hashes: pd.Series) -> str:
    return fingerprint(hashes.drop_duplicates().sort_values().to_frame())


def on_photos(work: Callable[[ImageFile], Result], photos: pd.DataFrame) -> Callable[[list[int]], list[Result]]:
    """A memo's work, whose keys are the photos' hashes."""
    return lambda rows: in_threads(work, image_files(photos.iloc[rows]))


@dataclass(frozen=True)
class Photos:
    """A dataset's usable photos as an input: their contents, whatever their names, order and labels."""

    sources: list[Artifact[MaskFacts]]

    def identity(self) -> list[str]:
        return [masks.facts.photos_digest for masks in self.sources]

    def table(self) -> pd.DataFrame:
        """Each `content_hash` in order, with one `path`."""
        images = pd.concat(masks.table("images", ["content_hash", "path"]) for masks in self.sources)
        return images.drop_duplicates("content_hash").sort_values("content_hash", ignore_index=True)
