"""Train, val and test: as given, else stratified, and always grouped and stable as the data grows.

Within this module, an image is its row, and a split is its position in `SPLITS`.
"""

import hashlib
import os
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from detection_assets.datasets.paths import stem
from detection_assets.datasets.stratifying import ImageClasses, stratify
from detection_assets.errors import UserError
from detection_assets.settings.datasets import SplitSettings
from detection_assets.store.tables import SPLITS, Action, Problem, positions

SHARES = (0.70, 0.15, 0.15)
_VAL_FROM_TRAIN = (0.85, 0.15)
_TRAIN = 0
_VAL = 1
_NONE = -1
_ROBOFLOW_COPY = re.compile(r"(.+?)\.rf\.[0-9A-Za-z]{16,}")  # the original's name, and a hash for each augmented copy

Node = TypeVar("Node", bound=Hashable)


@dataclass(frozen=True)
class Likenesses:
    """What is known of the photos, by content hash."""

    undecodable: Collection[str]
    pairs: pd.DataFrame  # `SIMILAR_PAIRS`, among today's photos
    picture_of: Mapping[str, str]  # one name for all the files, past and present, that have held one picture
    group_keys: pd.DataFrame  # `GROUP_KEYS`: what `group_by` made of each file's name, when it was last there

    @cached_property
    def links(self) -> pd.DataFrame:
        return pd.DataFrame(self.picture_of.items(), columns=["content_hash", "picture"], dtype=str)

    def pictures(self, hashes: pd.Series) -> pd.Series:
        return _taken(self.links.picture, positions(hashes, self.links.content_hash), hashes.index).fillna(hashes)


class Dealt(NamedTuple):
    images: pd.DataFrame  # with a `split` that is null when set aside, and a `group`
    aliases: pd.DataFrame  # as `Dataset` has them
    problems: list[Problem]
    to_remember: pd.DataFrame  # `ASSIGNMENTS`
    group_keys: pd.DataFrame  # `GROUP_KEYS`


def assign_splits(
    images: pd.DataFrame,
    objects: pd.DataFrame,
    likenesses: Likenesses,
    remembered: pd.DataFrame,
    pins: pd.DataFrame,
    settings: SplitSettings,
) -> Dealt:
    """A pin comes first, then the data's own split, then the remembered one. What is left is dealt.

    `objects` are from `read_objects`. `remembered` and `pins` are tables of `ASSIGNMENTS`.
    """
    hashes = images.content_hash
    given = np.full(len(images), _NONE) if settings.resplit else positions(images.split, SPLITS)
    sources, source_names = pd.factorize(images.source.fillna(""))
    shares = [_shares(given[sources == source], is_alone=len(source_names) == 1) for source in np.unique(sources)]
    dealt_splits = np.array(list(map(len, shares)), int)[sources]  # how many of the first splits its source is dealt to
    no_keys = pd.Series(None, images.index, str)
    originals = no_keys if settings.duplicates == "identical" else _originals(images.path)
    keys = _group_keys(images.path, sources, settings.group_by).fillna(originals) if settings.group_by else originals
    earlier = _look_up(remembered, images, likenesses, keys)
    pinned = _look_up(pins, images, likenesses, no_keys)
    if len(pins) and (pinned == _NONE).all():
        raise UserError(f"No row of the `splits:` file matches an image. Its first names {pins.image_id[0]!r}.")

    fixed = np.where((given != _TRAIN) | (dealt_splits == 0), given, _NONE)
    fixed = np.where(pinned == _NONE, fixed, pinned)
    undecodable = hashes.isin(likenesses.undecodable).to_numpy()
    # A photo that two of the data's splits held would otherwise count twice.
    repeated = ~undecodable & (hashes.duplicated().to_numpy() if settings.resplit else False)
    unplaced = ~undecodable & ~repeated & (fixed == _NONE) & (given == _NONE) & (dealt_splits < len(SPLITS))
    no_split = "the data gives splits, but none for this image, so it is set aside"
    problems = [
        *_problems(images.path[undecodable], "unreadable_image", "dropped", "its pixels cannot be decoded"),
        *_problems(images.path[repeated], "repeated_image", "repaired", "this second copy is set aside"),
        *_problems(images.path[unplaced], "no_split", "dropped", no_split),
    ]
    usable = ~(undecodable | repeated | unplaced)
    splits = np.where(fixed == _NONE, np.where(earlier < dealt_splits, earlier, _NONE), fixed)
    splits[~usable] = _NONE

    same, near = _similar_rows(hashes.where(usable), likenesses.pairs)
    links = np.concatenate([same, _linked_by(keys.where(usable)), _linked_by(originals.where(usable))])
    groups = _components(links, len(images))
    # A group that reaches into several splits stays in the one that is judged last.
    homes = np.full(len(images), _NONE)
    np.maximum.at(homes, groups, splits)
    home = homes[groups]
    claimed = np.where(splits == _NONE, np.where(home < dealt_splits, home, _TRAIN), splits)
    leaking = (home != _NONE) & (claimed != home)
    problems += _leaks(images, np.flatnonzero(leaking), groups, splits == home, claimed, home)
    splits = np.where(leaking, _NONE, home)

    undecided = _shuffled(np.unique(groups[usable & (home == _NONE)]), hashes, settings.split_seed)
    held = ImageClasses.of(objects, len(images))
    for source in np.unique(sources[undecided]):  # one at a time, so that val and test hold some of each
        own = undecided[sources[undecided] == source]
        numbers = pd.Index(own).get_indexer(groups)
        placed = np.where((sources == source) & (splits < dealt_splits), splits, _NONE)
        splits = np.where(numbers >= 0, stratify(numbers, placed, held, shares[source])[numbers], splits)

    # A pin overrides the memory without replacing it, so that removing the pin undoes it.
    lasting = np.where((pinned != _NONE) & (earlier != _NONE), earlier, splits)
    to_remember = images[["image_id", "content_hash"]].assign(split=_names(lasting))[splits != _NONE]
    images = images.assign(split=_names(splits), group=groups)
    problems += _twins(images, same, "duplicate", "is the same picture as")
    problems += _twins(images, near, "near_duplicate", "is much like")
    group_keys = pd.DataFrame({"content_hash": hashes, "key": keys}).dropna()
    return Dealt(images, _aliases(images, keys, likenesses), problems, to_remember, group_keys)


