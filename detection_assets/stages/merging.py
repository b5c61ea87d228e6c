"""What stands for a dataset's `files`, `annotations` and `masks` where it has several sources."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from detection_assets.datasets.annotations import LabelCounts
from detection_assets.datasets.masks import Losses, SourceFacts
from detection_assets.datasets.merging import Source, merge
from detection_assets.stages.copies import CopyFacts
from detection_assets.stages.ingest import FileCounts, MaskFacts, photos_digest
from detection_assets.store import tables
from detection_assets.store.stage import Artifact, Stage, Workspace


@dataclass(frozen=True)
class JoinFiles(Stage[FileCounts]):
    sources: list[Artifact[FileCounts]]

    def run(self, work: Workspace) -> FileCounts:
        tables.write_table(work.folder / "files.parquet", _stacked(self.sources, "files"))
        return FileCounts(
            format=", ".join(dict.fromkeys(source.facts.format for source in self.sources)),
            **_sums([source.facts for source in self.sources], "photos", "label_files"),
        )


@dataclass(frozen=True)
class JoinLabels(Stage[LabelCounts]):
    sources: list[Artifact[LabelCounts]]

    def run(self, work: Workspace) -> LabelCounts:
        tables.write_table(work.folder / "problems.parquet", _stacked(self.sources, "problems"))
        return LabelCounts(**_sums([source.facts for source in self.sources], *LabelCounts.model_fields))


@dataclass(frozen=True)
class DecodedSource:
    masks: Artifact[MaskFacts]
    split: str | None = None  # of all its images, in place of what its labels give


@dataclass(frozen=True)
class MergeSources(Stage[MaskFacts]):
    annotations: Artifact[LabelCounts]  # of them all
    sources: dict[str, DecodedSource]
    copies: Artifact[CopyFacts]
    classes: list[str] | None = None  # to keep

    def run(self, work: Workspace) -> MaskFacts:
        parts = [source.masks for source in self.sources.values()]
        facts = {name: source.masks.facts for name, source in self.sources.items()}
        pairs = self.copies.table("pairs")
        merged = merge(
            list(map(self._loaded, self.sources)), pairs[pairs.same], self.classes, work.folder / "instances.parquet"
        )
        problems = pa.concat_tables([_stacked(parts, "problems"), tables.from_rows(merged.problems, tables.PROBLEMS)])
        tables.write_table(work.folder / "images.parquet", merged.images, tables.IMAGES)
        tables.write_table(work.folder / "problems.parquet", problems)
        tables.write_table(work.folder / "lost_images.parquet", pd.concat(part.table("lost_images") for part in parts))
        return MaskFacts(
            images=len(merged.images),
            objects=merged.objects,
            with_masks=merged.with_masks,
            problems=len(problems),
            losses=Losses(**_sums([own.losses for own in facts.values()], *Losses.model_fields)),
            doubts=[f"In the source {name}: {doubt}" for name, own in facts.items() for doubt in own.doubts],
            class_ids=merged.class_ids,
            attribute_ids=merged.attribute_ids,
            dialect=parts[0].facts.dialect,
            written_classes=list(dict.fromkeys(name for own in facts.values() for name in own.written_classes)),
            sources={
                name: SourceFacts(classes=merged.classes[name], corrections=merged.corrections[name], losses=own.losses)
                for name, own in facts.items()
            },
            images_opened=sum(own.images_opened for own in facts.values()),
            photos_digest=photos_digest(merged.images.content_hash),
        )

    def _loaded(self, name: str) -> Source:
        source = self.sources[name]
        images = source.masks.table("images")
        images = images.assign(split=source.split) if source.split else images
        facts = source.masks.facts
        return Source(name, images, source.masks.folder / "instances.parquet", facts.class_ids, facts.attribute_ids)


def _stacked(artifacts: list[Artifact[Any]], table: str) -> pa.Table:
    return pa.concat_tables(pq.ParquetFile(artifact.folder / f"{table}.parquet").read() for artifact in artifacts)


def _sums(records: list[Any], *fields: str) -> dict[str, Any]:
    return {field: sum(getattr(record, field) for record in records) for field in fields}
