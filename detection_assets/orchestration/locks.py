"""One run at a time for each dataset."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dagster as dg

from detection_assets.logs import console_logger, forwarding
from detection_assets.pipeline.dataset import DatasetPipeline


@contextmanager
def holding(dataset: DatasetPipeline, log: logging.Logger | None) -> Iterator[None]:
    with ExitStack() as held:
        with forwarding(log or console_logger()):  # only the wait is this log's; each step has its own
            held.enter_context(dataset.state.locked("run"))
        yield


def lock_resource(dataset: DatasetPipeline) -> dg.ResourceDefinition:
    """For runs in one process. Elsewhere each step has resources of its own, so the executor holds the lock."""

    @dg.resource(description=f"Keeps a second run of {dataset.name} waiting until this one ends.")
    def lock(context: dg.InitResourceContext) -> Iterator[None]:
        with holding(dataset, context.log):
            yield

    return lock
