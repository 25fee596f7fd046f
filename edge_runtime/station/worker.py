"""A daemon thread for work that the inspection loop must never wait for."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

log = logging.getLogger(__name__)

PERIODIC_TASK_INTERVAL_S = 0.5
Job = Callable[[], object]


class Worker:
    """Runs jobs in order, and `periodic_task` twice a second or while it returns True.

    Unlike a ThreadPoolExecutor it does not block the process's exit on a job that hangs.
    """

    def __init__(self, name: str, periodic_task: Callable[[], bool] = bool) -> None:
        self._periodic_task = periodic_task
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_jobs, name=name, daemon=True)
        self._thread.start()

    @property
    def queue_length(self) -> int:
        return self._jobs.qsize()

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    def close(self, timeout_s: float | None = None) -> None:
        """Finish the submitted jobs, or abandon them after `timeout_s`."""
        self._jobs.put(None)
        self._thread.join(timeout_s)

    def _process_jobs(self) -> None:
        task_time = time.monotonic() + PERIODIC_TASK_INTERVAL_S
        while True:
            with suppress(queue.Empty):
                if (job := self._jobs.get(timeout=max(0, task_time - time.monotonic()))) is None:
                    return
                self._run_job(job)
            if time.monotonic() >= task_time:
                has_more = self._run_job(self._periodic_task)
                task_time = time.monotonic() + (0.01 if has_more else PERIODIC_TASK_INTERVAL_S)

    def _run_job(self, job: Job) -> object:
        try:
            return job()
        except Exception as error:
            log.error("A job of the %s thread failed: %s", self._thread.name, error)
            return None
