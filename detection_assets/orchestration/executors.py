"""Where a run's steps execute."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import dagster as dg

from detection_assets.errors import require_extra
from detection_assets.orchestration.locks import holding
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import Executor

ON_GPU_QUEUE = {"dagster-celery/queue": "gpu"}


def executor_for(settings: Executor, datasets: Sequence[DatasetPipeline]) -> dg.ExecutorDefinition:
    if settings.kind == "in_process":
        return dg.in_process_executor

    @dg.executor(name=settings.kind, requirements=dg.multiple_process_executor_requirements())
    def executor(context: dg.InitExecutorContext) -> dg.Executor:
        if settings.kind == "celery":
            require_extra("celery", "dagster_celery", "redis")
            from detection_assets.orchestration.workers import celery_executor

            return _Locking(celery_executor(settings), datasets)
        create = dg.multiprocess_executor.executor_creation_fn
        config = {"max_concurrent": settings.processes, "retries": {"enabled": {}}}
        assert create
        return _Locking(create(context._replace(executor_config=config)), datasets)

    return executor


class _Locking(dg.Executor):
    """Holds the locks of a run's datasets while another executor runs its steps side by side."""

    def __init__(self, inner: dg.Executor, datasets: Sequence[DatasetPipeline]) -> None:
        self._inner = inner
        self._datasets = datasets

    @property
    def retries(self) -> Any:
        return self._inner.retries

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # Celery's loop asks the run's executor for its settings

    def execute(self, plan_context: Any, execution_plan: Any) -> Iterator[dg.DagsterEvent]:
        owners = {key.path[0] for key in plan_context.job.get_definition().asset_layer.selected_asset_keys}
        with ExitStack() as locks:
            for dataset in self._datasets:  # always in the same order, so that two runs cannot block each other
                if dataset.name in owners:
                    locks.enter_context(holding(dataset, plan_context.log))
            yield from self._inner.execute(plan_context, execution_plan)
