"""A model in service: it takes uploads from many callers, and is replaced without any of them noticing."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image

from detection_assets.cores import usable_cores
from detection_assets.datasets.images import Upload
from detection_assets.inference.predictor import Predictor
from detection_assets.inference.sources import Source
from detection_assets.settings.card import read_version

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.2
_RETRY_SECONDS = 10
_UPLOADS_A_PASS = 8


class Loaded(NamedTuple):
    predictor: Predictor
    version: str


class _Job(NamedTuple):
    upload: Upload
    min_score: float | None
    answer: Future[dict[str, Any]]


class Service:
    """`load` gives the model that should serve now. It is called again whenever the result of `stamp` changes."""

    def __init__(self, load: Callable[[], Predictor], stamp: Callable[[], object]) -> None:
        self._load = load
        self._stamp = stamp
        self._seen = stamp()
        self.loaded = _warmed(load())
        self.fault: str | None = None  # why a newer model is not in service
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._busy = 0
        self._changed = threading.Condition()
        self._closed = threading.Event()
        for work in [self._watch, *[self._work] * min(usable_cores(), 16)]:
            threading.Thread(target=work, daemon=True).start()

    def submit(self, upload: Upload, min_score: float | None) -> Future[dict[str, Any]]:
        """The future gives the image's record, or raises why it cannot be read."""
        job = _Job(upload, min_score, Future())
        self._jobs.put(job)
        return job.answer

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_RETRY_SECONDS if self.fault else _WATCH_SECONDS):
            if (stamp := self._stamp()) == self._seen:
                continue
            try:
                predictor = self._load()
                self.loaded = _warmed(predictor)
            except Exception as error:  # whatever it is, the model in service goes on
                if self.fault != str(error):
                    logger.warning(f"{self.loaded.version} stays in service: {error}")
                self.fault = str(error)
            else:
                logger.info(f"Serving {self.loaded.version}")
                self._seen = stamp
                self.fault = None

    def _work(self) -> None:
        while True:
            with self._changed:  # a heavy model has fewer lanes than there are workers
                self._changed.wait_for(lambda: self._busy < self.loaded.predictor.lanes)
                self._busy += 1
            jobs = [self._jobs.get()]
            with suppress(queue.Empty):
                while len(jobs) < _UPLOADS_A_PASS and self._jobs.qsize() >= self.loaded.predictor.lanes:
                    jobs.append(self._jobs.get_nowait())
            jobs = [job for job in jobs if job.answer.set_running_or_notify_cancel()]
            for min_score in {job.min_score for job in jobs}:
                self._answer([job for job in jobs if job.min_score == min_score])
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def _answer(self, jobs: list[_Job]) -> None:
        predictor, version = self.loaded
        sources = [Source(str(place), job.upload) for place, job in enumerate(jobs)]
        try:
            results = predictor.process(sources, jobs[0].min_score, in_a_lane=len(jobs) > 1 or not self._jobs.empty())
            records = results.by_image(predictor.card)
        except Exception as error:
            for job in jobs:
                job.answer.set_exception(error)
            return
        for job, outcome, record in zip(jobs, results.outcomes, records, strict=True):
            if outcome.error:
                job.answer.set_exception(outcome.error)
            else:
                shown = {name: record[name] for name in ("width", "height", "status", "detections")}
                job.answer.set_result({"version": version, **shown})


def _warmed(predictor: Predictor) -> Loaded:
    """A first pass shows that it works, and spares a caller its set-up."""
    for in_a_lane in {False, predictor.lanes > 1}:
        predictor.process([Source("blank", Image.new("RGB", (64, 64)))], None, in_a_lane=in_a_lane)
    return Loaded(predictor, read_version(predictor.folder))
