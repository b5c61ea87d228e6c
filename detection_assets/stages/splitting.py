"""Finding copies, dealing the splits, and the audit."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from detection_assets.datasets.audit import NEVER_LABELLED, Census, Finding, audit
from detection_assets.datasets.dataset import Dataset, LabelIds
from detection_assets.datasets.duplicates import same_in_detail, signature, similar_pairs
from detection_assets.datasets.masks import read_decoded
from detection_assets.datasets.profile import suggested_image_size
from detection_assets.datasets.split_file import read_split_file
from detection_assets.datasets.splits import (
    Assignment,
    Dealt,
    Likenesses,
    assign_splits,
    connected_components,
)
from detection_assets.geometry.framing import Framing
from detection_assets.settings.datasets import SplitSettings
from detection_assets.stages.ingest import MaskFacts, Photos
from detection_assets.stages.subsets import SplitDataset, SplitFacts, digests
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.memos import Memo
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace


def signature_memo(memos: Path) -> Memo[bytes]:
    return Memo(memos / "signatures-2", bytes)


class CopyFacts(Facts):
    undecodable: list[str]  # content hashes
    images_decoded: int


@dataclass(frozen=True)
class FindCopies(Stage[CopyFacts]):
    """The pairs of photos that are the same picture, or nearly so."""

    revision = 3

    photos: Photos
    same_bytes_only: bool = False

    def run(self, work: Workspace) -> CopyFacts:
        files = self.photos.files()
        memo = signature_memo(work.memos)
        signatures = memo.map(signature, files)
        hashes = [content_hash for content_hash in files if signatures[content_hash]]
        matches, near = similar_pairs([signatures[content_hash] for content_hash in hashes])
        if self.same_bytes_only:
            confirmed = [False] * len(matches)
        else:
            confirmed = same_in_detail([files[content_hash] for content_hash in hashes], matches)
        verdicts = [*zip(matches, confirmed, strict=True), *((match, False) for match in near)]
        rows = [(hashes[match.first], hashes[match.second], same, match.exif_orientation) for match, same in verdicts]
        tables.write_table(work.folder / "pairs.parquet", tables.from_rows(rows, tables.SIMILAR_PAIRS))
        return CopyFacts(undecodable=sorted(files.keys() - set(hashes)), images_decoded=memo.misses)


@dataclass(frozen=True)
class Decoded:
    """A dataset's labels, with what is known of its photos' pixels."""

    masks: Artifact[MaskFacts]
    copies: Artifact[CopyFacts]

    def pairs(self, *, same: bool) -> list[tuple[str, str]]:
        pairs = self.copies.table("pairs")
        return list(pairs.loc[pairs.same == same, ["first", "second"]].itertuples(index=False, name=None))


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
    revision = 3

    decoded: Decoded
    remembered: Remembered
    pins: HashedFile | None = None  # the `splits:` file

    def deal(self) -> Dealt:
        remembered = map(Assignment._make, _rows(self.remembered.assignments))
        pins = read_split_file(self.pins.path, self._dataset.images, self._unusable()) if self.pins else []
        return assign_splits(self._dataset, self._likenesses, remembered, pins, self.remembered.settings)

    def outcome(self) -> tuple[Dataset, pa.Table]:
        """The split dataset, and all its problems."""
        images, aliases, new_problems, _, _ = self.deal()
        earlier_problems = pq.ParquetFile(self.decoded.masks.folder / "problems.parquet").read()
        dataset = replace(
            self._dataset,
            images=images,
            aliases=aliases,
            class_ids=_in_order(self._dataset.class_ids, self.remembered.class_order),
            attribute_ids=_in_order(self._dataset.attribute_ids, self.remembered.attribute_order),
        )
        return dataset, pa.concat_tables([earlier_problems, tables.from_rows(new_problems, tables.PROBLEMS)])

    def run(self, work: Workspace) -> SplitFacts:
        dataset, problems = self.outcome()
        images = dataset.images
        tables.write_table(work.folder / "problems.parquet", problems)
        tables.write_table(work.folder / "images.parquet", images, tables.IMAGES)
        tables.write_table(work.folder / "groups.parquet", images[["image_id", "group"]])
        tables.write_table(work.folder / "aliases.parquet", dataset.aliases, tables.ALIASES)
        counts = images.split.value_counts()
        return SplitFacts(
            train=counts.get("train", 0),
            val=counts.get("val", 0),
            test=counts.get("test", 0),
            set_aside=images.split.isna().sum() + self._photos_left_out(problems),
            census=Census.of(dataset.split(*tables.SPLITS)),
            class_ids=dataset.class_ids,
            attribute_ids=dataset.attribute_ids,
            digests=digests(dataset),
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

    @cached_property
    def _dataset(self) -> Dataset:
        return read_decoded(self.decoded.masks.folder, self.decoded.masks.facts)

    @cached_property
    def _likenesses(self) -> Likenesses:
        return Likenesses(
            undecodable=set(self.decoded.copies.facts.undecodable),
            same=self.decoded.pairs(same=True),
            near=self.decoded.pairs(same=False),
            picture_of=connected_components(_rows(self.remembered.links)),
            group_key_of=dict(_rows(self.remembered.group_keys)),
        )


class InputSize(NamedTuple):
    image_size: int | None  # None: the suggested one
    tile: int | None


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
        dataset = self.data.load()
        suggested = suggested_image_size(dataset.split("train"))
        framings = {name: Framing(size.image_size or suggested, size.tile) for name, size in self.input_sizes.items()}
        problems = self.data.splits.table("problems")
        decoded = self.data.masks.facts
        return AuditFacts(findings=audit(dataset, problems, decoded, self.max_dropped, self.shrinkage, framings))


def _rows(file: HashedFile | None) -> list[Any]:
    """The rows of a table in the state, as tuples."""
    return tables.read_state_rows(file.path, file.read_bytes()) if file else []


def _in_order(ids: LabelIds, order: list[str]) -> LabelIds:
    return {name: ids[name] for name in order if name in ids}
