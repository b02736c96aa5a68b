"""The days and the hourly rows that a query of runs selects, as SQL conditions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.filters import Filters, parse_filter_key
from tokenbook_ledger.runs.listing_seals import DAY_SECONDS, RUN_DAYS, RunSeals
from tokenbook_ledger.runs.query import RunQuery
from tokenbook_ledger.storage.sources import build_seal_condition

_ROLLUP_FILTERS = ("tenant", "trace_id", "session_id")
_EVENT_KEYS = frozendict(run="cityHash64(trace_id)", session="cityHash64(tenant, session_id)")
_TIME_TYPE = "DateTime64(6, 'UTC')"


@dataclass(frozen=True)
class RunScope:
    binder: QueryBinder
    query: RunQuery
    seals: RunSeals
    summarized_days: Collection[int] = ()
    """Sealed days within the period, which are read from their summaries. Those have no tenant and no call."""

    @cached_property
    def overlapping_days(self) -> set[int]:
        start, end = self.query.usage.period.start.timestamp(), self.query.usage.period.end.timestamp()
        return {day for day in self.seals.written_days if start - DAY_SECONDS < day < end}

    @cached_property
    def scanned_days(self) -> set[int]:
        return self.overlapping_days.difference(self.summarized_days)

    @cached_property
    def period_bounds(self) -> tuple[str, str]:
        period = self.query.usage.period
        return self.binder.bind_value(period.start, _TIME_TYPE), self.binder.bind_value(period.end, _TIME_TYPE)

    @cached_property
    def tenant_filters(self) -> Filters:
        filters = self.query.call_filters
        return {key: values for key, values in filters.items() if parse_filter_key(key).name == "tenant"}

    @cached_property
    def has_tenant(self) -> str:
        return self.binder.build_filter_condition(self.tenant_filters)

    @cached_property
    def has_labels(self) -> str:
        return self._build_column_conditions(self.query.label_filters)

    @property
    def is_match(self) -> str:
        """An hourly row with a call in the period, of a selected tenant."""
        start, end = self.period_bounds
        in_hours = f"hour >= toStartOfHour({start}) AND hour < {end}"
        return f"{in_hours} AND ended_at >= {start} AND started_at < {end} AND {self.has_tenant}"

    @property
    def needs_selected_keys(self) -> bool:
        return len(self.query.call_filters) > len(self.tenant_filters)

    @property
    def is_selected(self) -> str:
        """Refers to the scalar `selected_keys`, if `needs_selected_keys`."""
        return "key IN (SELECT arrayJoin(selected_keys))" if self.needs_selected_keys else "key != 0"

    def build_selected_keys_sql(self) -> str:
        filters, period = self.query.call_filters, self.query.usage.period
        condition = self.binder.build_filter_condition(filters)  # also validates `filters`
        if all(parse_filter_key(key).name in _ROLLUP_FILTERS for key in filters):
            rows = self.build_hours_sql(["hour", "started_at", "ended_at", *_ROLLUP_FILTERS], self.overlapping_days)
            keys = f"SELECT key FROM ({rows}) WHERE {self.is_match} AND {self._build_column_conditions(filters)}"
        else:
            in_period = self.binder.build_period_condition("ts", period.start, period.end)
            keys = f"SELECT {_EVENT_KEYS[self.query.unit]} AS key FROM usage_measures WHERE {in_period} AND {condition}"
        return f"SELECT groupUniqArrayIf(key, key != 0) FROM ({keys})"

    def build_hours_sql(self, columns: Sequence[str], days: Collection[int]) -> str:
        """The first column is `key`, which is 0 in a row without the unit's id."""
        return self.seals.build_hours_sql(self.binder, [f"{self.query.unit}_key AS key", *columns], days)

    def build_days_clause(self, days: Collection[int]) -> str:
        """Return `FROM ... WHERE ...` for the unit's rows in the seals of `days`, whose alias is `m`."""
        seals = {day: self.seals.days[day] for day in sorted(days)}
        is_valid = build_seal_condition(RUN_DAYS, seals, self.binder.bind_value)
        return f"FROM {RUN_DAYS.table} AS m WHERE unit = '{self.query.unit}' AND {is_valid}"

    def build_days_condition(self, days: Collection[int]) -> str:
        return f"toStartOfDay(hour) IN {self.binder.bind_value(sorted(days), 'Array(UInt32)')}" if days else "false"

    def _build_column_conditions(self, filters: Filters) -> str:
        """The names in `filters` become SQL text, so they must be known columns."""
        terms = []
        for key, values in filters.items():
            column, is_negated = parse_filter_key(key)
            terms.append(self.binder.build_in_condition(column, values, is_negated))
        return " AND ".join(terms) or "true"
