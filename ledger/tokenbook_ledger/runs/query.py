"""The parameters of a query of runs."""

from dataclasses import dataclass, field
from decimal import Decimal

from tokenbook_ledger.reporting.filters import Filters, build_filter_key, parse_filter_key
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.runs.constants import DEFAULT_LIMIT, LABEL_FILTERS, RunOrderKey, RunUnit


@dataclass(frozen=True)
class RunQuery:
    usage: UsageQuery = field(default_factory=UsageQuery)
    """Selects the runs. Its `limit` is the page size."""
    unit: RunUnit = "run"
    sort: RunOrderKey = "cost"
    offset: int = 0
    min_cost_usd: Decimal = Decimal(0)
    """Like `min_calls`, it restricts the rows, but not the total or the percentiles."""
    min_calls: int = 0
    is_ascending: bool = False

    @property
    def limit(self) -> int:
        return self.usage.limit or DEFAULT_LIMIT

    @property
    def call_filters(self) -> dict[str, list[str]]:
        return _select_call_filters(self.usage.filters)

    @property
    def label_filters(self) -> dict[str, list[str]]:
        """The filters on a run's own labels, keyed by label."""
        return _select_label_filters(self.usage.filters)


def convert_label_filters(filters: Filters) -> dict[str, list[str]]:
    """Replace each of `LABEL_FILTERS` by the filter on calls of the same label, for queries of events."""
    return _select_label_filters(filters) | _select_call_filters(filters)


def _select_call_filters(filters: Filters) -> dict[str, list[str]]:
    return {key: list(values) for key, values in filters.items() if parse_filter_key(key).name not in LABEL_FILTERS}


def _select_label_filters(filters: Filters) -> dict[str, list[str]]:
    return {
        build_filter_key(LABEL_FILTERS[name], is_negated=is_negated): list(values)
        for (name, is_negated), values in zip(map(parse_filter_key, filters), filters.values(), strict=True)
        if name in LABEL_FILTERS
    }
