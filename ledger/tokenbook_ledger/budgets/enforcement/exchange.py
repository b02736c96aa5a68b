"""Answers a batch of claims with one read of the leases, one write, and one more read."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

from tokenbook_ledger.budgets.enforcement.grants import Holding, ScopeAllocator, has_increase
from tokenbook_ledger.budgets.enforcement.lease_records import LeaseRecord, StoredLease, StoredLeases
from tokenbook_ledger.budgets.enforcement.results import BudgetClaim, BudgetGrant, BudgetStateRequest
from tokenbook_ledger.budgets.results import BudgetState
from tokenbook_schemas.budget_protocol import LEASE_SECONDS, Scope, hash_scope

RECORD_TTL = timedelta(seconds=LEASE_SECONDS + 30)
"""The lease, and time for its last calls to reach Kafka."""
UNSENT_SPEND_TTL = timedelta(hours=1)
"""For a process that exits with events in its journal, until another process is likely to have sent them."""
_REWRITE_INTERVAL = timedelta(seconds=5)


class ClaimEntry(NamedTuple):
    claim: BudgetClaim
    request: BudgetStateRequest
    day: date
    """The current day on the process's clock."""
    budgets: Sequence[BudgetState]
    """Not empty."""


def allocate_grants(
    entries: Sequence[ClaimEntry],
    now: datetime,
    load_leases: Callable[[set[int]], StoredLeases],
    save_leases: Callable[[list[LeaseRecord]], None],
) -> list[BudgetGrant]:
    """Return a grant for each of `entries`. `load_leases` takes scope hashes."""
    groups: dict[tuple[Scope, date], list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        groups[entry.claim.scope, entry.day].append(index)
    hashes = {scope: hash_scope(scope) for scope, _ in groups}
    stored = load_leases(set(hashes.values()))

    grants: dict[int, BudgetGrant] = {}
    records, increased = [], []
    for (scope, _), indices in groups.items():
        scope_hash, claims = hashes[scope], [entries[index].claim for index in indices]
        allocator = ScopeAllocator(entries[indices[0]].budgets, _get_holdings(stored[scope_hash]))
        grants.update(zip(indices, allocator.allocate_grants(claims), strict=True))
        for index, claim in zip(indices, claims, strict=True):
            record = _build_record(entries[index], scope_hash, allocator.holdings[claim.lease_id], now)
            previous = stored[scope_hash].get(claim.lease_id)
            if _needs_write(record, previous):
                # A superseded row would count again if it outlived this one.
                expires_at = max(record.expires_at, previous.expires_at) if previous else record.expires_at
                records.append(record._replace(expires_at=expires_at))
        if any(has_increase(claim, grants[index]) for index, claim in zip(indices, claims, strict=True)):
            increased.append((scope_hash, allocator, indices, claims))
    save_leases(records)

    if increased:
        stored = load_leases({scope_hash for scope_hash, *_ in increased})
    for scope_hash, allocator, indices, claims in increased:
        trimmed = allocator.trim_grants(claims, [grants[index] for index in indices], _get_holdings(stored[scope_hash]))
        grants.update(zip(indices, trimmed, strict=True))
    return [grants[index] for index in range(len(entries))]


def _get_holdings(leases: Mapping[int, StoredLease]) -> dict[int, Holding]:
    return {lease_id: lease.holding for lease_id, lease in leases.items()}


def _build_record(entry: ClaimEntry, scope_hash: int, holding: Holding, now: datetime) -> LeaseRecord:
    claim, request = entry.claim, entry.request
    acknowledged = min(claim.acknowledged_nanousd, holding.used)
    ttl = UNSENT_SPEND_TTL if request.is_final and acknowledged < holding.used else RECORD_TTL
    return LeaseRecord(
        scope_hash, claim.lease_id, request.sequence, holding.granted, holding.used, acknowledged, now, now + ttl
    )


def _needs_write(record: LeaseRecord, stored: StoredLease | None) -> bool:
    if stored is None:
        return record.granted > 0
    stored_totals = stored.holding.granted, stored.holding.used, stored.acknowledged
    is_unchanged = (record.granted, record.used, record.acknowledged) == stored_totals
    return not is_unchanged or record.expires_at - stored.expires_at > _REWRITE_INTERVAL
