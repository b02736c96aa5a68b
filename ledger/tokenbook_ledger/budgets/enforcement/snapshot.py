"""What the console reads from the ledger to answer claims. Each process of each service polls, so it is cached."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from math import inf

from tokenbook_ledger.budgets.catalog import BudgetCatalog, BudgetSet
from tokenbook_ledger.budgets.enforcement.rate_bounds import RateBounds
from tokenbook_ledger.budgets.results import BudgetState
from tokenbook_ledger.budgets.utilization import CallScope, query_call_budgets
from tokenbook_ledger.pricing.timeline import Timeline, load_timeline, query_server_time
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.progress import Freshness, load_freshness
from tokenbook_ledger.storage.rule_sets import RuleSetCache
from tokenbook_schemas.budget_protocol import Scope

SNAPSHOT_TTL_SECONDS = 5.0
_FRESHNESS_TTL_SECONDS = 0.5
_PREFETCH_SECONDS = 12.0  # longer than the interval at which a process renews a lease
_MAX_PREFETCHED_SCOPES = 5000
_SKEW_MARGIN = timedelta(seconds=5)


@dataclass
class SpendSnapshot:
    """Each spend is read after `data_through` is, so it includes every event that Kafka had by then."""

    db: Database
    budgets: BudgetSet
    data_through: datetime | None
    requested_at: dict[Scope, float]
    """The scopes in recent use. A query has a high fixed cost, so the first one reads them all."""
    is_contended: bool = False
    """A claim got less than it requested, so newer data may let a waiting call start."""
    _states: dict[tuple[date, Scope], list[BudgetState]] = field(default_factory=dict)

    def load_states(self, day: date, scopes: Collection[Scope]) -> dict[Scope, list[BudgetState]]:
        """Return the budgets that set exactly the keys of each scope, in the periods that contain `day`."""
        self.requested_at.update(dict.fromkeys(scopes, time.monotonic()))
        if any((day, scope) not in self._states for scope in scopes):
            missing = [CallScope(*scope) for scope in self.requested_at if (day, scope) not in self._states]
            start_of_day = datetime(day.year, day.month, day.day, tzinfo=UTC)
            results = query_call_budgets(self.db, self.budgets, missing, start_of_day)
            for scope, states in zip(missing, results, strict=True):
                self._states[day, scope] = [
                    item for item in states if (item.tenant, item.feature, item.user_id) == scope
                ]
        return {scope: self._states[day, scope] for scope in scopes}


class SnapshotCache:
    """Not thread-safe."""

    def __init__(self, db: Database, rule_sets: RuleSetCache, catalog: BudgetCatalog) -> None:
        self._db, self._rule_sets, self._catalog = db, rule_sets, catalog
        self._freshness = Freshness(None, 0, None)
        self._snapshot: SpendSnapshot | None = None
        self._timeline: Timeline | None = None
        self._rate_bounds: RateBounds | None = None
        self._freshness_at = self._snapshot_at = self._timeline_at = -inf
        self._clock_offset = timedelta(0)

    def load_snapshot(self) -> SpendSnapshot:
        now, previous = time.monotonic(), self._snapshot
        if now - self._freshness_at >= _FRESHNESS_TTL_SECONDS:
            self._freshness = load_freshness(self._db)
            local_time = datetime.now(UTC)  # read first, so that the offset errs towards a later time
            self._clock_offset, self._freshness_at = query_server_time(self._db) - local_time, now
        data_through = self._freshness.data_through
        is_recent = now - self._snapshot_at < SNAPSHOT_TTL_SECONDS
        if previous and is_recent and not (previous.is_contended and previous.data_through != data_through):
            return previous
        requests = previous.requested_at.items() if previous else ()
        recent = [(scope, at) for scope, at in requests if now - at < _PREFETCH_SECONDS]
        budgets = self._catalog.load_budgets(self._rule_sets.load_rules())
        self._snapshot = SpendSnapshot(self._db, budgets, data_through, dict(recent[:_MAX_PREFETCHED_SCOPES]))
        self._snapshot_at = now
        return self._snapshot

    def get_server_time(self) -> datetime:
        """Return the time on ClickHouse's clock, which all consoles share."""
        return datetime.now(UTC) + self._clock_offset

    def get_record_time(self) -> datetime:
        """Return a time that `data_through` has not reached, also if a worker's clock is ahead."""
        now, worker_time = self.get_server_time(), self._freshness.worker_seen_at
        return worker_time + _SKEW_MARGIN if worker_time and worker_time > now else now

    def load_rate_bounds(self) -> RateBounds:
        if not self._timeline or time.monotonic() - self._timeline_at >= SNAPSHOT_TTL_SECONDS:
            self._timeline, self._timeline_at = load_timeline(self._db, self._timeline), time.monotonic()
        if not self._rate_bounds or self._rate_bounds.card is not self._timeline.current:
            self._rate_bounds = RateBounds(self._timeline.current)
        return self._rate_bounds
