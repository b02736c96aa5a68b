"""Pages through events in any of several orders. A page is found from its neighbour's key, at a constant cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, NamedTuple, Self
from uuid import UUID

from pydantic import AwareDatetime, Field, TypeAdapter

from tokenbook_ledger.periods import MAX_TIMESTAMP, MIN_TIMESTAMP, Period
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.first_events import query_first_in_time
from tokenbook_ledger.reporting.results import StoredEvent
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.reporting.visibility import mask_row
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import EVENT_COUNT, retry_stale_reads

_TIME_TYPE, _NUMBER_TYPE = "DateTime64(6, 'UTC')", "Decimal(38, 12)"
_TEXT_EXPRESSIONS = frozendict(tenant="tenant", model="if(model = '', provider, model)", status="status")
_NUMBER_COLUMNS = frozendict(
    cost="billed_cost_usd", estimate="estimated_cost_usd", input="billed_input_tokens", output="billed_output_tokens"
)
EVENT_SORT_KEYS = ("time", *_TEXT_EXPRESSIONS, *_NUMBER_COLUMNS)
_NUMBER_ADAPTER = TypeAdapter[Decimal](Annotated[Decimal, Field(max_digits=38, decimal_places=12)])
_TIME_ADAPTER = TypeAdapter[datetime](Annotated[AwareDatetime, Field(ge=MIN_TIMESTAMP, le=MAX_TIMESTAMP)])


class EventKey(NamedTuple):
    """An event's unique position in an order. `value` is empty in the order by time."""

    ts: datetime
    event_id: UUID
    value: str

    def encode(self) -> str:
        return f"{self.ts:%FT%T.%fZ}_{self.event_id}_{self.value}"


@dataclass(frozen=True)
class EventOrder:
    sort_key: str = "time"
    """One of `EVENT_SORT_KEYS`. An unknown number sorts below zero."""
    is_descending: bool = True

    def to_reversed(self) -> Self:
        return replace(self, is_descending=not self.is_descending)

    def decode_key(self, text: str) -> EventKey:
        """Raise `ValueError` if `text` is not an encoded key of this order."""
        ts, event_id, value = text.split("_", 2)
        if self.sort_key in _NUMBER_COLUMNS:
            value = f"{_NUMBER_ADAPTER.validate_python(value):f}"
        return EventKey(_TIME_ADAPTER.validate_python(ts), UUID(event_id), value)

    def list_expressions(self) -> list[str]:
        """The last two are the table's key, so no two events are equal."""
        if column := _NUMBER_COLUMNS.get(self.sort_key):
            return [f"toDecimal128(ifNull({column}, -1), 12)", "ts", "event_id"]
        return [*filter(None, [_TEXT_EXPRESSIONS.get(self.sort_key)]), "ts", "event_id"]

    def build_order_by(self) -> str:
        return ", ".join(f"{sql} {'DESC' if self.is_descending else 'ASC'}" for sql in self.list_expressions())

    def build_after_condition(self, binder: QueryBinder, key: EventKey) -> str:
        """Select the events that follow `key`."""
        ts, operator = binder.bind_value(key.ts, _TIME_TYPE), "<" if self.is_descending else ">"
        values = [ts, binder.bind_value(str(key.event_id), "UUID")]
        if self.sort_key != "time":
            values.insert(
                0, binder.bind_value(key.value, _NUMBER_TYPE if self.sort_key in _NUMBER_COLUMNS else "String")
            )
        condition = f"({', '.join(self.list_expressions())}) {operator} ({', '.join(values)})"
        # The primary index cannot use the comparison of tuples.
        return f"ts {operator}= {ts} AND {condition}" if self.sort_key == "time" else condition


class EventPosition(NamedTuple):
    offset: int
    """The number of events before the key."""
    event_count: int


