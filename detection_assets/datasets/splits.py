"""Train, val and test: as given, else stratified, and always grouped and stable as the data grows."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.duplicates import Pairs, same_in_detail, similar_pairs
from detection_assets.datasets.listing import split_named, stem
from detection_assets.datasets.text import column_key, csv_rows
from detection_assets.errors import UserError
from detection_assets.settings.project import DatasetSettings
from detection_assets.store.tables import SPLITS, Problem

SHARES = {"train": 0.70, "val": 0.15, "test": 0.15}
_VAL_FROM_TRAIN = {"train": 0.85, "val": 0.15}

Pin = tuple[str, str, str]  # image id, content hash, split


def read_split_file(path: Path) -> list[Pin]:
    """The CSV that `detection-assets splits` writes. Its `content_hash` column is optional."""
    rows = csv_rows(str(path))
    header = [column_key(cell) for cell in next(rows, (0, []))[1]]
    if not {"imageid", "split"} <= set(header):
        raise UserError(f"{path} needs the columns `image_id` and `split`.")
    pins: dict[str, Pin] = {}
    for line, cells in rows:
        row = dict(zip(header, cells, strict=False))
        image_id, split = row.get("imageid", "").removeprefix("'"), split_named(row.get("split", ""))
        if not split:
            raise UserError(f"{path}, line {line}: the split {row.get('split', '')!r} is not train, val or test.")
        if (earlier := pins.setdefault(image_id, (image_id, row.get("contenthash", ""), split))[2]) != split:
            raise UserError(f"{path}, line {line}: {image_id} is in both {earlier} and {split}.")
    return list(pins.values())


def _pinned_splits(pins: Iterable[Pin], ids: list[str], hashes: list[str]) -> list[str | None]:
    """Each image's split by its content, else by an id whose content has gone: exports renumber their ids."""
    present, by_hash, by_id = set(hashes), {}, {}
    for image_id, content, split in pins:
        if content in present:
            by_hash[content] = split
        else:
            by_id[image_id] = split
    return [by_hash.get(content) or by_id.get(image_id) for image_id, content in zip(ids, hashes, strict=True)]


def assign_splits(
    dataset: Dataset,
    thumbnails: Mapping[str, bytes],
    remembered: Iterable[Pin],
    pinned: Iterable[Pin],
    settings: DatasetSettings,
) -> tuple[pd.DataFrame, list[Problem]]:
    """The images with a `split` (null when set aside) and a `group` that no split boundary may cut.

    `thumbnails` are by content hash, `remembered` holds earlier assignments and `pinned` a split file's.
    """
    images, problems = dataset.images, []
    paths, ids, hashes = images.path.tolist(), images.image_id.tolist(), images.content_hash.tolist()
    given = [split if isinstance(split, str) else None for split in images.split.tolist()]
    # Where the data gives train and test, val is cut from train; test is never touched.
    shares = {} if "val" in given else _VAL_FROM_TRAIN if any(given) else SHARES
    earlier, fixed = (_pinned_splits(pins, ids, hashes) for pins in (remembered, pinned))

    splits: dict[int, str | None] = {}
    for row, own in enumerate(given):
        if not thumbnails[hashes[row]]:
            problems.append(Problem(paths[row], None, "unreadable_image", "dropped", "its pixels cannot be decoded"))
        elif fixed[row]:
            splits[row] = fixed[row]
        elif own and (own != "train" or not shares):
            splits[row] = own
        elif own or not any(given):
            splits[row] = earlier[row] if earlier[row] in shares else None
        else:
            message = "the data gives splits, but none for this image, so it is set aside"
            problems.append(Problem(paths[row], None, "no_split", "dropped", message))

    same, near = _duplicates(list(splits), hashes, paths, thumbnails, settings.duplicates)
    groups = _groups(splits, same + _grouped_by_name(paths, list(splits), settings.group_by))
    undecided = []
    for group in groups:
        # A group that reaches into several splits stays in the one that is judged last.
        home = max(filter(None, (splits[row] for row in group)), key=SPLITS.index, default=None)
        if home is None:
            undecided.append(group)
            continue
        keeper = next(row for row in group if splits[row] == home)
        for row in group:
            own = splits[row] or (home if home in shares else "train")
            splits[row] = home if own == home else None
            if own != home:
                message = f"it is in {own}, but is the same picture or group as {ids[keeper]} in {home}"
                problems.append(Problem(paths[row], None, "split_leak", "repaired", f"{message}, so it is set aside"))

    names = defaultdict(set)
    for image_id, name in zip(dataset.instances.image_id.tolist(), dataset.instances.class_name.tolist(), strict=True):
        names[image_id].add(name)
    classes = [list(names.get(image_id, [""])) for image_id in ids]  # "" stratifies images without objects
    undecided.sort(key=lambda group: hashlib.sha256(f"{settings.split_seed} {hashes[group[0]]}".encode()).digest())
    _stratify(undecided, splits, classes, shares)

    for kind, pairs, verb in (("duplicate", same, "is the same picture as"), ("near_duplicate", near, "is much like")):
        for first, second in pairs:
            if splits[first] and splits[second]:
                message = f"{ids[second]} ({splits[second]}) {verb} {ids[first]} ({splits[first]})"
                problems.append(Problem(paths[second], None, kind, "noted", message))
    leaders = {row: group[0] for group in groups for row in group}
    rows = range(len(images))
    column = pd.array([splits.get(row) for row in rows], dtype=str)
    return images.assign(split=column, group=[leaders.get(row, row) for row in rows]), problems


