"""One source's steps, from its files to its masks."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from detection_assets.datasets import archives
from detection_assets.datasets.annotations import AnnotationFacts
from detection_assets.datasets.mirror import Mirror
from detection_assets.errors import DamagedError, UserError
from detection_assets.formats.loading import find_files
from detection_assets.settings.datasets import DEMO, DecodingSettings, LabelSettings, SourceSettings
from detection_assets.stages.ingest import (
    DecodeMasks,
    FetchSource,
    FileFacts,
    ListFiles,
    MaskFacts,
    ReadLabels,
    Scan,
    Unpack,
)
from detection_assets.store.cache import Cache, PublicCache
from detection_assets.store.files import HashedFile, content_hashes
from detection_assets.store.stage import Artifact

SOURCE_PREFIX = "_source_"  # of its folders in the cache, where a dataset lists its sources


def mirror_of(cache: Cache) -> Mirror:
    def before_changing() -> None:
        cache.store.require_writable()
        cache.store.claim()

    return Mirror(cache.mirror, before_changing)


@dataclass(frozen=True)
class SourcePipeline:
    name: str
    settings: SourceSettings
    cache: Cache
    others: list[Path]  # the folders that are not its own, though they may lie within it

    def scan(self) -> Scan:
        """Its files as they are now, with their content hashes."""
        path, images = mirror_of(self.cache).dataset(self.settings.path, self.settings.images)
        path = self._unpacked("_archive", path) or self._fetched()
        found = find_files(path, self._unpacked("_image_archive", images), self.settings.format, skip=self.others)
        if not found.photos:
            hint = "; ".join(found.unread.values()) or "If they lie elsewhere, set `images`"
            raise UserError(f"No images were found in {found.image_root}. {hint}.")
        roles = dict.fromkeys(found.photos, "photo") | dict.fromkeys(found.label_files, "labels")
        self.cache.store.claim()
        paths = list(roles)
        files = pd.DataFrame({"path": paths, "role": list(roles.values())})
        return Scan.of(found, files.assign(content_hash=content_hashes(self.cache.memos / "hashes", paths)))

    def files(self) -> Artifact[FileFacts]:
        return self.cache.build(self._asset("files"), ListFiles(self.scan()))

    def listed_files(self) -> Artifact[FileFacts]:
        """The files as they were last listed, so that all of a run's steps see the same ones."""
        if self.cache.was_built(self._asset("files")):
            with suppress(DamagedError):  # or the dataset then had several sources
                return self.cache.current(self._asset("files"), FileFacts)
        return self.files()

    def annotations(self) -> Artifact[AnnotationFacts]:
        stage = ReadLabels(self.listed_files(), self.settings.part(LabelSettings))
        return self.cache.build(self._asset("annotations"), stage)

    def masks(self) -> Artifact[MaskFacts]:
        stage = DecodeMasks(self.annotations(), self.settings.part(DecodingSettings), self.name)
        return self.cache.build(self._asset("masks"), stage)

    def _asset(self, stage: str) -> str:
        return f"{self.cache.part}/{stage}" if self.cache.part else stage

    def _unpacked(self, name: str, place: Path | None) -> Path | None:
        """An archive's contents, which the cache keeps under `name`. Any other place is itself."""
        if not (place and archives.is_archive(place)):
            return place
        self.cache.store.claim()
        [content_hash] = content_hashes(self.cache.memos / f"{name}_hash", [str(place)])
        unpacked = self.cache.build(self._asset(name), Unpack(HashedFile(str(place), content_hash)))
        return archives.contents(unpacked.folder / "data")

    def _fetched(self) -> Path:
        """A public set or the demo, downloaded or generated on first use."""
        source = self.settings.source
        return PublicCache(self.cache.store, "_sources").build(source or DEMO, FetchSource(source)).folder / "data"
