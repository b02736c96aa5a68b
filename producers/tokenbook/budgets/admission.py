"""The results of `admit_call`, other than a refusal."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any
lazy import asyncio

type Events = Sequence[Mapping[str, Any]]

_POLL_SECONDS = 0.01


class Reservation:
    """An admitted call. If it is dropped without `record_events`, it records no events."""

    __slots__ = ("_leases", "_submit")

    def __init__(self, submit: Callable[[Any, Events], None], leases: object) -> None:
        self._submit = submit
        self._leases = leases

    def record_events(self, events: Events) -> None:
        """Count the attempt's `events`, after they are emitted. Takes no lock. Later calls have no effect."""
        leases, self._leases = self._leases, None
        if leases is not None:
            self._submit(leases, events)

    def __del__(self) -> None:
        if self._leases is not None:
            self.record_events(())


class BudgetPending(Exception):
    """The call must wait for the console. After the wait, pass this exception to `admit_call` as `pending`."""

    def __init__(self, deadline: float, is_ready: Callable[[], bool]) -> None:
        super().__init__()
        self.deadline = deadline
        """The monotonic time from which `admit_call` admits or refuses the call without another wait."""
        self.is_ready = is_ready

    def wait(self) -> None:
        """Block until the console has answered, or until the deadline."""
        while not self.is_ready():
            time.sleep(_POLL_SECONDS)

    async def wait_async(self) -> None:
        """Like `wait`, under asyncio or Trio, without blocking the event loop."""
        try:
            asyncio.get_running_loop()
            sleep = asyncio.sleep
        except RuntimeError:
            sleep = sys.modules["trio"].sleep
        while not self.is_ready():
            await sleep(_POLL_SECONDS)
