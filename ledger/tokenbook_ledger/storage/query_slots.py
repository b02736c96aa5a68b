"""Bounds the number of concurrent queries, and with it their total memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenbook_ledger.errors import Unavailable

MAX_WAITING_QUERIES = 64
QUEUE_TIMEOUT_SECONDS = 20.0


class QueryCancelled(Exception):
    """The request's client has disconnected, so no response is needed."""


class QuerySlots:
    """A first-in, first-out semaphore with a bounded queue. Thread-safe."""

    def __init__(self, slot_count: int, query_kind: str) -> None:
        self._slot_count = slot_count
        self._query_kind = query_kind
        self._running_count = 0
        self._queue = deque[object]()
        self._condition = threading.Condition()

    @contextmanager
    def acquire_slot(self, is_cancelled: Callable[[], bool], *, may_refuse: bool) -> Iterator[None]:
        """Block until a slot is free. Raise `QueryCancelled` if `is_cancelled()` is true, at once or at a wake-up.

        With `may_refuse`, raise `Unavailable` if the queue is full, or after `QUEUE_TIMEOUT_SECONDS`.
        """
        with self._condition:
            if may_refuse and len(self._queue) >= MAX_WAITING_QUERIES:
                raise self._build_busy_error()
            self._queue.append(waiter := object())
            try:
                is_ready = self._condition.wait_for(
                    lambda: is_cancelled() or (self._queue[0] is waiter and self._running_count < self._slot_count),
                    QUEUE_TIMEOUT_SECONDS if may_refuse else None,
                )
            finally:
                self._queue.remove(waiter)
                self._condition.notify_all()
            if is_cancelled():
                raise QueryCancelled
            if not is_ready:
                raise self._build_busy_error()
            self._running_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._running_count -= 1
                self._condition.notify_all()

    def wake_waiters(self) -> None:
        with self._condition:
            self._condition.notify_all()

    def _build_busy_error(self) -> Unavailable:
        return Unavailable(
            f"The console has reached its limit of concurrent {self._query_kind}, which is {self._slot_count}."
            " Try again later. To raise the limit, start the console with a higher TOKENBOOK_QUERY_CONCURRENCY."
        )
