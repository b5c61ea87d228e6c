"""Dealing the splits, and the audit."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from detection_assets.datasets.audit import NEVER_LABELLED, Census, Finding, InputSize, audit
from detection_assets.datasets.dataset import Dataset, LabelIds
from detection_assets.datasets.objects import read_objects
from detection_assets.datasets.split_file import read_split_file
from detection_assets.datasets.splits import Dealt, Likenesses, assign_splits, connected_components
from detection_assets.settings.datasets import SplitSettings
from detection_assets.stages.copies import CopyFacts
from detection_assets.stages.ingest import MaskFacts
from detection_assets.stages.subsets import SplitDataset, SplitFacts, digests
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace


@dataclass(frozen=True)
class Decoded:
    """A dataset's labels, with what is known of its photos' pixels."""

    masks: Artifact[MaskFacts]
    copies: Artifact[CopyFacts]

    def same_pictures(self) -> list[tuple[str, str]]:
        pairs = self.copies.table("pairs")
        return list(pairs.loc[pairs.same, ["first", "second"]].itertuples(index=False, name=None))

    @cached_property
    def images(self) -> pd.DataFrame:
        return self.masks.table("images")

    @cached_property
    def objects(self) -> pd.DataFrame:
        return read_objects(self.masks.folder / "instances.parquet", self.images, self.masks.facts.class_ids)


@dataclass(frozen=True)
class Remembered:
    """The state that splitting reads, as it stood when it was asked for."""

    settings: SplitSettings  # that this memory belongs to
    assignments: HashedFile | None  # a table of `ASSIGNMENTS`
    group_keys: HashedFile | None  # a table of `GROUP_KEYS`
    links: HashedFile | None  # a table of `LINKS`
    class_order: list[str]
    attribute_order: list[str]


@dataclass(frozen=True)
class AssignSplits(Stage[SplitFacts]):
    revision = 4

    decoded: Decoded
    remembered: Remembered
    pins: HashedFile | None = None  # the `splits:` file

    def deal(self) -> Dealt:
        images = self.decoded.images
        remembered = _table(self.remembered.assignments, tables.ASSIGNMENTS)
        pins = read_split_file(self.pins.path, images, self._unusable()) if self.pins else []
        pinned = tables.from_rows(pins, tables.ASSIGNMENTS).to_pandas()
        settings = self.remembered.settings
        return assign_splits(images, self.decoded.objects, self._likenesses(), remembered, pinned, settings)

    def problems(self, dealt: Dealt) -> pa.Table:
        """With those of the earlier stages."""
        earlier = pq.ParquetFile(self.decoded.masks.folder / "problems.parquet").read()
        return pa.concat_tables([earlier, tables.from_rows(dealt.problems, tables.PROBLEMS)])

    def run(self, work: Workspace) -> SplitFacts:
        dealt = self.deal()
        problems = self.problems(dealt)
        images = dealt.images
        tables.write_table(work.folder / "problems.parquet", problems)
        tables.write_table(work.folder / "images.parquet", images, tables.IMAGES)
        tables.write_table(work.folder / "groups.parquet", images[["image_id", "group"]])
        tables.write_table(work.folder / "aliases.parquet", dealt.aliases, tables.ALIASES)
        masks = self.decoded.masks
        class_ids = _in_order(masks.facts.class_ids, self.remembered.class_order)
        attribute_ids = _in_order(masks.facts.attribute_ids, self.remembered.attribute_order)
        no_objects = tables.INSTANCES.empty_table().to_pandas()
        dataset = Dataset(images, no_objects, class_ids, attribute_ids, aliases=dealt.aliases)
        counts = images.split.value_counts()
        return SplitFacts(
            train=counts.get("train", 0),
            val=counts.get("val", 0),
            test=counts.get("test", 0),
            set_aside=images.split.isna().sum() + self._photos_left_out(problems),
            census=Census.of(images, self.decoded.objects),
            class_ids=class_ids,
            attribute_ids=attribute_ids,
            digests=digests(dataset, self.decoded.objects, masks.folder / "instances.parquet"),
        )

    def _photos_left_out(self, problems: pa.Table) -> int:
        """Those without labels, and those whose labels or pixels are unusable."""
        unlabelled = problems["kind"].to_pandas().isin(NEVER_LABELLED).sum()
        return unlabelled + self.decoded.masks.table("lost_images").path.count()

    def _unusable(self) -> list[str]:
        """The names of the images that are set aside already."""
        problems = self.decoded.masks.table("problems", ["file"])
        lost = self.decoded.masks.table("lost_images")
        return [*problems.file.unique(), *lost.image_id.dropna(), *lost.path.dropna()]

    def _likenesses(self) -> Likenesses:
        links = self.remembered.links
        return Likenesses(
            undecodable=self.decoded.copies.facts.undecodable,
            pairs=self.decoded.copies.table("pairs"),
            picture_of=connected_components(tables.read_state_rows(links.path, links.read_bytes()) if links else []),
            group_keys=_table(self.remembered.group_keys, tables.GROUP_KEYS),
        )


class AuditFacts(Facts):
    findings: list[Finding]

    @property
    def blocking(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.blocks]


@dataclass(frozen=True)
class Audit(Stage[AuditFacts]):
    revision = 3

    data: SplitDataset
    max_dropped: float
    shrinkage: Finding
    input_sizes: dict[str, InputSize]  # by model

    def run(self, work: Workspace) -> AuditFacts:
        images = self.data.splits.table("images", ["image_id", "width", "height", "split"])
        decoded = self.data.masks.facts
        objects = read_objects(self.data.masks.folder / "instances.parquet", images, decoded.class_ids)
        problems = self.data.splits.table("problems")
        findings = audit(images, objects, problems, decoded, self.max_dropped, self.shrinkage, self.input_sizes)
        return AuditFacts(findings=findings)


def _table(file: HashedFile | None, schema: pa.Schema) -> pd.DataFrame:
    """One of the state's."""
    return (tables.read_state_table(file.path, file.read_bytes()) if file else schema.empty_table()).to_pandas()


def _in_order(ids: LabelIds, order: list[str]) -> LabelIds:
    return {name: ids[name] for name in order if name in ids}
