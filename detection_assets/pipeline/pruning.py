"""Keeping the cache's size bounded. The state is never touched."""

import time
from contextlib import suppress

from detection_assets.errors import DamagedError
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.sources import SOURCE_PREFIX, mirror_of
from detection_assets.stages.training import TargetFacts
from detection_assets.store.atomic import DRAFT_PREFIX, discard, subfolders, withdraw
from detection_assets.training.image_cache import SHARDS, prune_shards

_DRAFT_LIFE_SECONDS = 86_400


def prune(dataset: DatasetPipeline) -> int:
    """Remove a dataset's old artifacts and shards, and return how many folders went."""
    data = dataset.audited()  # a half-copied dataset must not cost the work done on the whole one
    cache = dataset.cache
    framings = set()
    for name in dataset.settings.networks:
        if cache.was_built(f"{name}/targets"):
            with suppress(DamagedError):
                framings.add(cache.current(f"{name}/targets", TargetFacts).facts.framing)
    parts = {source.cache.part for source in dataset.sources}
    for folder in [*cache.home().glob(f"{SOURCE_PREFIX}*"), *cache.memos.glob(f"{SOURCE_PREFIX}*")]:
        if folder.name not in parts:
            withdraw(folder)
    mirror_of(cache).keep_only(dataset.settings.places)
    live_hashes = set(data.splits.table("images", ["content_hash"]).content_hash.tolist())
    removed = cache.prune() + prune_shards(cache.memos / SHARDS, framings, live_hashes)
    for folder in cache.memos.glob("shards*"):
        if folder.name != SHARDS:  # an earlier decoder's
            discard(folder)

    # Killed runs leave drafts. Another dataset's run may be writing the catalog, so only old ones go.
    root = dataset.store.root
    areas = [root / area / dataset.name for area in ("cache", "state", "reports")]
    memo_folders = [folder for source in dataset.sources for folder in subfolders(source.cache.memos)]
    for folder in (root, *areas, *memo_folders):
        for draft in folder.glob(f"{DRAFT_PREFIX}*"):
            if time.time() - draft.stat().st_mtime > _DRAFT_LIFE_SECONDS:
                discard(draft)
    return removed
