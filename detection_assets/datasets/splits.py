"""Train, val and test: as given, else stratified, and always grouped and stable as the data grows."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.paths import stem
from detection_assets.errors import UserError
from detection_assets.settings.datasets import SplitSettings
from detection_assets.store.tables import ALIASES, SPLITS, Problem, from_rows

SHARES = {"train": 0.70, "val": 0.15, "test": 0.15}
_VAL_FROM_TRAIN = {"train": 0.85, "val": 0.15}
_ROBOFLOW_COPY = re.compile(r"(.+?)\.rf\.[0-9A-Za-z]{16,}")  # the original's name, and a hash for each augmented copy

Node = TypeVar("Node", bound=Hashable)
RowPairs = list[tuple[int, int]]


class Assignment(NamedTuple):
    image_id: str
    content_hash: str  # empty if a split file gives none
    split: str


@dataclass(frozen=True)
class Likenesses:
    """What is known of the photos, by content hash."""

    undecodable: Collection[str]
    same: Sequence[tuple[str, str]]  # among today's photos
    near: Sequence[tuple[str, str]]
    picture_of: Mapping[str, str]  # one name for all the files, past and present, that have held one picture
    group_key_of: Mapping[str, str]  # what `group_by` made of each file's name, when it was last there

    def picture(self, content_hash: str) -> str:
        return self.picture_of.get(content_hash, content_hash)


class Dealt(NamedTuple):
    images: pd.DataFrame  # with a `split` that is null when set aside, and a `group`
    aliases: pd.DataFrame  # as `Dataset` has them
    problems: list[Problem]
    to_remember: list[Assignment]
    group_keys: dict[str, str]  # by content hash


def assign_splits(
    dataset: Dataset,
    likenesses: Likenesses,
    remembered: Iterable[Assignment],
    pins: Sequence[Assignment],
    settings: SplitSettings,
) -> Dealt:
    """A pin comes first, then the data's own split, then the remembered one. What is left is dealt."""
    images = dataset.images
    paths = images.path.tolist()
    ids = images.image_id.tolist()
    hashes = images.content_hash.tolist()
    given = [split if isinstance(split, str) and not settings.resplit else None for split in images.split.tolist()]
    sources = images.source.fillna("").tolist() if "source" in images else [""] * len(ids)
    rows_by_source = images.groupby(np.array(sources), sort=False).indices
    originals = list(map(_original_of, paths)) if settings.duplicates != "identical" else [None] * len(paths)
    own_keys = _group_keys(paths, rows_by_source.values(), settings.group_by)
    keys = [original if key is None else key for key, original in zip(own_keys, originals, strict=True)]
    # A photo that two of the data's splits held would otherwise count twice.
    repeats = {row for _, row in _linked_by(hashes, list(range(len(ids))))} if settings.resplit else set()
    earlier = _look_up(remembered, ids, hashes, likenesses, keys)
    pinned = _look_up(pins, ids, hashes, likenesses, [None] * len(ids))
    if pins and not any(pinned):
        raise UserError(f"No row of the `splits:` file matches an image. Its first names {pins[0].image_id!r}.")
    shares_by_source = {
        source: _shares({given[row] for row in own}, is_alone=len(rows_by_source) == 1)
        for source, own in rows_by_source.items()
    }

    problems = []
    splits: dict[int, str | None] = {}  # by row; None is still to be dealt
    for row, given_split in enumerate(given):
        shares = shares_by_source[sources[row]]
        if hashes[row] in likenesses.undecodable:
            problems.append(Problem(paths[row], None, "unreadable_image", "dropped", "its pixels cannot be decoded"))
        elif row in repeats:
            problems.append(Problem(paths[row], None, "repeated_image", "repaired", "this second copy is set aside"))
        elif pinned[row]:
            splits[row] = pinned[row]
        elif given_split and (given_split != "train" or not shares):
            splits[row] = given_split
        elif given_split or shares == SHARES:
            splits[row] = earlier[row] if earlier[row] in shares else None
        else:
            message = "the data gives splits, but none for this image, so it is set aside"
            problems.append(Problem(paths[row], None, "no_split", "dropped", message))

    rows = list(splits)
    same, near = _similar_rows(rows, hashes, likenesses)
    leaders = connected_components(same + _linked_by(keys, rows) + _linked_by(originals, rows))
    groups = defaultdict(list)
    for row in rows:
        groups[leaders.get(row, row)].append(row)

    undecided = []
    for group in groups.values():
        # A group that reaches into several splits stays in the one that is judged last.
        home = max(filter(None, (splits[row] for row in group)), key=SPLITS.index, default=None)
        if home is None:
            undecided.append(group)
            continue
        keeper = next(row for row in group if splits[row] == home)
        for row in group:
            split = splits[row] or (home if home in shares_by_source[sources[row]] else "train")
            splits[row] = home if split == home else None
            if split != home:
                message = f"it is in {split}, but is the same picture or group as {ids[keeper]} in {home}"
                problems.append(Problem(paths[row], None, "split_leak", "repaired", f"{message}, so it is set aside"))
    undecided.sort(key=lambda group: hashlib.sha256(f"{settings.split_seed} {hashes[group[0]]}".encode()).digest())
    classes = _classes_by_row(dataset)
    for source, shares in shares_by_source.items():  # one at a time, so that val and test hold some of each
        own_splits = {row: split for row, split in splits.items() if split and sources[row] == source}
        splits |= _stratify([group for group in undecided if sources[group[0]] == source], own_splits, classes, shares)

    for kind, pairs, verb in (("duplicate", same, "is the same picture as"), ("near_duplicate", near, "is much like")):
        for first, second in pairs:
            if splits[first] and splits[second]:
                message = f"{ids[second]} ({splits[second]}) {verb} {ids[first]} ({splits[first]})"
                problems.append(Problem(paths[second], None, kind, "noted", message))
    # A pin overrides the memory without replacing it, so that removing the pin undoes it.
    to_remember = [
        Assignment(ids[row], hashes[row], (pinned[row] and earlier[row]) or split)
        for row, split in splits.items()
        if split
    ]
    images = images.assign(
        split=pd.array([splits.get(row) for row in range(len(images))], dtype=str),
        group=np.array([leaders.get(row, row) for row in range(len(images))], np.int64),
    )
    group_keys = {content_hash: key for content_hash, key in zip(hashes, keys, strict=True) if key is not None}
    return Dealt(images, _aliases(images, keys, likenesses), problems, to_remember, group_keys)


