"""`Run`: the calls and the spend of one `limit_run` block, which its tasks and threads share."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from copy import copy
from decimal import Decimal
from typing import NamedTuple

from tokenbook import attribution, delivery, faults
from tokenbook.dialects.values import EventFields
from tokenbook.estimates.preflight import Pricer
from tokenbook.estimates.run_costs import iter_costs
from tokenbook.refusal import Refused
from tokenbook.scopes import Tags

_lock = threading.RLock()


class RunLimitExceeded(Refused):
    """`limit` is `max_usd` or `max_calls`. The counts are those at the run's first refusal."""

    def __init__(
        self,
        limit: str,
        allowed: int | Decimal,
        call_count: int,
        spent_usd: Decimal | None,
        trace_id: str,
        unpriced_model: str | None = None,
    ) -> None:
        super().__init__(limit, allowed, call_count, spent_usd, trace_id, unpriced_model)
        self.limit, self.allowed, self.call_count, self.spent_usd = limit, allowed, call_count, spent_usd
        self.trace_id, self.unpriced_model = trace_id, unpriced_model

    def __str__(self) -> str:
        usage = f"{self.call_count:,} call{'' if self.call_count == 1 else 's'}"
        if self.unpriced_model:
            return (
                f"Run {self.trace_id} was stopped after {usage}: {self.unpriced_model} has no price, so max_usd cannot"
                " be enforced. Name a private host's provider in init(hosts=), pass pricer=, or use only max_calls."
            )
        if self.spent_usd is not None:
            usage += f" and ${self.spent_usd.normalize():,f}"
        return f"Run {self.trace_id} was stopped after {usage}: it reached {self.limit}={Decimal(self.allowed):f}."


class Run(Tags):
    """A `Tags` block, so it propagates like tags. Leaving the block raises the refusal, if a call was refused."""

    def __init__(self, owner: object, max_usd: Decimal | None, max_calls: int | None, pricer: Pricer | None) -> None:
        self.owner = owner
        self.parent = get_current_run()
        labels = attribution.get_current_labels(is_model_call=False)
        trace_id = labels.get("trace_id") or (self.parent and self.parent.trace_id)
        self.trace_id: str = trace_id or delivery.generate_id().replace("-", "")
        super().__init__({"trace_id": self.trace_id})
        self.is_open = False
        self.call_count = 0
        """The attempts that have started, including an SDK's retries."""
        self.refusal: RunLimitExceeded | None = None
        self._max_usd, self._max_calls, self._pricer = max_usd, max_calls, pricer
        self._spent_usd = Decimal(0)
        self._unpriced_model: str | None = None
        self._pending_usage: deque[tuple[list[EventFields], bytes]] = deque()

    def __enter__(self) -> None:
        super().__enter__()
        self.is_open = True

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        self.is_open = False
        self.update_spend()
        error = exception[1]
        if self.refusal and (error is None or (isinstance(error, Exception) and not isinstance(error, Refused))):
            raise copy(self.refusal)

    @property
    def spent_usd(self) -> Decimal | None:
        """The cost of the finished calls. None if the run has no pricer, or if any call is unpriced."""
        self.update_spend()
        return self._spent_usd if self._pricer and not self._unpriced_model else None

    def iter_enclosing_runs(self) -> Iterator[Run]:
        """Yield this run first, and the outermost run last."""
        run: Run | None = self
        while run:
            yield run
            run = run.parent

    def check_limits(self, event: EventFields) -> None:
        """Raise `RunLimitExceeded` if this run or an enclosing one allows no further call."""
        with _lock:
            refusal = None
            for run in reversed(list(self.iter_enclosing_runs())):  # a refusal also stops the runs inside
                refusal = run.refusal = refusal or run.refusal or run._create_refusal(event)
        if refusal:
            raise copy(refusal)  # a shared instance would accumulate the tracebacks and notes of every caller

    def start_call(self, event: EventFields) -> None:
        """Count a call in this run and the enclosing ones, or raise `RunLimitExceeded` and count it in none."""
        event.setdefault("trace_id", self.trace_id)
        with _lock:
            self.check_limits(event)
            for run in self.iter_enclosing_runs():
                run.call_count += 1

    def add_usage(self, events: list[EventFields], body: bytes = b"") -> None:
        """Queue the `events` of one attempt. Takes no lock, because a finalizer may call it."""
        for run in self.iter_enclosing_runs():
            if run._pricer:
                run._pending_usage.append((events, body))

    def update_spend(self) -> None:
        """Price the queued usage of this run."""
        with _lock:
            while self._pricer and self._pending_usage:
                events, body = self._pending_usage.popleft()
                try:
                    for event, cost_usd in iter_costs(events, body, self._pricer):
                        self._add_cost(event, cost_usd)
                except Exception:
                    faults.report_exception("the cost of a run")
                    self._add_cost(events[0], None)

    def _add_cost(self, event: EventFields, cost_usd: Decimal | None) -> None:
        if cost_usd is not None:
            self._spent_usd += cost_usd
        elif self._unpriced_model is None:
            self._unpriced_model = "/".join(filter(None, (event["provider"], event["model"] or event.get("operation"))))
            if self._max_usd is not None:
                faults.log_warning("run cost", "%s has no price, so its run allows no more calls", self._unpriced_model)

    def _create_refusal(self, event: EventFields) -> RunLimitExceeded | None:
        spent_usd = self.spent_usd
        state = self.call_count, spent_usd, event.get("trace_id", self.trace_id)
        if self._max_usd is not None and (spent_usd is None or spent_usd >= self._max_usd):
            return RunLimitExceeded("max_usd", self._max_usd, *state, self._unpriced_model)
        if self._max_calls is not None and self.call_count >= self._max_calls:
            return RunLimitExceeded("max_calls", self._max_calls, *state)
        return None


class DaemonMembership(NamedTuple):
    """Lasts only while `run` is open: a daemon thread may be a worker that a library started on first use."""

    run: Run


def get_current_run(scope: attribution.Scope | None = None) -> Run | None:
    """Return the innermost run of `scope`, by default the current one."""
    for owner in (scope or attribution.scope.get()).iter_owners():
        if isinstance(owner, Run):
            return owner
        if isinstance(owner, DaemonMembership):
            return next((run for run in owner.run.iter_enclosing_runs() if run.is_open), None)
    return None


def add_manual_event(event: EventFields) -> None:
    """Add the cost of an event of `record` to the current runs. It is not a call, and is never refused."""
    if run := get_current_run():
        event.setdefault("trace_id", run.trace_id)
        run.add_usage([event])
        for enclosing in run.iter_enclosing_runs():
            enclosing.update_spend()


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)  # another thread may have held it
