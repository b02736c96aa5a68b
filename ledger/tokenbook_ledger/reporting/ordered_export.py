"""Exports events in an order of the Calls page, one bounded page at a time."""

from collections.abc import Iterator

import polars as pl

from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.event_pages import EventKey, EventOrder, build_from_clause
from tokenbook_ledger.reporting.export_pages import build_event_expressions
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.settings import PAGE_SETTINGS

PAGE_ROWS = 50_000


def iter_ordered_pages(db: Database, query: UsageQuery, order: EventOrder) -> Iterator[pl.DataFrame]:
    """The pages have the columns of an export. The first is yielded even if it is empty."""
    columns = ", ".join(f"{sql} AS {name}" for name, sql in build_event_expressions(query.tenant).items())
    last_key: EventKey | None = None
    while True:
        binder = QueryBinder(db, query.tenant)
        after = order.build_after_condition(binder, last_key) if last_key else "true"
        source = (
            f"SELECT *, {order.list_expressions()[0]} AS sort_value {build_from_clause(binder, query)} AND {after}"
            f" ORDER BY {order.build_order_by()} LIMIT {PAGE_ROWS}"
        )
        direction = "DESC" if order.is_descending else "ASC"
        page = db.query_frame(
            f"SELECT {columns}, toString(e.sort_value) AS sort_text FROM ({source}) AS e"
            f" ORDER BY e.sort_value {direction}, e.ts {direction}, e.event_id {direction}",
            binder.params,
            QUERY_LIMITS | PAGE_SETTINGS,
        )
        yield page.drop("sort_text")
        if len(page) < PAGE_ROWS:
            return
        last_key = EventKey(*page.select("ts", "event_id", "sort_text").row(-1))