def _shares(given: set[str | None], *, is_alone: bool) -> dict[str, float]:
    """How a source's images are dealt, by the splits that it gives."""
    if "val" in given or (given == {"train"} and not is_alone):
        return {}
    return _VAL_FROM_TRAIN if any(given) else SHARES  # test is never touched


def connected_components(links: Sequence[tuple[Node, Node]]) -> dict[Node, Node]:
    """For each node that has a link: one node that stands for its whole component."""
    if not links:
        return {}
    from scipy.sparse import coo_array, csgraph

    nodes = list(dict.fromkeys(node for link in links for node in link))
    positions = {node: position for position, node in enumerate(nodes)}
    edges = np.array([[positions[node] for node in link] for link in links])
    graph = coo_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(len(nodes), len(nodes)))
    _, labels = csgraph.connected_components(graph, directed=False)
    leaders: dict[int, Node] = {}
    return {node: leaders.setdefault(label, node) for node, label in zip(nodes, labels.tolist(), strict=True)}


def _look_up(
    assignments: Iterable[Assignment], ids: list[str], hashes: list[str], likenesses: Likenesses, keys: list[str | None]
) -> list[str | None]:
    """Each image's split by its bytes, else by its picture, else by the group or the id of a picture that has gone.

    Ids come last because exports renumber them.
    """
    pictures = list(map(likenesses.picture, hashes))
    present = set(pictures)
    by_hash: dict[str, str] = {}
    by_picture: dict[str, str] = {}
    by_key: dict[str | None, str] = {}
    by_id: dict[str, str] = {}
    for image_id, content_hash, split in assignments:
        if (picture := likenesses.picture(content_hash)) in present:
            by_hash[content_hash] = by_picture[picture] = split
        else:
            by_id[image_id] = split
            if content_hash in likenesses.group_key_of:
                by_key[likenesses.group_key_of[content_hash]] = split
    return [
        by_hash.get(content_hash) or by_picture.get(picture) or by_key.get(key) or by_id.get(image_id)
        for image_id, content_hash, picture, key in zip(ids, hashes, pictures, keys, strict=True)
    ]


def _similar_rows(rows: list[int], hashes: list[str], likenesses: Likenesses) -> tuple[RowPairs, RowPairs]:
    """Pairs of rows that are the same picture, and pairs that are nearly so."""
    first_rows = {hashes[row]: row for row in reversed(rows)}

    def as_rows(pairs: Sequence[tuple[str, str]]) -> RowPairs:
        known = [(first_rows[one], first_rows[other]) for one, other in pairs if {one, other} <= first_rows.keys()]
        return sorted((min(pair), max(pair)) for pair in known)

    return _linked_by(hashes, rows) + as_rows(likenesses.same), as_rows(likenesses.near)


