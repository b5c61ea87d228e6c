"""dagster-celery on Redis, set up so that a dead worker's step goes to another, and a live one's never does."""

import os
import socket
import time
from collections.abc import Sequence
from typing import Any

import celery
import celery.bootsteps
from celery.worker import state
from dagster_celery.executor import CeleryExecutor
from dagster_celery.make_app import make_app
from dagster_celery.tasks import create_task

from detection_assets.errors import UserError
from detection_assets.project import Executor
from detection_assets.settings.base import from_environment

_ATTEMPTS = 3


def celery_executor(settings: Executor) -> CeleryExecutor:
    broker = from_environment(settings.broker)
    if not broker.startswith(("redis://", "rediss://")):
        raise UserError(f"`executor.broker` names {settings.broker}, which does not hold a redis:// URL.")
    config = {
        # A step stays in Redis until it has ended, and comes back when its worker has been silent too long.
        "task_acks_late": True,
        "task_reject_on_worker_lost": True,
        "broker_transport_options": {
            "visibility_timeout": settings.lost_after_seconds,
            "unacked_restore_interval": settings.lost_after_seconds / 4,
            "unacked_restore_throttle": 1,
            "max_retries": 3,
        },
        # A process for each step reads the project file as it now stands, and frees the GPU's memory.
        "worker_max_tasks_per_child": 1,
        "worker_concurrency": 1,
    }
    return CeleryExecutor.for_cli(broker=broker, backend=broker, config_source=config)


def work(settings: Executor, queues: Sequence[str]) -> None:
    """Run steps from the queues until stopped."""
    app = make_app(celery_executor(settings).app_args())
    create_task(app, base=_Counted)
    app.steps["consumer"].add(_Heartbeat)
    name = f"{os.getpid()}@{socket.gethostname()}"
    app.worker_main(["worker", f"--queues={','.join(queues)}", f"--hostname={name}", "--loglevel=WARNING"])


class _Counted(celery.Task):
    """A step that kills its worker, as by using all the memory, must not go round for ever."""

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        key = f"detection-assets-attempts-{task_id}"
        attempts, _ = self.backend.client.pipeline().incr(key).expire(key, 30 * 86_400).execute()
        if attempts > _ATTEMPTS:
            raise UserError(f"{_ATTEMPTS} workers have died in this step. Did they run out of memory?")


class _Heartbeat(celery.bootsteps.StartStopStep):
    """Renews this worker's claim on its steps, which Redis would else hand out again in a long training."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timer: Any = None

    def start(self, consumer: Any) -> None:
        channel = consumer.task_consumer.channel

        def beat() -> None:
            for request in list(state.reserved_requests):
                channel.client.zadd(channel.unacked_index_key, {request.message.delivery_tag: time.time()}, xx=True)
                if request.id in state.revoked and request in state.active_requests:
                    request.terminate(consumer.pool)  # Dagster's cancelling reaches only the steps that wait

        self._timer = consumer.timer.call_repeatedly(channel.visibility_timeout / 4, beat)

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()
