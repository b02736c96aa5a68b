"""Answers `POST /v1/budgets/state`. Concurrent requests share their queries and their insert."""

from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import NamedTuple

from tokenbook_ledger.budgets.catalog import BudgetCatalog
from tokenbook_ledger.budgets.enforcement.exchange import ClaimEntry, allocate_grants
from tokenbook_ledger.budgets.enforcement.grants import is_contended
from tokenbook_ledger.budgets.enforcement.lease_records import load_leases, save_leases
from tokenbook_ledger.budgets.enforcement.near_limit import NearLimitFilter
from tokenbook_ledger.budgets.enforcement.results import BudgetGrant, BudgetStateRequest, BudgetStateResponse
from tokenbook_ledger.budgets.enforcement.snapshot import SnapshotCache, SpendSnapshot
from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_ledger.pricing.card import to_epoch_us
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.rule_sets import RuleSetCache
from tokenbook_schemas.budget_protocol import Scope
from tokenbook_schemas.event import EARLIEST_TS

MAX_QUEUED_REQUESTS = 2000
MAX_CLOCK_SKEW = timedelta(days=1)
_MAX_BATCH_CLAIMS = 5000
_MAX_FILTER_LAG = timedelta(seconds=60)
_FORBIDDEN_GRANT = BudgetGrant(is_permitted=False)
_UNLIMITED_GRANT = BudgetGrant()


class _Job(NamedTuple):
    request: BudgetStateRequest
    tenant: str | None
    clock_skew: timedelta
    day: date
    future: Future[BudgetStateResponse]

    def is_permitted(self, scope: Scope) -> bool:
        return self.tenant is None or self.tenant == scope[0]


class EnforcementService:
    """Thread-safe."""

    def __init__(self, db: Database, rule_sets: RuleSetCache, catalog: BudgetCatalog) -> None:
        self._db = db
        self._cache = SnapshotCache(db, rule_sets, catalog)
        self._near_limit = NearLimitFilter(db)
        self._queue: deque[_Job] = deque()
        self._executor = ThreadPoolExecutor(1, "tokenbook-budget-grants")

    def submit_request(self, request: BudgetStateRequest, tenant: str | None) -> Future[BudgetStateResponse]:
        """With `tenant`, the response describes only that tenant's scopes. Never blocks."""
        now = self._cache.get_server_time()
        skew_seconds = 0 if request.time is None else request.time - now.timestamp()
        if abs(skew_seconds) > MAX_CLOCK_SKEW.total_seconds():
            raise UserError(f"time differs from the ledger's clock by {skew_seconds:.0f} s, which is more than a day.")
        if len(self._queue) >= MAX_QUEUED_REQUESTS:
            raise Unavailable(f"{MAX_QUEUED_REQUESTS} requests for budget state are waiting. Try again.")
        clock_skew = timedelta(seconds=skew_seconds)
        job = _Job(request, tenant, clock_skew, (now + clock_skew).astimezone(UTC).date(), Future())
        self._queue.append(job)
        self._executor.submit(self._process_queued_jobs)
        return job.future

    def _process_queued_jobs(self) -> None:
        jobs, claim_count = [], 0
        while self._queue and claim_count < _MAX_BATCH_CLAIMS:
            job = self._queue.popleft()
            if job.future.set_running_or_notify_cancel():
                jobs.append(job)
                claim_count += len(job.request.claims)
        if not jobs:
            return
        try:
            snapshot = self._cache.load_snapshot()
            grants = self._compute_grants(jobs, snapshot)
            responses = [self._build_response(*pair, snapshot) for pair in zip(jobs, grants, strict=True)]
        except Exception as error:
            for job in jobs:
                job.future.set_exception(error)
        else:
            for job, response in zip(jobs, responses, strict=True):
                job.future.set_result(response)

    def _compute_grants(self, jobs: Sequence[_Job], snapshot: SpendSnapshot) -> list[list[BudgetGrant]]:
        scopes_by_day: dict[date, set[Scope]] = defaultdict(set)
        for job in jobs:
            scopes_by_day[job.day].update(claim.scope for claim in job.request.claims if job.is_permitted(claim.scope))
        states = {day: snapshot.load_states(day, scopes) for day, scopes in scopes_by_day.items()}
        grants = [[_FORBIDDEN_GRANT] * len(job.request.claims) for job in jobs]
        entries, positions = [], []
        for job, job_grants in zip(jobs, grants, strict=True):
            for index, claim in enumerate(job.request.claims):
                if job.is_permitted(claim.scope):
                    job_grants[index] = _UNLIMITED_GRANT
                    if budgets := states[job.day][claim.scope]:
                        entries.append(ClaimEntry(claim, job.request, job.day, budgets))
                        positions.append((job_grants, index))
        if entries:
            load = partial(load_leases, self._db, data_through=snapshot.data_through or EARLIEST_TS)
            results = allocate_grants(entries, self._cache.get_record_time(), load, partial(save_leases, self._db))
            for (job_grants, index), grant in zip(positions, results, strict=True):
                job_grants[index] = grant
            snapshot.is_contended |= any(map(is_contended, (entry.claim for entry in entries), results, strict=True))
        return grants

    def _build_response(self, job: _Job, grants: list[BudgetGrant], snapshot: SpendSnapshot) -> BudgetStateResponse:
        now, request = self._cache.get_server_time(), job.request
        near_limit = None
        if job.tenant is None and job.day == now.date() and _is_current(snapshot.data_through, now):
            near_limit = self._near_limit.get_filter(snapshot.budgets, now)
        return BudgetStateResponse(
            grants=grants,
            rates=[
                self._cache.load_rate_bounds().compute_rates(key, to_epoch_us(now), job.tenant)
                for key in request.rate_keys
            ],
            scope_fields=snapshot.budgets.key_sets,
            filter_salt=near_limit.salt if near_limit else None,
            filter_bits=near_limit.bits if near_limit and near_limit.salt != request.filter_salt else None,
            clock_skew_seconds=round(job.clock_skew.total_seconds()),
            data_through=snapshot.data_through,
        )


def _is_current(data_through: datetime | None, now: datetime) -> bool:
    return data_through is not None and now - data_through < _MAX_FILTER_LAG