def connected_components(links: Sequence[tuple[Node, Node]]) -> dict[Node, Node]:
    """For each node that has a link: one node that stands for its whole component."""
    nodes = list(dict.fromkeys(node for link in links for node in link))
    rows = {node: row for row, node in enumerate(nodes)}
    leaders = _components(np.array([[rows[node] for node in link] for link in links]), len(nodes))
    return {node: nodes[leader] for node, leader in zip(nodes, leaders.tolist(), strict=True)}


def _components(links: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` rows, the first that it is joined to."""
    if not len(links):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(links)), (links[:, 0], links[:, 1])), shape=(count, count))
    _, labels = csgraph.connected_components(graph, directed=False)
    return np.unique(labels, return_index=True)[1][labels]


def _shares(given: np.ndarray, *, is_alone: bool) -> tuple[float, ...]:
    """How a source's images are dealt, by the splits that it gives."""
    if _VAL in given or ((given == _TRAIN).all() and not is_alone):
        return ()
    return SHARES if (given == _NONE).all() else _VAL_FROM_TRAIN  # test is never touched


def _names(splits: np.ndarray) -> pd.api.extensions.ExtensionArray:
    return pd.array(SPLITS, dtype=str).take(splits, allow_fill=True)


def _taken(values: pd.Series, rows: np.ndarray, index: pd.Index) -> pd.Series:
    """Null at -1."""
    return pd.Series(values.array.take(rows, allow_fill=True), index)


def _look_up(assignments: pd.DataFrame, images: pd.DataFrame, likenesses: Likenesses, keys: pd.Series) -> np.ndarray:
    """Each image's split by its bytes, else by its picture, else by the group or the id of a picture that has gone.

    Ids come last because exports renumber them. Of two assignments that fit as well, the later counts.
    """
    splits = np.full(len(images), _NONE)
    if assignments.empty:
        return splits
    assignments = assignments[::-1]
    assignments = assignments.assign(picture=likenesses.pictures(assignments.content_hash))
    pictures = likenesses.pictures(images.content_hash)
    gone = assignments[positions(assignments.picture, pictures) < 0]
    former_keys = likenesses.group_keys
    gone_keys = _taken(former_keys.key, positions(gone.content_hash, former_keys.content_hash), gone.index)
    for values, among, split_names in (
        (images.content_hash, assignments.content_hash, assignments.split),
        (pictures, assignments.picture, assignments.split),
        (keys, gone_keys, gone.split),
        (images.image_id, gone.image_id, gone.split),
    ):
        unknown = splits == _NONE
        splits[unknown] = np.append(positions(split_names, SPLITS), _NONE)[positions(values[unknown], among)]
    return splits


def _similar_rows(hashes: pd.Series, pairs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows that are the same picture, and pairs that are nearly so. A row without a hash is in none."""

    def as_rows(pairs: pd.DataFrame) -> np.ndarray:
        if pairs.empty:
            return np.zeros((0, 2), int)
        rows = np.sort(np.column_stack([positions(pairs["first"], hashes), positions(pairs.second, hashes)]), axis=1)
        return np.unique(rows[rows[:, 0] >= 0], axis=0)

    return np.concatenate([_linked_by(hashes), as_rows(pairs[pairs.same])]), as_rows(pairs[~pairs.same])


def _linked_by(values: pd.Series) -> np.ndarray:
    """A link from the first row that has a value to each other row that has it."""
    links = np.column_stack([positions(values, values), np.arange(len(values))])
    return links[(links[:, 0] >= 0) & (links[:, 0] != links[:, 1])]


def _shuffled(rows: np.ndarray, hashes: pd.Series, seed: int) -> np.ndarray:
    """In an order that their contents decide."""
    digests = (
        hashlib.sha256(f"{seed} {content_hash}".encode()).digest() for content_hash in hashes.iloc[rows].tolist()
    )
    return rows[np.fromiter(digests, "S32").argsort(kind="stable")]


def _originals(paths: pd.Series) -> pd.Series:
    def original_of(path: str) -> str | None:
        copy = _ROBOFLOW_COPY.match(stem(path))
        return f"{copy[1]}.rf" if copy else None

    return paths[paths.str.contains(".rf.", regex=False)].map(original_of).astype(str).reindex(paths.index)


def _group_keys(paths: pd.Series, sources: np.ndarray, pattern: re.Pattern[str]) -> pd.Series:
    """The first group, or else the match, that `pattern` finds in each image's stem, or else in its path.

    A path starts below the folder that all of its source's share.
    """

    def key_of(path: str, start: int) -> str | None:
        match = pattern.search(stem(path)) or pattern.search(path[start:].replace(os.sep, "/"))
        return (match[min(1, pattern.groups)] or "") if match else None

    keys = pd.Series(None, paths.index, str)
    for source in np.unique(sources):
        own = paths[sources == source].tolist()
        start = len(os.path.commonpath(list(set(map(os.path.dirname, own))))) + 1
        keys[sources == source] = pd.array([key_of(path, start) for path in own], dtype=str)
    if len(paths) and keys.isna().all():
        raise UserError(f"`group_by` ({pattern.pattern}) matches no image's name, such as {stem(paths.iloc[0])}.")
    return keys


def _problems(paths: pd.Series, kind: str, action: Action, message: str) -> list[Problem]:
    return [Problem(path, None, kind, action, message) for path in paths.tolist()]


def _leaks(
    images: pd.DataFrame,
    rows: np.ndarray,
    groups: np.ndarray,
    at_home: np.ndarray,
    claimed: np.ndarray,
    home: np.ndarray,
) -> Iterator[Problem]:
    keepers = np.full(len(images), len(images))
    np.minimum.at(keepers, groups[at_home], np.flatnonzero(at_home))
    rows = rows[groups[rows].argsort(kind="stable")]
    others = images.image_id.iloc[keepers[groups[rows]]].tolist()
    for row, path, other in zip(rows, images.path.iloc[rows].tolist(), others, strict=True):
        message = f"it is in {SPLITS[claimed[row]]}, but is the same picture or group as {other} in {SPLITS[home[row]]}"
        yield Problem(path, None, "split_leak", "repaired", f"{message}, so it is set aside")


def _twins(images: pd.DataFrame, pairs: np.ndarray, kind: str, verb: str) -> Iterator[Problem]:
    pairs = pairs[images.split.notna().to_numpy()[pairs].all(axis=1)]
    firsts, seconds = (images[["image_id", "split", "path"]].iloc[rows] for rows in pairs.T)
    first_names, second_names = ((side.image_id + " (" + side.split + ")").tolist() for side in (firsts, seconds))
    for path, first, second in zip(seconds.path.tolist(), first_names, second_names, strict=True):
        yield Problem(path, None, kind, "noted", f"{second} {verb} {first}")


def _aliases(images: pd.DataFrame, keys: pd.Series, likenesses: Likenesses) -> pd.DataFrame:
    """Each group's files that are set aside, that have held one of its pictures, or that had its key and have gone."""
    pictures = likenesses.pictures(images.content_hash)
    former = likenesses.group_keys
    gone = former[positions(likenesses.pictures(former.content_hash), pictures) < 0] if len(former) else former
    members = pd.DataFrame({"picture": pictures, "key": keys, "group": images.group})
    aliases = [images.loc[images.split.isna(), ["content_hash", "group"]]]
    for column, files in (("picture", likenesses.links), ("key", gone)):
        known = members.loc[positions(members[column], files[column]) >= 0, [column, "group"]]
        aliases.append(known.drop_duplicates().merge(files)[["content_hash", "group"]])
    return pd.concat(aliases).drop_duplicates().sort_values(["content_hash", "group"], ignore_index=True)
