"""A renamed dataset takes over what the store holds under its former name.

That is copied and never moved: a dataset that is only commented out, or is another project's, must lose nothing.
"""

import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from detection_assets.datasets.audit import Census
from detection_assets.datasets.duplicates import Signatures
from detection_assets.state.folder import ACCEPTED_FILE, State
from detection_assets.state.pictures import Pictures
from detection_assets.state.registry import Registry
from detection_assets.state.split_memory import has_memory, remembered_hashes
from detection_assets.state.upgrade import upgrade
from detection_assets.store.atomic import publishing, subfolders

logger = logging.getLogger(__name__)

_LEAST_SHARE = 0.5  # of the former dataset's pictures, that must still be there
_COSTLY_ARTIFACTS = ("search", "weights", "model", "graph")


def orphans(state: State, listed: Collection[str]) -> list[State]:
    """The datasets of this store that are not among those `listed`."""
    others = (State(state.store, folder.name) for folder in subfolders(state.folder.parent))
    return [other for other in others if other.dataset not in listed and has_memory(other)]


def recognise(candidates: list[State], signatures: Signatures, classes: Collection[str]) -> State | None:
    """The candidate that today's pictures and classes continue. Of several, the one that got furthest."""
    return max(
        (former for former in candidates if _continues(former, signatures, classes)),
        key=lambda former: (len(Registry(former).releases()), len(remembered_hashes(former))),
        default=None,
    )


def descends(later: State, earlier: State) -> bool:
    """Whether `later` holds all that `earlier` does, as it would after taking it over."""
    same_pictures = remembered_hashes(earlier) <= remembered_hashes(later)
    return same_pictures and set(Registry(earlier).releases()) <= set(Registry(later).releases())


def take_over(former: State, state: State) -> None:
    """The split memories come last. Until then the dataset is new, so the next run takes up after a kill."""
    root = state.store.root
    upgrade(former)
    patterns = [("artifacts", f"*/{name}") for name in _COSTLY_ARTIFACTS]
    patterns += [("history", "*"), ("releases", "*"), ("state", "*")]
    for area, pattern in patterns:
        home = root / area / former.dataset
        for source in sorted(home.glob(pattern), key=lambda path: path.name.startswith("splits-")):
            target = root / area / state.dataset / source.relative_to(home)
            if not (target.exists() or source.suffix == ".lock" or source.name.startswith(".")):
                _copy(source, target)
    registry = Registry(state)
    registry.relink()
    logger.warning(
        f"{state.dataset} takes over the splits, history and champion of {former.dataset}. "
        f"From now on, promotions go to {registry.link}"
    )


def _continues(former: State, signatures: Signatures, classes: Collection[str]) -> bool:
    """The same photos without one of its classes are another dataset, such as an experiment beside it."""
    accepted = former.read(ACCEPTED_FILE, Census)
    if accepted and not set(map(str.casefold, accepted.classes)) <= set(map(str.casefold, classes)):
        return False
    upgrade(former)
    known = remembered_hashes(former)
    kept = len(known.intersection(signatures.hashes.tolist())) + len(Pictures(former).replacements(signatures))
    return kept >= _LEAST_SHARE * (accepted.images if accepted else len(known))


def _copy(source: Path, target: Path) -> None:
    with publishing(target) as draft:
        if source.is_dir():
            shutil.copytree(source, draft, ignore=shutil.ignore_patterns(".*"))
        else:
            shutil.copyfile(source, draft)
