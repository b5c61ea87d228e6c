"""One run at a time for each dataset, by a file lock that the system frees if the run dies."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg
from filelock import FileLock

from detection_assets.pipeline.data import DatasetStages


@contextmanager
def holding(data: DatasetStages, log: logging.Logger | None) -> Iterator[None]:
    data.store.claim()
    path = data.state("run.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    held = FileLock(path)
    try:
        held.acquire(blocking=False)
    except TimeoutError:
        if log:
            log.info(f"Waiting for another run of {data.name} to end")
        held.acquire()
    try:
        yield
    finally:
        held.release()


def lock_resource(data: DatasetStages) -> dg.ResourceDefinition:
    """For runs in one process. Elsewhere each step has resources of its own, so the executor holds the lock."""

    @dg.resource(description=f"Keeps a second run of {data.name} waiting until this one ends.")
    def lock(context: dg.InitResourceContext) -> Iterator[None]:
        with holding(data, context.log):
            yield

    return lock
