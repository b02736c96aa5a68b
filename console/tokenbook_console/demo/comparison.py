"""Compares Tokenbook's ledger with the fake provider's bill."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from tokenbook_console.demo.billing import LedgerEntry
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.storage.database import Database

SERVICE = "demo-rag-app"
GROUP_BY = ("tenant", "feature", "step")


@dataclass
class ComparisonRow:
    calls: int = 0
    metered_usd: Decimal = Decimal(0)
    """Tokenbook's billed cost of model calls, including partial usage."""
    missing_usage_calls: int = 0
    partial_usage_calls: int = 0
    estimated_usd: Decimal = Decimal(0)
    requests: int = 0
    reported_usd: Decimal = Decimal(0)
    """The provider's charge for the usage that it reported to the client."""
    unreported_usd: Decimal = Decimal(0)
    """The provider's additional charge for cancelled streams."""

    @property
    def matches(self) -> bool:
        return (self.calls, self.metered_usd) == (self.requests, self.reported_usd)


class BillComparison(NamedTuple):
    rows: dict[tuple[str, ...], ComparisonRow]
    """Keyed by the values of `GROUP_BY`, and sorted by key."""
    total: ComparisonRow


def compare_with_bill(db: Database, bill: Sequence[LedgerEntry]) -> BillComparison:
    rows_by_key: dict[tuple[str, ...], ComparisonRow] = defaultdict(ComparisonRow)
    total = ComparisonRow()
    for row in query_usage(db, UsageQuery(GROUP_BY, {"service": [SERVICE], "category": ["model"]})).rows:
        for comparison in (rows_by_key[tuple(row[name] for name in GROUP_BY)], total):
            comparison.calls += row.calls
            comparison.metered_usd += row.billed_cost_usd
            comparison.missing_usage_calls += row.missing_usage_calls
            comparison.partial_usage_calls += row.partial_usage_calls
            comparison.estimated_usd += row.estimated_cost_usd
    for entry in bill:
        for comparison in (rows_by_key[entry.tenant, entry.feature, entry.step], total):
            comparison.requests += 1
            comparison.reported_usd += entry.reported_cost_usd
            comparison.unreported_usd += entry.cost_usd - entry.reported_cost_usd
    return BillComparison(dict(sorted(rows_by_key.items())), total)
