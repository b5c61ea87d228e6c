"""A dataset's stages, from its files to its audit. Each reads its parent's current artifact."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from detection_assets.datasets import audit
from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.duplicates import thumbnail
from detection_assets.datasets.images import inspect_image
from detection_assets.datasets.listing import Listing, list_dataset
from detection_assets.datasets.masks import decode_labels
from detection_assets.datasets.photos import list_images
from detection_assets.datasets.profile import framing_for
from detection_assets.datasets.splits import assign_splits, read_split_file
from detection_assets.errors import UserError
from detection_assets.formats import demo, public
from detection_assets.formats.catalogue import READERS, recognise
from detection_assets.formats.submission import with_competition
from detection_assets.pipeline.revisions import REVISIONS
from detection_assets.settings.project import DatasetSettings
from detection_assets.store import tables
from detection_assets.store.artifacts import Artifact, Facts, Store
from detection_assets.store.atomic import write_text
from detection_assets.store.cache import cached, content_hashes
from detection_assets.store.fingerprints import fingerprint


@dataclass(frozen=True)
class DatasetStages:
    store: Store
    name: str
    settings: DatasetSettings

    def current(self, stage: str) -> Artifact:
        return self.store.current(f"{self.name}/{stage}")

    def build(self, stage: str, inputs: Any, make: Any, *, force: bool = False) -> Artifact:
        return self.store.build(f"{self.name}/{stage}", _revised(stage, inputs), make, force=force)

    def built(self, stage: str, inputs: Any) -> Artifact | None:
        return self.store.built(f"{self.name}/{stage}", _revised(stage, inputs))

    def parent(self, artifact: Artifact, stage: str) -> Artifact:
        """The version of an earlier stage that `artifact` was made from, whichever is current."""
        return Artifact(self.store.home(f"{self.name}/{stage}") / artifact.facts[stage.rpartition("/")[2]])

    def cache(self, name: str) -> Path:
        return self.store.root / "cache" / self.name / name

    def state(self, name: str) -> Path:
        return self.store.root / "state" / self.name / name

    def scan(self) -> tuple[pd.DataFrame, Facts]:
        """The dataset's files as they are now, with their content hashes, and where they lie."""
        settings, path = self.settings, self._path()
        listing = list_dataset(path, settings.images, skip=[settings.unlabelled])
        labels = recognise(path, listing, None if settings.format == "demo" else settings.format)
        if not listing.photos:
            raise UserError(f"No images were found in {listing.image_root}. If they lie elsewhere, set `images`.")
        roles = dict.fromkeys(listing.photos, "photo") | dict.fromkeys(labels.files, "labels")
        self.store.claim()
        hashes = content_hashes(self.cache("hashes.parquet"), roles)
        files = pd.DataFrame({"path": list(roles), "role": list(roles.values()), "content_hash": hashes})
        facts = {"format": labels.format, "root": listing.root, "image_root": listing.image_root}
        return files, facts | {"photos": len(listing.photos), "label_files": len(labels.files)}

    def files(self) -> Artifact:
        files, facts = self.scan()

        def make(folder: Path) -> Facts:
            tables.write_table(folder / "files.parquet", files, tables.FILES)
            return facts

        return self.build("files", [files, facts], make)

    def annotations(self) -> Artifact:
        parent = self.current("files")

        def make(folder: Path) -> Facts:
            files = parent.table("files")
            labels, photos = (files.path[files.role == role].tolist() for role in ("labels", "photo"))
            into = Annotations(Listing(parent.facts["root"], labels, parent.facts["image_root"], photos), folder)
            READERS[parent.facts["format"]].read(labels, into)
            return into.close(self.settings.missing_labels) | {"format": parent.facts["format"]}

        return self.build("annotations", [parent.version, self.settings.missing_labels], make)

    def masks(self) -> Artifact:
        parent, files = self.current("annotations"), self.current("files")

        def make(folder: Path) -> Facts:
            listed = files.table("files")
            listed = listed[listed.path.isin(parent.table("images", ["path"]).path)]
            hashes = dict(zip(listed.path.tolist(), listed.content_hash.tolist(), strict=True))
            paths = {content: path for path, content in hashes.items()}
            inspected, new = cached(self.cache("inspected.parquet"), paths, inspect_image)
            photos = {path: inspected[content] | {"content_hash": content} for path, content in hashes.items()}
            facts = decode_labels(parent.folder, parent.facts, photos, self.settings, folder)
            return facts | {"annotations": parent.version, "images_opened": new}

        used = self.settings.model_dump(mode="json", include={"rle_order", "size_mismatch", "rename_classes"})
        return self.build("masks", [parent.version, files.version, used], make)

    def splits(self) -> Artifact:
        parent = self.current("masks")
        used = self.settings.model_dump(mode="json", include={"group_by", "split_seed", "duplicates"})
        # Assignments made under other settings would cut through the new groups, so each has its own memory.
        memory = self.state(f"splits-{fingerprint(used)}.parquet")
        pinned = read_split_file(self.settings.splits) if self.settings.splits else []

        def make(folder: Path) -> Facts:
            dataset = Dataset.read(parent.folder, parent.facts)
            paths = dict(zip(dataset.images.content_hash.tolist(), dataset.images.path.tolist(), strict=True))
            thumbnails, new = cached(self.cache("thumbnails.parquet"), paths, thumbnail)
            remembered = tables.read_table(memory) if memory.exists() else tables.ASSIGNMENTS.empty_table().to_pandas()
            images, problems = assign_splits(
                dataset, thumbnails, remembered.itertuples(index=False), pinned, self.settings
            )
            earlier = pq.ParquetFile(parent.folder / "problems.parquet").read()
            problems = pa.concat_tables([earlier, tables.from_rows(problems, tables.PROBLEMS)])
            tables.write_table(folder / "problems.parquet", problems)
            tables.write_table(folder / "images.parquet", images, tables.IMAGES)
            tables.write_table(folder / "groups.parquet", images[["image_id", "group"]])
            assigned = pd.concat([remembered, images.dropna(subset="split")[remembered.columns]])
            tables.write_table(
                memory, assigned.drop_duplicates(["image_id", "content_hash"], keep="last"), tables.ASSIGNMENTS
            )
            counts = {split: int((images.split == split).sum()) for split in tables.SPLITS}
            return counts | {
                "set_aside": int(images.split.isna().sum()),
                "masks": parent.version,
                "images_decoded": new,
                "census": audit.census(dataset.of_images(images.dropna(subset="split"))),
                "digests": _digests(replace(dataset, images=images)),
            }

        return self.build("splits", [parent.version, used, pinned], make)

    def audit(self, *, accept_shrink: bool = False) -> Artifact:
        parent, baseline = self.current("splits"), self.state("accepted.json")
        census = parent.facts["census"]
        accepted = json.loads(baseline.read_bytes()) if baseline.exists() and not accept_shrink else census
        renames = self.settings.rename_classes  # a class that the settings rename has not gone
        classes = {name: count for name, count in accepted["classes"].items() if name not in renames}
        shrinkage = audit.not_shrunk(census, accepted | {"classes": classes})
        networks = self.settings.networks
        sizes = {name: (model.kind, model.image_size, model.tile) for name, model in networks.items()}

        def make(folder: Path) -> Facts:
            dataset = self.dataset()
            train = dataset.split("train")
            findings = audit.audit(
                dataset,
                parent.table("problems"),
                self.parent(parent, "masks").facts,
                self.settings.max_dropped,
                shrinkage,
                {name: framing_for(model, train) for name, model in networks.items()},
            )
            return {"findings": list(map(asdict, findings)), "splits": parent.version}

        artifact = self.build("audit", [parent.version, self.settings.max_dropped, shrinkage, sizes], make)
        if not any(finding.blocks for finding in findings_of(artifact)):
            write_text(baseline, json.dumps(census))
        return artifact

    def dataset(self, objects_in: str | None = None) -> Dataset:
        """The current split dataset. Images that are set aside have no split.

        `objects_in` names a split whose objects alone are read, to save memory.
        """
        splits = self.current("splits")
        masks = self.parent(splits, "masks")
        images = splits.table("images").assign(group=splits.table("groups").group)
        dataset = Dataset.read(
            masks.folder, masks.facts, images.image_id[images.split == objects_in] if objects_in else None
        )
        return with_competition(replace(dataset, images=images), self.settings.competition)

    def digests(self, what: str, *splits: str) -> list[str]:
        """Fingerprints of the `images`, or of the `labels` with their images, in some splits."""
        return [self.current("splits").facts["digests"][split][what] for split in splits]

    def require_passed_audit(self) -> None:
        """Dagster enforces a blocking check only within one run, so training asks again."""
        artifact = self.current("audit")
        if artifact.facts["splits"] != self.current("splits").version:
            raise UserError(f"{self.name} has changed since its audit. Materialise {self.name}/audit first.")
        if failed := [finding.summary for finding in findings_of(artifact) if finding.blocks]:
            raise UserError(f"{self.name} failed its audit: {'; '.join(failed)}.")

    def unlabelled(self) -> pd.DataFrame:
        """The `unlabelled` folder's images, with `image_id`, `path` and `content_hash`."""
        assert self.settings.unlabelled
        images = list_images([self.settings.unlabelled])
        return images.assign(content_hash=content_hashes(self.cache("unlabelled_hashes.parquet"), images.path))

    def _path(self) -> Path:
        """The dataset's folder or file, generated or downloaded on first use if it is not the user's."""
        if self.settings.path:
            return self.settings.path
        source = self.settings.source

        def make(folder: Path) -> Facts:
            if source:
                public.fetch(source, folder / "data", self.store.root / "downloads")
            else:
                demo.generate(folder / "data")
            return {}

        return self.store.build(f"_sources/{source or 'demo'}", REVISIONS["source"], make).folder / "data"


def _revised(stage: str, inputs: Any) -> list[Any]:
    return [REVISIONS[stage.rpartition("/")[2]], inputs]


def _digests(dataset: Dataset) -> dict[str, dict[str, str]]:
    """Each split's content, wherever its files lie, so that a stage reruns only for the splits that it reads."""
    digests = {}
    for name in tables.SPLITS:
        split = dataset.split(name)
        images = fingerprint(split.images[["image_id", "content_hash"]])
        groups = pd.factorize(split.images.group)[0].tolist()
        digests[name] = {"images": images, "labels": fingerprint(images, split.instances, groups)}
    return digests


def findings_of(artifact: Artifact) -> list[audit.Finding]:
    return [audit.Finding(**finding) for finding in artifact.facts["findings"]]