def query_event_keys(
    db: Database, query: UsageQuery, order: EventOrder, limit: int, after: EventKey | None = None, offset: int = 0
) -> list[EventKey]:
    """Unlike `after`, `offset` has a cost that grows with it."""

    def query_keys(binder: QueryBinder, time_condition: str) -> list[EventKey]:
        value = "''" if order.sort_key == "time" else f"toString({order.list_expressions()[0]})"
        rows = db.query_rows(
            f"SELECT ts, event_id, {value} AS sort_value {build_from_clause(binder, query)} AND {time_condition}"
            f" AND {order.build_after_condition(binder, after) if after else 'true'}"
            f" ORDER BY {order.build_order_by()} LIMIT {int(limit)} OFFSET {int(offset)}",
            binder.params,
            QUERY_LIMITS,
        )
        return [EventKey(row["ts"], row["event_id"], row["sort_value"]) for row in rows]

    if order.sort_key != "time":
        return query_keys(QueryBinder(db, query.tenant), "true")
    if after:
        query = replace(query, period=_split_period(query.period, after.ts, order.is_descending)[1])
    skipped_count = offset + bool(after)  # the row of `after` is in the period too
    return query_first_in_time(db, query, query_keys, limit, skipped_count, is_descending=order.is_descending)


def query_event_position(db: Database, query: UsageQuery, order: EventOrder, key: EventKey | None) -> EventPosition:
    if key is None:
        return EventPosition(0, _count_events(db, query))
    if order.sort_key != "time":
        return _scan_event_position(db, query, order, key)
    earlier, _ = _split_period(query.period, key.ts, order.is_descending)
    ties = _scan_event_position(db, replace(query, period=Period(key.ts, key.ts + timedelta.resolution)), order, key)
    return EventPosition(_count_events(db, replace(query, period=earlier)) + ties.offset, _count_events(db, query))


def _split_period(period: Period, ts: datetime, is_descending: bool) -> tuple[Period, Period]:
    """Return the part of `period` that precedes `ts` in the order, and the rest."""
    boundary = min(max(ts + timedelta.resolution * is_descending, period.start), period.end)
    older, newer = Period(period.start, boundary), Period(boundary, period.end)
    return (newer, older) if is_descending else (older, newer)


@retry_stale_reads
def _count_events(db: Database, query: UsageQuery) -> int:
    binder = QueryBinder(db, query.tenant, fields={EVENT_COUNT})
    source = binder.build_union_sql(EVENT_COUNT, query.period, binder.build_filter_condition(query.filters))
    sql = f"SELECT sum({EVENT_COUNT}) AS total FROM ({source})"
    return int(db.query_rows(sql, binder.params, QUERY_LIMITS)[0]["total"])


def _scan_event_position(db: Database, query: UsageQuery, order: EventOrder, key: EventKey) -> EventPosition:
    binder = QueryBinder(db, query.tenant)
    is_before = order.to_reversed().build_after_condition(binder, key)
    sql = f"SELECT countIf({is_before}) AS offset, count() AS event_count {build_from_clause(binder, query)}"
    return EventPosition(**db.query_rows(sql, binder.params, QUERY_LIMITS)[0])


def load_events(db: Database, keys: Sequence[EventKey], tenant: str | None) -> list[StoredEvent]:
    """Return the events in the order of `keys`, without those that were superseded or moved to another tenant."""
    if not keys:
        return []
    binder = QueryBinder(db, tenant)
    times = ", ".join(binder.bind_value(key.ts, _TIME_TYPE) for key in keys)
    event_ids = binder.bind_value([str(key.event_id) for key in keys], "Array(UUID)")
    rows = db.query_rows(
        f"SELECT * FROM usage_events WHERE ts IN ({times}) AND event_id IN {event_ids}"
        f" AND {binder.build_filter_condition({})}",
        binder.params,
        QUERY_LIMITS,
    )
    events = {(row["ts"], row["event_id"]): StoredEvent.model_validate(mask_row(row, tenant)) for row in rows}
    return [event for key in keys if (event := events.get((key.ts, key.event_id)))]


def build_from_clause(binder: QueryBinder, query: UsageQuery) -> str:
    in_period = binder.build_period_condition("ts", query.period.start, query.period.end)
    condition = binder.build_filter_condition(query.filters)
    return f"FROM (SELECT *, toStartOfHour(ts) AS hour FROM usage_events) WHERE {in_period} AND {condition}"
