"""A renamed dataset finds what the store holds under its former name, by its pictures."""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from pydantic import BaseModel

from detection_assets.datasets.audit import Census
from detection_assets.state.folder import State
from detection_assets.state.pictures import Pictures, replacements
from detection_assets.state.registry import Registry
from detection_assets.state.split_memory import remembered_hashes
from detection_assets.state.upgrade import upgrade
from detection_assets.store.atomic import DRAFT_PREFIX, publishing, subfolders, withdraw

logger = logging.getLogger(__name__)

ACCEPTED_FILE = "accepted.json"  # the census of the last version that passed its audit

_OWNER_FILE = "owner.json"
_LEAST_SHARE = 0.5  # of the former dataset's pictures, that must still be there


class Owner(BaseModel):
    """Several project files may share a store, and one's dataset is not the other's to take."""

    project_file: str  # relative to the store
    former_names: list[str] = []


def is_new(state: State) -> bool:
    return not any(state.folder.glob("splits-*.parquet"))


def former_selves(state: State, is_listed: Callable[[Path | None, str], bool]) -> list[State]:
    """The datasets that a new one may have been: those that no project lists, and those that once had its name.

    `is_listed` takes a dataset's project file, if that is known, and its name.
    """
    candidates = []
    for folder in subfolders(state.folder.parent) if is_new(state) else ():
        other = State(state.store, folder.name)
        if is_new(other):
            continue
        owner = other.read(_OWNER_FILE, Owner)
        if (owner and state.dataset in owner.former_names) or not _is_in_use(other, is_listed):
            candidates.append(other)
    return candidates


def adopt(
    state: State,
    signatures: Mapping[str, bytes],
    classes: Collection[str],
    project_file: Path,
    is_listed: Callable[[Path | None, str], bool],
) -> None:
    """Give a new dataset the state of the former one that has most of its pictures, if any has, and note its owner."""
    relative_file = os.path.relpath(project_file, state.store.root)
    former_names = (state.read(_OWNER_FILE, Owner) or Owner(project_file=relative_file)).former_names
    shares = {other: _share_kept(other, signatures, classes) for other in former_selves(state, is_listed)}
    if shares and max(shares.values()) >= _LEAST_SHARE:
        former = max(shares, key=shares.__getitem__)
        logger.info(f"{state.dataset} has the pictures of {former.dataset}, so it takes its splits and champion")
        owner = former.read(_OWNER_FILE, Owner)
        former_names = sorted({former.dataset, *(owner.former_names if owner else ())} - {state.dataset})
        if _is_in_use(former, is_listed):
            _transfer(former, state, _copy, ("history", "releases"))
        else:
            _move_everything(former, state)
        with Registry(state).deciding():
            pass  # which makes the link
    state.write(_OWNER_FILE, Owner(project_file=relative_file, former_names=former_names))


def _is_in_use(state: State, is_listed: Callable[[Path | None, str], bool]) -> bool:
    owner = state.read(_OWNER_FILE, Owner)
    return is_listed(state.store.root / owner.project_file if owner else None, state.dataset)


def _share_kept(former: State, signatures: Mapping[str, bytes], classes: Collection[str]) -> float:
    """0 if they share no class: the same photos, labelled for something else, are another dataset."""
    accepted = former.read(ACCEPTED_FILE, Census)
    if accepted and accepted.classes.keys().isdisjoint(classes):
        return 0
    upgrade(former)
    known = remembered_hashes(former)
    unknown = {name: signature for name, signature in signatures.items() if signature and name not in known}
    kept = len(known & signatures.keys()) + len(replacements(unknown, Pictures(former).signatures()))
    return kept / (accepted.images if accepted else len(known))


def _move_everything(former: State, state: State) -> None:
    with former.locked("run"):
        _transfer(former, state, _move, ("artifacts", "cache", "checkpoints", "history", "releases"))
    old_link = Registry(former).link
    if os.path.lexists(old_link):  # whatever serves from the old name goes on serving
        withdraw(old_link)
        old_link.symlink_to(state.dataset, target_is_directory=True)


def _transfer(former: State, state: State, transfer: Callable[[Path, Path], None], areas: tuple[str, ...]) -> None:
    """The split memories go last. Until they do, the dataset is new, and the next run takes up after a kill."""
    root = state.store.root
    for area in (*areas, "state"):
        sources = sorted((root / area / former.dataset).glob("*"), key=lambda path: path.name.startswith("splits-"))
        for source in sources:
            target = root / area / state.dataset / source.name
            if not (target.exists() or source.suffix == ".lock" or source.name.startswith(DRAFT_PREFIX)):
                transfer(source, target)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def _copy(source: Path, target: Path) -> None:
    with publishing(target) as draft:
        if source.is_dir():
            shutil.copytree(source, draft)
        else:
            shutil.copyfile(source, draft)
