"""The split dataset as an input, and the parts of it that later stages are given.

A part's digest is computed from the very view that the stage then loads, so neither can hold more than the other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from detection_assets.datasets.audit import Census
from detection_assets.datasets.dataset import Dataset, Dialect, LabelIds
from detection_assets.datasets.objects import attributes_of, object_digests, read_objects
from detection_assets.datasets.streaming import AnyDataset, StreamedDataset
from detection_assets.stages.ingest import MaskFacts
from detection_assets.store import tables
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.stage import Artifact, Facts

View = Literal["images", "labels", "anonymous"]

# The parts that stages read. Training sees no names and no test split.
_PARTS: dict[View, tuple[str, ...]] = {
    "anonymous": ("train", "val"),
    "images": ("train", "val", "test"),
    "labels": ("val", "test"),
}
_ORIGINS = ["source", "corrected_by"]
_OBJECTS = "objects"  # a column of the images, while their digests are made
_POSITION = "position"  # another, which follows them through a view


class _UsedNames(NamedTuple):
    """By a split's objects."""

    classes: set[str]
    attributes: set[str]


class SplitFacts(Facts):
    train: int
    val: int
    test: int
    set_aside: int
    census: Census
    class_ids: LabelIds  # the labels' own, in the order in which the dataset first had each class
    attribute_ids: LabelIds
    digests: dict[str, str]  # by `split/view`


@dataclass(frozen=True)
class SplitDataset:
    splits: Artifact[SplitFacts]
    masks: Artifact[MaskFacts]  # that `splits` was made from

    def identity(self) -> str:
        return self.splits.identity()

    @property
    def version(self) -> str:
        """What pages call the data's version: that of all which is trained and judged on."""
        return fingerprint(
            [self.splits.facts.digests[part] for part in ("train/anonymous", "val/labels", "test/labels")]
        )

    @property
    def instances_file(self) -> Path:
        return self.masks.folder / "instances.parquet"

    def subset(self, split: str, view: View) -> "Subset":
        return Subset(self, split, view)

    def load(self, objects_in: tuple[str, ...] | None = None) -> Dataset:
        """Every image, with the objects of all or of some splits. Images that are set aside have no split."""
        images = self.splits.table("images").assign(group=self.splits.table("groups").group)
        path = self.instances_file
        if objects_in is None:
            instances = tables.read_table(path)
        elif objects_in:
            instances = tables.read_rows(path, "image_id", images.image_id[images.split.isin(objects_in)])
        else:
            instances = tables.INSTANCES.empty_table().to_pandas()
        facts = self.splits.facts
        aliases = self.splits.table("aliases")
        return Dataset(images, instances, facts.class_ids, facts.attribute_ids, self.masks.facts.dialect, aliases)

    def class_counts(self, split: str) -> dict[str, int]:
        """How many objects the split has of each class that it has."""
        images = self.splits.table("images", ["image_id", "split"])
        objects = read_objects(self.instances_file, images, self.splits.facts.class_ids)
        return Census.of(images.assign(split=images.split.where(images.split == split)), objects).classes

    def stream(self, scratch: Path) -> StreamedDataset:
        """Every image and object."""
        dataset = self.load(objects_in=())
        owners = read_objects(self.instances_file, dataset.images, dataset.classes).image.to_numpy()
        return StreamedDataset(dataset, self.instances_file, owners, scratch)


@dataclass(frozen=True)
class Subset:
    """One view of one split. A stage that takes it runs again only when that view changes."""

    data: SplitDataset
    split: str
    view: View
    made_masks: Artifact[Facts] | None = None  # that `SegmentBoxes` made for this very view

    def identity(self) -> str:
        digest = self.data.splits.facts.digests[f"{self.split}/{self.view}"]
        # By key and not by content, which may differ in a pixel between machines
        return fingerprint(digest, self.made_masks.key) if self.made_masks else digest

    def load(self) -> Dataset:
        objects_in = () if self.view == "images" else (self.split,)
        dataset = self._viewed(self.data.load(objects_in))
        if self.made_masks:
            dataset.instances.loc[self.made_masks.table("rows").row, "rle"] = self.made_masks.table(
                "model_masks"
            ).rle.array
        return dataset

    def stream(self, scratch: Path) -> AnyDataset:
        """What `load` gives of a view that has labels, without holding the objects."""
        assert self.view != "images"
        if self.made_masks:  # which take a second a photo, and so are few
            return self.load()
        path = self.data.instances_file
        whole = self.data.load(objects_in=())
        objects = read_objects(path, whole.images, whole.classes)
        numbered = replace(whole, images=whole.images.reset_index(names=_POSITION))
        viewed = _view(numbered.split(self.split), self.view, _used_names(whole, self.split, objects, path))
        owners = pd.Index(viewed.images.pop(_POSITION)).get_indexer(whole.images.index)[objects.image]
        return StreamedDataset(viewed, path, owners, scratch)

    def images(self) -> pd.DataFrame:
        """The same images, without the memory that their objects take."""
        return self._viewed(self.data.load(objects_in=())).images

    def _viewed(self, dataset: Dataset) -> Dataset:
        part = dataset.split(self.split)
        attributes = set(part.instances.attributes.explode().unique()) if part.attribute_ids else set()
        return _view(part, self.view, _UsedNames(set(part.instances.class_name.unique()), attributes))


