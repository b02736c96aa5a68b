"""The dimensions that spend is grouped and filtered by. User input is bound as parameters, never put into SQL text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.filters import (
    COST_GAP,
    COST_GAP_MEASURES,
    MAX_FILTER_VALUES,
    check_filter_value,
    parse_filter_key,
    parse_tag_key,
)
from tokenbook_ledger.reporting.filters import Filters as Filters
from tokenbook_ledger.reporting.visibility import list_visible_fields, mask_expression
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import HOURLY_FIELDS
from tokenbook_ledger.storage.sources import plan_read
from tokenbook_schemas.hints import suggest_close_match
from tokenbook_schemas.limits import AGENT_LABELS, ATTRIBUTION_FIELDS

_EVENT_FIELDS = (
    *ATTRIBUTION_FIELDS,
    *("operation", "requested_model", "service_tier", "speed", "region", "price_context", "effort", "status"),
    *("usage_state", "error_type", "price_basis", "rate_card", "call_id", "job_id", "request_id", "response_id"),
)
_HOURLY_EXPRESSIONS = frozendict({name: name for name in HOURLY_FIELDS}) | {
    "hour": "formatDateTime(hour, '%FT%TZ')",
    "day": "toString(toDate(hour))",
    "week": "toString(toMonday(hour))",
    "month": "formatDateTime(hour, '%Y-%m')",
}
_DAY_MULTIPLES = ("week", "month")
_EVENT_EXPRESSIONS = frozendict({name: name for name in _EVENT_FIELDS}) | {
    **{name: f"tags['{name}']" for name in AGENT_LABELS},  # `usage_raw` does not have the views' columns
    "minute": "formatDateTime(toStartOfMinute(ts), '%FT%TZ')",
    "streamed": "toString(streamed)",
    "is_retry": "if(attempt > 1, 'true', 'false')",
    "http_status": "ifNull(toString(http_status), '')",
}
TIME_DIMENSIONS = ("minute", "hour", "day", "week", "month")
DIMENSION_NAMES = tuple(_HOURLY_EXPRESSIONS | _EVENT_EXPRESSIONS)
"""The dimensions that can be grouped by. `cost_gap` is only a filter, because one event can have several gaps."""
# The measures of `usage_measures`, restated in columns that `usage_raw` and every view of it have in common.
_COST_GAP_CONDITIONS = frozendict(
    unpriced="position(price_basis, 'unpriced') > 0",
    missing_usage="usage_state = 'missing' AND match(price_basis, '^(no_usage|unpriced)')",
    partial_usage="usage_state = 'partial'",
    approximate="match(price_basis, '^(own|list|reported):') AND position(price_basis, 'unpriced') = 0",
)


@dataclass
class QueryBinder:
    """Translates dimensions and values into SQL for one query, and collects its parameters."""

    db: Database
    tenant: str | None = None
    """Restricts the query to this tenant's rows, regardless of its filters."""
    params: dict[str, Any] = field(default_factory=dict)
    fields: set[str] = field(default_factory=set)
    """The dimensions resolved so far, and any other columns that the query reads. They determine its rollups."""

    def bind_value(self, value: object, sql_type: str = "String") -> str:
        name = f"p{len(self.params)}"
        self.params[name] = value
        return f"{{{name}:{sql_type}}}"

    def resolve_dimension(self, name: str) -> str:
        """Return the dimension's SQL expression, of type String. Any other `name` must be the key of a stored tag."""
        if name == COST_GAP:
            raise UserError(f"`{COST_GAP}` is only a filter, because a call can have several. Group by `price_basis`.")
        tag = parse_tag_key(name)
        if tag in ATTRIBUTION_FIELDS:  # set with `tags()` too, but stored in a column of its own
            name = tag
        self.fields.add("day" if name in _DAY_MULTIPLES else name)
        if name in _HOURLY_EXPRESSIONS:
            return mask_expression(name, _HOURLY_EXPRESSIONS[name], self.tenant)
        if name in _EVENT_EXPRESSIONS:
            return mask_expression(name, _EVENT_EXPRESSIONS[name], self.tenant)
        if tag:
            return f"tags[{self.bind_value(tag)}]"
        key = self.bind_value(name)
        self.fields.add("tags")
        sql = f"SELECT 1 FROM usage_raw WHERE mapContains(tags, {key}) AND {self.build_filter_condition({})} LIMIT 1"
        if self.db.query_rows(sql, self.params):
            return f"tags[{key}]"
        raise UserError(f"{name!r} is not a field, and no event has it as a tag.{_suggest_field(name, self.tenant)}")

    def build_filter_condition(self, filters: Filters) -> str:
        if sum(map(len, filters.values())) > MAX_FILTER_VALUES:
            raise UserError(f"A query may filter by at most {MAX_FILTER_VALUES:,} values.")
        terms = []
        for key, values in filters.items():
            name, is_negated = parse_filter_key(key)
            for value in values:
                check_filter_value(name, value)
            if name == COST_GAP:
                self.fields.add(COST_GAP)
                terms.append(f"{'NOT ' * is_negated}({_build_cost_gap_condition(values)})")
            else:
                terms.append(self.build_in_condition(self.resolve_dimension(name), values, is_negated))
        if self.tenant is not None:
            self.fields.add("tenant")
            terms.append(f"tenant = {self.bind_value(self.tenant)}")
        return " AND ".join(terms) or "true"

    def build_in_condition(self, expression: str, values: Sequence[str], is_negated: bool = False) -> str:
        return f"{expression} {'NOT IN' if is_negated else 'IN'} {self.bind_value(list(values), 'Array(String)')}"

    def build_period_condition(self, column: str, start: object, end: object) -> str:
        sql_type = "DateTime64(6, 'UTC')"
        return f"{column} >= {self.bind_value(start, sql_type)} AND {column} < {self.bind_value(end, sql_type)}"

    def build_from_clauses(self, period: Period, condition: str) -> list[str]:
        """Return a `FROM ... WHERE ...` clause for each source. Together they select each event of `period` once.

        Call it after resolving every dimension, in a function with the decorator `retry_stale_reads`.
        """
        clauses = plan_read(self.db, period, self.fields).build_from_clauses(self.bind_value)
        return [f"{clause} AND {condition}" for clause in clauses]

    def build_union_sql(self, columns: str, period: Period, condition: str) -> str:
        """Select `columns` from each clause of `build_from_clauses`."""
        return " UNION ALL ".join(f"SELECT {columns} {clause}" for clause in self.build_from_clauses(period, condition))


def _build_cost_gap_condition(values: Sequence[str]) -> str:
    """The empty value selects the events without a gap. A refused call was never sent, so it has none."""
    conditions = {gap: f"(status != 'refused' AND {sql})" for gap, sql in _COST_GAP_CONDITIONS.items()}
    conditions[""] = f"NOT ({' OR '.join(conditions.values())})"
    return " OR ".join(conditions[value] for value in values) or "false"


def _suggest_field(name: str, tenant: str | None) -> str:
    for gap, measure in COST_GAP_MEASURES.items():
        if name.lower() in (gap, measure):
            return f" Use the filter `{COST_GAP}={gap}`."
    names = list_visible_fields(DIMENSION_NAMES, tenant)
    usage_hint = f" Use tags.NAME for a tag, or one of: {', '.join(names)}."
    return suggest_close_match(name, (*names, COST_GAP)) or usage_hint
