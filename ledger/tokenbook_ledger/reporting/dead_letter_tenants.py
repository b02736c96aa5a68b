"""Finds the tenants whose totals the open dead letters of a period make partial."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.filters import Filters, parse_filter_key, parse_tag_key
from tokenbook_ledger.storage.database import Database

_START, _END = "{start:DateTime64(6, 'UTC')}", "{end:DateTime64(6, 'UTC')}"
IN_PERIOD_SQL = f"if(ts IS NULL, received_at >= {_START}, ts >= {_START} AND ts < {_END})"
"""A dead letter without a valid time counts against every period that starts before it arrived."""
_GROUPS_SQL = f"""
SELECT tenant, count() AS letter_count, min(ifNull(ts, {_START})) AS first_ts, max(ifNull(ts, {_END})) AS last_ts
FROM dead_letters WHERE {IN_PERIOD_SQL} GROUP BY tenant
"""
_RETAGS_SQL = """
SELECT start, end, if(mapContains(conditions, 'tenant'), conditions['tenant'], NULL) AS source,
    labels['tenant'] AS target
FROM corrections WHERE kind = 'retag' AND mapContains(labels, 'tenant') ORDER BY revision
"""


class DeadLetterSummary(NamedTuple):
    letter_count: int = 0
    tenants: frozenset[str | None] = frozenset()
    """The tenants that the letters may belong to. None stands for any tenant."""


def summarize_dead_letters(db: Database, period: Period, tenant: str | None, filters: Filters) -> DeadLetterSummary:
    """Count the letters that may belong to a tenant that `tenant` and `filters` select."""
    retags = db.query_rows(_RETAGS_SQL)
    letter_count, affected_tenants = 0, set()
    for group in db.query_rows(_GROUPS_SQL, {"start": period.start, "end": period.end}):
        names = _apply_retags(group, retags)
        if any(name is None or _is_tenant_selected(name, tenant, filters) for name in names):
            letter_count += group["letter_count"]
            affected_tenants |= names
    return DeadLetterSummary(letter_count, frozenset(affected_tenants))


def _apply_retags(group: Mapping[str, Any], retags: Iterable[Mapping[str, Any]]) -> set[str | None]:
    """Return every tenant that a replay may store the letters under. A retag's other conditions are assumed to hold."""
    names = {group["tenant"]}
    for retag in retags:
        covers_group = retag["start"] <= group["last_ts"] and group["first_ts"] < retag["end"]
        if covers_group and (retag["source"] is None or retag["source"] in names):
            names.add(retag["target"])
    return names


def _is_tenant_selected(name: str, tenant: str | None, filters: Filters) -> bool:
    for key, values in filters.items():
        field, is_negated = parse_filter_key(key)
        if "tenant" in (field, parse_tag_key(field)) and (name in values) == is_negated:
            return False
    return tenant in (None, name)