def digests(dataset: Dataset, objects: pd.DataFrame, instances: Path) -> dict[str, str]:
    """The dataset's `instances` stay in their file, and `objects` are what `read_objects` makes of it.

    In each view, a hash of an image's objects stands for them.
    """
    images = dataset.images.assign(**{_OBJECTS: object_digests(instances, objects, len(dataset.images))})
    found: dict[str, str] = {}
    for split in tables.SPLITS:
        used = _used_names(dataset, split, objects, instances)
        part = replace(dataset, images=images).split(split)
        found |= {f"{split}/{view}": _digest(_view(part, view, used)) for view in _PARTS if split in _PARTS[view]}
    return found


def _used_names(dataset: Dataset, split: str, objects: pd.DataFrame, instances: Path) -> _UsedNames:
    chosen = (dataset.images.split == split).to_numpy()[objects.image]
    attributes = attributes_of(instances, chosen) if dataset.attribute_ids else set()
    return _UsedNames(set(objects.class_name[chosen].unique()), attributes)


def labels_fingerprint(split: Dataset) -> str:
    """Of a split's images and labels. Baseline files hold it, so it must never change."""
    images = fingerprint(split.images[["image_id", "content_hash"]])
    partial = [split.images[["unknown_classes"]]] if split.unknown(split.classes).any() else []
    return fingerprint(images, split.instances, pd.factorize(split.images.group)[0].tolist(), *partial)


def _digest(view: Dataset) -> str:
    """Of all but the paths, which come with their files' hashes."""
    names = [list(view.class_ids.items()), list(view.attribute_ids.items())]
    return fingerprint(view.images.drop(columns="path"), names, view.aliases)


def _view(split: Dataset, view: View, used: _UsedNames) -> Dataset:
    views: dict[View, Callable[[Dataset], Dataset]] = {
        "images": _without_labels,
        "labels": lambda labelled: labelled,
        "anonymous": lambda named: _without_names(named, used),
    }
    return _with_own_groups(views[view](replace(split, dialect=Dialect())))


def _without_labels(dataset: Dataset) -> Dataset:
    images = dataset.images.drop(columns=[*_ORIGINS, "unknown_classes", _OBJECTS], errors="ignore")
    return replace(dataset, images=images, instances=dataset.instances[:0], class_ids={}, attribute_ids={})


def _without_names(dataset: Dataset, used: _UsedNames) -> Dataset:
    """Images are named and ordered by content, and classes have no ids, so renaming and renumbering change nothing."""
    unused = [*_ORIGINS, "unknown_classes"] if dataset.images.unknown_classes.isna().all() else _ORIGINS
    images = dataset.images.drop(columns=unused).sort_values("content_hash", kind="stable", ignore_index=True)
    repeats = images.index.to_series() - tables.positions(images.content_hash, images.content_hash)
    new_ids = images.content_hash + "-" + repeats.astype(str)
    rows = tables.positions(dataset.instances.image_id, images.image_id)
    instances = dataset.instances.assign(image_id=new_ids.array.take(rows))
    return Dataset(
        images=images.assign(image_id=new_ids),
        instances=instances.sort_values("image_id", kind="stable", ignore_index=True),
        class_ids={name: None for name in dataset.class_ids if name in used.classes},
        attribute_ids={name: None for name in dataset.attribute_ids if name in used.attributes},
    )


def _with_own_groups(dataset: Dataset) -> Dataset:
    """Groups are numbered within the split, so that a change to another split leaves them alone."""
    numbers, groups = pd.factorize(dataset.images.group)
    aliases = dataset.aliases
    if aliases is not None:
        aliases = aliases.assign(group=groups.get_indexer(aliases.group))
        aliases = aliases[aliases.group >= 0].sort_values(["group", "content_hash"], ignore_index=True)
    return replace(dataset, images=dataset.images.assign(group=numbers), aliases=aliases)
