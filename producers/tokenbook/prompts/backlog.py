"""A bounded job queue for a background thread. Adding a job never blocks, so a finalizer may do it."""

import time
from _queue import Empty, SimpleQueue  # re-entrant, and not replaced by gevent
from _thread import allocate_lock
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tokenbook import faults
from tokenbook.delivery.forking import get_unpatched_attribute

MAX_BYTES = 32 << 20
BATCH_SECONDS = 10.0  # jobs run several times faster in a batch than one by one


class Backlog:
    """The queue of one process. Its thread runs only while there are jobs, and first waits for more of them."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._queued_bytes = 0
        self._wakeup_queue: SimpleQueue[None] = SimpleQueue()
        self._thread_lock = allocate_lock()
        self._job_lock = allocate_lock()

    def add_job(self, job: Callable[[], None], size_bytes: int) -> bool:
        """Queue `job`, or return False if `size_bytes` more would exceed `MAX_BYTES`."""
        if self._queued_bytes + size_bytes > MAX_BYTES:
            return False
        self._queued_bytes += size_bytes
        self._jobs.append((job, size_bytes))
        if self._queued_bytes > MAX_BYTES // 16 and self._wakeup_queue.empty():
            self._wakeup_queue.put(None)
        if self._thread_lock.acquire(blocking=False):
            try:
                get_unpatched_attribute("_thread", "start_new_thread")(self._run_worker, ())
            except RuntimeError:  # the process is exiting, or has reached its thread limit
                self._thread_lock.release()
        return True

    def drain_jobs(self, timeout: float) -> None:
        """Run the currently queued jobs on the calling thread, and wait for the job in progress."""
        deadline = time.monotonic() + timeout
        for _ in range(len(self._jobs) + 1):
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0 or not self._job_lock.acquire(timeout=min(remaining_seconds, 3600)):
                return
            try:
                self._run_next_job()
            finally:
                self._job_lock.release()

    def _run_next_job(self) -> None:
        if self._jobs:
            job, size_bytes = self._jobs.popleft()
            # Reset when the queue is empty, so that updates lost to a race do not accumulate.
            self._queued_bytes = self._queued_bytes - size_bytes if self._jobs else 0
            try:
                job()
            except Exception:
                faults.report_exception("a prompt's segments")

    def _run_worker(self) -> None:
        while True:
            with suppress(Empty):
                self._wakeup_queue.get(timeout=BATCH_SECONDS)
            while self._jobs:
                with self._job_lock:
                    self._run_next_job()
            self._thread_lock.release()
            if not self._jobs or not self._thread_lock.acquire(blocking=False):
                return
