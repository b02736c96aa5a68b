"""Exports the ledger one page at a time, so that memory use does not depend on its size."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import polars as pl

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DAY, Period
from tokenbook_ledger.reporting.completeness import query_ingestion_gaps
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.expiry import describe_expiry, find_expiry_cutoff, require_retained_events
from tokenbook_ledger.reporting.export_csv import encode_csv, generate_event_csv
from tokenbook_ledger.reporting.export_format import ExportFormat
from tokenbook_ledger.reporting.export_pages import EventPageReader
from tokenbook_ledger.reporting.export_parquet import generate_event_parquet
from tokenbook_ledger.reporting.focus_export import build_focus_select, build_focus_source_columns, mark_partial_rows
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.reporting.visibility import list_visible_fields
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import HOURLY_FIELDS
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase
from tokenbook_ledger.storage.sources import list_expiring_parts, retry_stale_reads


def generate_export(db: Database, query: UsageQuery, export_format: ExportFormat) -> Iterator[bytes]:
    """The first queries run eagerly, so that an invalid query fails before the response starts."""
    if export_format == ExportFormat.focus:
        pages = _iter_focus_pages(db, query)
        return encode_csv(chain([next(pages)], pages))
    require_retained_events(db, query, "Daily totals remain available in the `focus` format.")
    reader = EventPageReader(db, query)
    return generate_event_parquet(reader) if export_format == ExportFormat.parquet else generate_event_csv(reader)


def _iter_focus_pages(db: Database, query: UsageQuery) -> Iterator[pl.DataFrame]:
    """Yield an empty page that has the schema, then a page for each day that has events."""
    binder = QueryBinder(db, query.tenant, fields={*HOURLY_FIELDS})
    condition = binder.build_filter_condition(query.filters)
    _check_events_retained(binder, query)
    columns = build_focus_source_columns(query.tenant)
    gaps_db = MemoizedDatabase(db)  # all pages share the freshness from before the first

    def build_source(period: Period) -> tuple[str, dict[str, Any]]:
        page_binder = replace(binder, params=dict(binder.params))
        clauses = page_binder.build_from_clauses(period, condition)
        return " UNION ALL ".join(f"SELECT {columns} {clause}" for clause in clauses), page_binder.params

    @retry_stale_reads
    def query_page(db: Database, period: Period) -> pl.DataFrame:
        gaps = query_ingestion_gaps(gaps_db, period, tenant=query.tenant, filters=query.filters)
        source, params = build_source(period)
        return mark_partial_rows(db.query_frame(build_focus_select(source), params), gaps)

    @retry_stale_reads
    def query_days(db: Database) -> list[dict[str, Any]]:
        source, params = build_source(query.period)
        return db.query_rows(f"SELECT DISTINCT toStartOfDay(hour) AS day FROM ({source}) ORDER BY day", params)

    start, end = query.period.start, query.period.end
    yield query_page(db, Period(end, end))
    for row in query_days(db):
        yield query_page(db, Period(max(row["day"], start), min(row["day"] + DAY, end)))


def _check_events_retained(binder: QueryBinder, query: UsageQuery) -> None:
    """Raise `UserError` if the query reads raw events in an expired hour that has spend in the rollup."""
    for part in list_expiring_parts(query.period, binder.fields):
        if cutoff := find_expiry_cutoff(binder.db, replace(query, period=part)):
            names = ", ".join(list_visible_fields(HOURLY_FIELDS, query.tenant))
            raise UserError(
                f"{describe_expiry(cutoff)} This export needs them. For earlier spend, set `from` and `to` to whole"
                f" hours, and filter only by {names}."
            )