def _linked_by(values: Sequence[str | None], rows: list[int]) -> RowPairs:
    """A link from the first row that has a value to each other row that has it."""
    first_rows: dict[str | None, int] = {}
    links = ((first_rows.setdefault(values[row], row), row) for row in rows if values[row] is not None)
    return [(first, row) for first, row in links if first != row]


def _original_of(path: str) -> str | None:
    copy = _ROBOFLOW_COPY.match(stem(path))
    return f"{copy[1]}.rf" if copy else None


def _group_keys(paths: list[str], sources: Iterable[np.ndarray], pattern: re.Pattern[str] | None) -> list[str | None]:
    """The first group, or else the match, that `pattern` finds in each image's stem, or else in its path.

    `sources` gives each source's rows, whose paths start below the folder that they share.
    """
    if not pattern or not paths:
        return [None] * len(paths)
    starts = np.zeros(len(paths), int)
    for rows in sources:
        starts[rows] = len(os.path.commonpath([os.path.dirname(paths[row]) for row in rows])) + 1
    matches = [
        pattern.search(stem(path)) or pattern.search(path[start:].replace(os.sep, "/"))
        for path, start in zip(paths, starts.tolist(), strict=True)
    ]
    if not any(matches):
        raise UserError(f"`group_by` ({pattern.pattern}) matches no image's name, such as {stem(paths[0])}.")
    return [(match[min(1, pattern.groups)] or "") if match else None for match in matches]


def _aliases(images: pd.DataFrame, keys: list[str | None], likenesses: Likenesses) -> pd.DataFrame:
    """Each group's files that are set aside, that have held one of its pictures, or that had its key and have gone."""
    groups = images.group.tolist()
    pictures = list(map(likenesses.picture, images.content_hash.tolist()))
    present = set(pictures)
    files_by_picture = defaultdict(list)
    for content_hash, picture in likenesses.picture_of.items():
        files_by_picture[picture].append(content_hash)
    gone_by_key: dict[str | None, list[str]] = defaultdict(list)
    for content_hash, former_key in likenesses.group_key_of.items():
        if likenesses.picture(content_hash) not in present:
            gone_by_key[former_key].append(content_hash)
    rows = set(images.loc[images.split.isna(), ["content_hash", "group"]].itertuples(index=False, name=None))
    for picture, group in set(zip(pictures, groups, strict=True)):
        rows.update((content_hash, group) for content_hash in files_by_picture.get(picture, ()))
    for key, group in set(zip(keys, groups, strict=True)):
        rows.update((content_hash, group) for content_hash in gone_by_key.get(key, ()))
    return from_rows(sorted(rows), ALIASES).to_pandas()


def _classes_by_row(dataset: Dataset) -> list[list[str]]:
    """The classes in each image. An image without objects has the class "", so that those are stratified too."""
    names = defaultdict(set)
    for image_id, name in zip(dataset.instances.image_id.tolist(), dataset.instances.class_name.tolist(), strict=True):
        names[image_id].add(name)
    return [list(names.get(image_id, [""])) for image_id in dataset.images.image_id.tolist()]


def _stratify(
    groups: list[list[int]], splits: Mapping[int, str], classes: list[list[str]], shares: dict[str, float]
) -> dict[int, str]:
    """Place each group, rarest class first, in the split that is furthest short of its share of that class.

    `splits` has the rows that are placed already.
    """
    if not groups:
        return {}
    placed = {}
    pool = [row for row, split in splits.items() if split in shares] + [row for group in groups for row in group]
    frequency = Counter(name for row in pool for name in classes[row])
    split_names = list(shares)
    target_shares = np.array(list(shares.values()))
    class_counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(split_names)))
    sizes = np.zeros(len(split_names))

    def place(row: int, split: str) -> None:
        placed[row] = split
        sizes[split_names.index(split)] += 1
        for name in classes[row]:
            class_counts[name][split_names.index(split)] += 1

    def rarest(group: list[int]) -> str:
        return min((name for row in group for name in classes[row]), key=lambda name: (frequency[name], name))

    for row, split in splits.items():
        if split in shares:
            place(row, split)
    ordered = sorted(groups, key=lambda group: (frequency[rarest(group)], -len(group)))
    for position, group in enumerate(ordered):
        counts = class_counts[rarest(group)]
        # Sainte-Laguë's rule, so that a class's first images go to train; the splits' sizes break near-ties.
        shortfall = target_shares * (sizes.sum() + 1) / (sizes + target_shares)
        need = target_shares / (counts + len(group) / 2) * shortfall**0.25
        empty = np.flatnonzero(sizes == 0)
        choice = empty[0] if len(ordered) - position <= len(empty) else need.argmax()
        for row in group:
            place(row, split_names[choice])
    return placed
