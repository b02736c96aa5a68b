"""The pipeline's lag and losses, and recent spend without a price or a tenant."""

from datetime import UTC, datetime, timedelta
from uuid import UUID

from tokenbook_ledger.diagnostics.results import DetectedGap, LedgerStatus, UnpricedModelCalls, UntaggedSpend
from tokenbook_ledger.ingestion.corrections.progress import load_unfinished
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.completeness import query_ingestion_gaps
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.offsets import load_detected_gaps
from tokenbook_ledger.storage.progress import load_freshness
from tokenbook_ledger.storage.sources import retry_stale_reads

LOOKBACK_DAYS = 7
MAX_ROWS = 20


def build_lookback_period() -> Period:
    """It starts on the hour, so that a link to its calls selects what the hourly views count."""
    return Period(datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(days=LOOKBACK_DAYS))


def query_ledger_status(db: Database, period: Period | None = None) -> LedgerStatus:
    """`period` is a result of `build_lookback_period`."""
    period = period or build_lookback_period()
    gaps = query_ingestion_gaps(db, period)
    return LedgerStatus(
        days=LOOKBACK_DAYS,
        **vars(load_freshness(db)),
        dead_letters=db.query_value("SELECT count() FROM dead_letters"),
        dropped_events=gaps.dropped_events,
        offset_gaps=[DetectedGap(**vars(gap)) for gap in load_detected_gaps(db, period.start)],
        unpriced=_query_unpriced_models(db, period),
        untagged=_query_untagged_spend(db, period, has_gaps=bool(gaps.reasons)),
        unfinished_corrections=list(load_unfinished(db)),
    )


@retry_stale_reads
def _query_unpriced_models(db: Database, period: Period) -> list[UnpricedModelCalls]:
    binder = QueryBinder(db, fields={"provider", "model"})
    source = binder.build_union_sql("provider, model, unpriced_calls", period, "unpriced_calls > 0")
    rows = db.query_rows(
        f"SELECT provider, model, sum(unpriced_calls) AS calls FROM ({source})"
        f" GROUP BY provider, model ORDER BY calls DESC LIMIT {MAX_ROWS}",
        binder.params,
    )
    return [UnpricedModelCalls(**row) for row in rows]


@retry_stale_reads
def _query_untagged_spend(db: Database, period: Period, *, has_gaps: bool) -> list[UntaggedSpend]:
    """No rollup has both the tenant and the service, so the rollups only select the hours to scan."""
    binder = QueryBinder(db, fields={"tenant", "hour"})
    source = binder.build_union_sql("hour", period, "tenant = ''")
    hours = [row["hour"] for row in db.query_rows(f"SELECT DISTINCT hour FROM ({source})", binder.params)]
    if not hours:
        return []
    rows = db.query_rows(
        "SELECT service, provider, model, sum(calls) AS attempts, sum(billed_cost_usd) AS cost_usd,"
        " toBool(max(unpriced_calls OR missing_usage_calls OR partial_usage_calls) OR {has_gaps:Bool})"
        " AS cost_is_partial FROM usage_measures WHERE hour IN {hours:Array(DateTime('UTC'))} AND tenant = ''"
        f" AND status != 'refused' GROUP BY ALL ORDER BY cost_usd DESC, attempts DESC LIMIT {MAX_ROWS}",
        {"hours": hours, "has_gaps": has_gaps},
    )
    return [UntaggedSpend(**row) for row in rows]


def is_probe_stored(db: Database, event_id: UUID) -> bool:
    return bool(db.query_value("SELECT count() FROM probe_notices WHERE event_id = {id:UUID}", {"id": str(event_id)}))


def ping_database(db: Database) -> None:
    """Raise one of `DATABASE_ERRORS` if ClickHouse does not respond."""
    db.query_value("SELECT 1")
