"""Keeping the store's size bounded. History, split assignments and every champion's bundle are never touched."""

import time
from pathlib import Path

from filelock import FileLock

from detection_assets.pipeline.data import DatasetStages
from detection_assets.store.atomic import DRAFT_PREFIX, discard
from detection_assets.store.tables import read_table

SPARE_VERSIONS = 2  # beside those in use, so that undoing an edit or an override costs nothing


def prune(data: DatasetStages) -> int:
    """Remove a dataset's old artifacts and shards, and return how many folders went."""
    data.require_passed_audit()  # a half-copied dataset must not cost the work done on the whole one
    store, root = data.store, data.store.home(data.name)
    homes = [pointer.parent for pattern in ("*/CURRENT", "*/*/CURRENT") for pointer in root.glob(pattern)]
    current = [artifact for home in homes if (artifact := store.find(home.relative_to(store.home("")).as_posix()))]
    # Facts name the versions that an artifact was made from, and those are still read through it.
    in_use = {
        value
        for artifact in current
        for value in (artifact.version, *artifact.facts.values())
        if isinstance(value, str)
    }
    removed = 0
    for home in homes:
        with FileLock(home / ".lock"):
            spare = [folder for folder in _folders(home) if folder.name not in in_use]
            removed += _remove(sorted(spare, key=lambda folder: folder.stat().st_mtime_ns)[:-SPARE_VERSIONS])

    framings = {artifact.facts.get("framing") for artifact in current}
    live = set(data.current("splits").table("images", ["content_hash"]).content_hash.tolist())
    for shards in _folders(data.cache("shards")):
        with FileLock(shards / ".lock"):
            # The live images of a mostly dead shard are packed again when they are next needed.
            removed += _remove(
                [
                    shard
                    for shard in _folders(shards)
                    if shards.name not in framings
                    or read_table(shard / "index.parquet").content_hash.map(live.__contains__).mean() < 0.5
                ]
            )
    # Killed runs leave drafts. Another dataset's run may be writing the catalog, so only old ones go.
    for folder in (store.root, *(store.root / area / data.name for area in ("cache", "state", "reports"))):
        for draft in folder.glob(f"{DRAFT_PREFIX}*"):
            if time.time() - draft.stat().st_mtime > 86_400:
                discard(draft)
    return removed


def _folders(parent: Path) -> list[Path]:
    return [path for path in parent.glob("[!.]*") if path.is_dir()]


def _remove(folders: list[Path]) -> int:
    for folder in folders:
        # Renamed first, so that a kill leaves a draft to sweep up and never half an artifact.
        discard(folder.rename(folder.with_name(DRAFT_PREFIX + folder.name)))
    return len(folders)
