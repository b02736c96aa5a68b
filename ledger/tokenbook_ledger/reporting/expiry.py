"""Detects that a query selects calls whose raw events are past the retention limit, while their totals remain."""

from datetime import datetime

from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.filters import parse_filter_key
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import HOURLY_FIELDS

_HOURLY_DIMENSIONS = (*HOURLY_FIELDS, "hour", "day", "week", "month")


def find_expiry_cutoff(db: Database, query: UsageQuery) -> datetime | None:
    """Return the retention cutoff if `query` may select a call before it. Only the hourly rollup's filters apply."""
    cutoff = retention.load_retention_cutoff(db)
    if cutoff <= max(query.period.start, retention.NO_RETENTION_CUTOFF):
        return None
    binder = QueryBinder(db, query.tenant)
    filters = {key: values for key, values in query.filters.items() if parse_filter_key(key).name in _HOURLY_DIMENSIONS}
    first_hour = query.period.start.replace(minute=0, second=0, microsecond=0)
    in_period = binder.build_period_condition("hour", first_hour, min(query.period.end, cutoff))
    sql = f"SELECT 1 FROM usage_hourly WHERE {in_period} AND {binder.build_filter_condition(filters)} LIMIT 1"
    return cutoff if db.query_rows(sql, binder.params, QUERY_LIMITS) else None


def needs_raw_events(query: UsageQuery) -> bool:
    """Return whether `query` groups or filters by a field that the hourly rollup lacks."""
    names = [*query.group_by, *(parse_filter_key(key).name for key in query.filters)]
    return any(name not in _HOURLY_DIMENSIONS for name in names)


def describe_expiry(cutoff: datetime) -> str:
    return f"Raw events before {cutoff:%Y-%m-%dT%H:%MZ} have expired under the retention limit."


def require_retained_events(db: Database, query: UsageQuery, alternative: str = "") -> None:
    """Raise `UserError` if a file of the events or runs of `query` would be short. A file cannot carry a notice."""
    if cutoff := find_expiry_cutoff(db, query):
        raise UserError(
            f"{describe_expiry(cutoff)} Start the period (`from`) at that time or later. {alternative}".rstrip()
        )


def build_missing_event_error(db: Database, message: str, tenant: str | None) -> NotFound:
    """Add to `message` that the event may have expired, if any of the tenant's have."""
    cutoff = find_expiry_cutoff(db, UsageQuery(tenant=tenant))
    return NotFound(f"{message} {describe_expiry(cutoff)}" if cutoff else message)
