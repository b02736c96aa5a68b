"""Real enforcers and the console's real allocation, with a fake clock, network, pipeline and lease table."""

import heapq
import random
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count

from tokenbook.budgets import BudgetExceeded, BudgetPending
from tokenbook.budgets.enforcer import Clock, Enforcer
from tokenbook_ledger.budgets.enforcement.exchange import ClaimEntry, allocate_grants
from tokenbook_ledger.budgets.enforcement.grants import Holding
from tokenbook_ledger.budgets.enforcement.lease_records import StoredLease
from tokenbook_ledger.budgets.enforcement.results import BudgetStateRequest
from tokenbook_ledger.budgets.results import BudgetState
from tokenbook_schemas.budget_protocol import ScopeFilter

START = datetime(2026, 3, 10, 12, tzinfo=UTC)
TOKEN_USD = Decimal("0.00001")
EMPTY_FILTER_BITS = ScopeFilter.from_scopes("salt", []).encode()
SHIPPING_SECONDS = 0.4
PROGRESS_SECONDS = 2


def to_datetime(seconds):
    return START + timedelta(seconds=seconds)


@dataclass
class Console:
    """Each console refreshes its own view of the ledger."""

    data_through: float = -1
    spent_usd: Decimal = Decimal(0)


class Simulation:
    """One tenant with one budget. A task is a generator that yields the seconds to sleep."""

    def __init__(self, seed, limit_usd=5, console_count=1, rate_factor=1):
        self.random = random.Random(seed)
        self.now = 0.0
        self.limit_usd, self.rate_factor = Decimal(limit_usd), rate_factor
        self.consoles = [Console() for _ in range(console_count)]
        self.is_stalled = self.is_console_down = False
        self.calls = []
        """The time at which each call's event reaches Kafka, and its cost."""
        self.refusals, self.waits = [], []
        self.request_count = self.caller_count = 0
        self._records, self._queue, self._order = [], [], count()
        self._data_through = -1
        self.start_task(self._run_pipeline())

    @property
    def spent_usd(self):
        return sum(cost_usd for _, cost_usd in self.calls)

    def start_task(self, task, delay=0):
        heapq.heappush(self._queue, (self.now + delay, next(self._order), task))

    def run_callers(self, max_seconds=600):
        """Run until every caller has ended, or for `max_seconds`."""
        end = self.now + max_seconds
        while self.caller_count and self.now < end:
            self._run_step()

    def run_for(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self._run_step()

    def _run_step(self):
        self.now, _, task = heapq.heappop(self._queue)
        if (delay := next(task, None)) is not None:
            self.start_task(task, delay)

    def _run_pipeline(self):
        while True:
            if not self.is_stalled:
                self._data_through = self.now
            for console in self.consoles:
                if console is self.consoles[0] or self.random.random() < 0.7:
                    console.data_through = self._data_through
                    console.spent_usd = sum((cost for at, cost in self.calls if at <= self._data_through), Decimal(0))
            yield PROGRESS_SECONDS

    def answer_request(self, body):
        self.request_count += 1
        console, request = self.random.choice(self.consoles), BudgetStateRequest.model_validate(body)
        state = BudgetState.model_construct(
            name="budget",
            period="day",
            limit_usd=self.limit_usd,
            spent_usd=console.spent_usd,
            exceeded=console.spent_usd >= self.limit_usd,
            spent_is_partial=False,
            resets_at=START + timedelta(hours=12),
            count_estimates=True,
            unpriced_call_usd=Decimal("0.01"),
        )
        entries = [ClaimEntry(claim, request, START.date(), [state]) for claim in request.claims]
        data_through = to_datetime(console.data_through)
        grants = allocate_grants(
            entries, to_datetime(self.now), lambda _: self._load_leases(data_through), self._records.extend
        )
        return {
            "grants": [grant.model_dump(mode="json") for grant in grants],
            "rates": [{"output_tokens": float(TOKEN_USD * 10**9 * self.rate_factor)} for _ in request.rate_keys],
            "scope_fields": [["tenant"]],
            "filter_salt": "salt",  # never lists the tenant, which is the worst case
            "filter_bits": None if request.filter_salt else EMPTY_FILTER_BITS,
            "data_through": data_through.isoformat(),
        }

    def _load_leases(self, data_through):
        latest, confirmed = {}, defaultdict(int)
        for record in self._records:
            if record.expires_at > data_through:
                latest[record.lease_id] = record
                if record.recorded_at <= data_through:
                    confirmed[record.lease_id] = record.acknowledged
        leases = defaultdict(dict)
        for lease_id, record in latest.items():
            holding = Holding(record.granted, record.used, confirmed[lease_id])
            leases[record.scope_hash][lease_id] = StoredLease(holding, record.acknowledged, record.expires_at)
        return leases


class Process:
    def __init__(self, simulation, clock_skew=0, parent=None):
        self.simulation = simulation
        clock = Clock(lambda: simulation.now, lambda: START.timestamp() + simulation.now + clock_skew)
        self.enforcer = Enforcer(lambda: None, clock, parent.enforcer if parent else None)
        self.start_poller()

    def start_poller(self):
        self.is_running = True
        self.simulation.start_task(self._run_poller())

    def start_caller(self, *, max_calls=None, call_seconds=0.05, tokens=(1000, 1000), exits=False):
        """The caller stops at its first refusal."""
        self.simulation.caller_count += 1
        self.simulation.start_task(self._run_caller(max_calls, call_seconds, tokens, exits))

    def _run_caller(self, max_calls, call_seconds, tokens, exits):
        simulation = self.simulation
        try:
            for call_index in range(max_calls or 10**6):
                reservation = yield from self._admit_call(call_index)
                yield call_seconds * simulation.random.uniform(0.5, 1.5)
                token_count = simulation.random.randint(*tokens)
                simulation.calls.append((simulation.now + SHIPPING_SECONDS, token_count * TOKEN_USD))
                reservation.record_events(
                    [{"tenant": "acme", "provider": "openai", "billed_output_tokens": token_count}]
                )
        except BudgetExceeded as refusal:
            simulation.refusals.append(refusal.reason)
        if exits:
            self.is_running = False
            yield SHIPPING_SECONDS + 0.2
            while self.enforcer.has_open_claims() and not simulation.is_console_down:
                yield from self._run_exchange(is_final=True)
        simulation.caller_count -= 1

    def _admit_call(self, call_index):
        pending, started_at = None, self.simulation.now
        while True:
            try:
                return self.enforcer.admit_call({"tenant": "acme"}, pending)
            except BudgetPending as error:
                pending = error
            while not pending.is_ready():
                yield 0.05
            self.simulation.waits.append((call_index, self.simulation.now - started_at))

    def _run_poller(self):
        while self.is_running:
            if self.enforcer.get_next_exchange_time() <= self.simulation.now:
                yield from self._run_exchange()
            yield 0.05

    def _run_exchange(self, is_final=False):
        """One response in 10 is lost after the console has stored its grants."""
        simulation = self.simulation
        exchange = self.enforcer.begin_exchange(simulation.now - SHIPPING_SECONDS, is_final=is_final)
        yield simulation.random.uniform(0.005, 0.08)
        response = None if simulation.is_console_down else simulation.answer_request(exchange.body)
        yield simulation.random.uniform(0.005, 0.08)
        if response is None or exchange.body["sequence"] % 10 == 7:
            self.enforcer.fail_exchange()
        else:
            self.enforcer.finish_exchange(exchange, response)