def _duplicates(
    rows: list[int], hashes: list[str], paths: list[str], thumbnails: Mapping[str, bytes], rule: str
) -> tuple[Pairs, Pairs]:
    """Pairs that are the same picture, and pairs that are nearly so."""
    firsts: dict[str, int] = {}
    same = [(first, row) for row in rows if (first := firsts.setdefault(hashes[row], row)) != row]
    distinct = list(firsts.values())
    found = similar_pairs([thumbnails[content] for content in firsts])
    matching, near = ([(distinct[a], distinct[b]) for a, b in pairs] for pairs in found)
    confirmed = same_in_detail(paths, matching) if rule == "re_encoded" else [False] * len(matching)
    for pair, is_same in zip(matching, confirmed, strict=True):
        (same if is_same else near).append(pair)
    return same, near


def _grouped_by_name(paths: list[str], rows: list[int], pattern: re.Pattern[str] | None) -> Pairs:
    """Links between images whose stem, or else whose path, gives `pattern` the same first group or match."""
    if not pattern or not rows:
        return []
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    firsts: dict[str, int] = {}
    links = []
    for row in rows:
        relative = paths[row][len(root) + 1 :].replace(os.sep, "/")
        if match := pattern.search(stem(paths[row])) or pattern.search(relative):
            links.append((firsts.setdefault(match[min(1, pattern.groups)], row), row))
    if not links:
        raise UserError(f"`group_by` ({pattern.pattern}) matches no image's name, such as {stem(paths[rows[0]])}.")
    return links


def _groups(rows: Iterable[int], links: Pairs) -> list[list[int]]:
    """The connected components."""
    parents = {row: row for row in rows}

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for first, second in links:
        parents[root(second)] = root(first)
    groups = defaultdict(list)
    for row in parents:
        groups[root(row)].append(row)
    return list(groups.values())


def _stratify(
    groups: list[list[int]], splits: dict[int, str | None], classes: list[list[str]], shares: dict[str, float]
) -> None:
    """Place each group, rarest class first, in the split that is furthest short of its share of that class."""
    pool = [row for row, split in splits.items() if split in shares] + [row for group in groups for row in group]
    frequency = Counter(name for row in pool for name in classes[row])
    names, wanted = list(shares), np.array(list(shares.values()))
    held: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(names)))
    sizes = np.zeros(len(names))

    def place(row: int, split: str) -> None:
        splits[row] = split
        sizes[names.index(split)] += 1
        for name in classes[row]:
            held[name][names.index(split)] += 1

    def rarest(group: list[int]) -> str:
        return min((name for row in group for name in classes[row]), key=lambda name: (frequency[name], name))

    for row, split in list(splits.items()):
        if split in shares:
            place(row, split)
    ordered = sorted(groups, key=lambda group: (frequency[rarest(group)], -len(group)))
    for position, group in enumerate(ordered):
        counts = held[rarest(group)]
        # Sainte-Laguë's rule, so that a class's first images go to train; the splits' sizes break near-ties.
        need = wanted / (counts + len(group) / 2) * (wanted * (sizes.sum() + 1) / (sizes + wanted)) ** 0.25
        empty = np.flatnonzero(sizes == 0)
        choice = empty[0] if len(ordered) - position <= len(empty) else need.argmax()
        for row in group:
            place(row, names[choice])
