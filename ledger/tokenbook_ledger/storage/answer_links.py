"""Links each hour's traces to their parts in other hours and to their outcomes, on which `answer_totals` depends.

A version of an hour's events or outcomes is **linked** once each hour with a part of the same traces has a row in
`answer_links`, which invalidates its totals. Until then, a reader must not use the totals of those hours.
An hour is linked after its parts are sealed, so of two hours with the same trace, the later one finds the other.
"""

from collections.abc import Iterator
from datetime import datetime

from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.seal import iter_hour_batches

# Outcomes have no write counter. A merge that removes a duplicate also changes their version, which is harmless.
_UNLINKED_OUTCOMES_SQL = """
    SELECT toStartOfHour(ts) AS hour, sum(cityHash64(event_id, correct)) AS version FROM outcome_notices
    GROUP BY hour HAVING (hour, version) NOT IN (SELECT hour, value FROM answer_links WHERE kind = 'outcomes_linked')"""
_LINKABLE_VERSIONS_SQL = f"""
    SELECT 'events_linked' AS kind, hour, bitShiftRight(latest, 32) AS value FROM answer_parts_seals
    WHERE (hour, value) NOT IN (SELECT hour, value FROM answer_links WHERE answer_links.kind = 'events_linked')
    UNION ALL
    SELECT 'outcomes_linked', hour, version FROM ({_UNLINKED_OUTCOMES_SQL}) WHERE hour < toStartOfHour(now())"""
_INSERT_LINKS_SQL = """
INSERT INTO answer_links
WITH judged_units AS (
        SELECT cityHash64(trace_id) AS unit FROM outcome_notices
        WHERE toStartOfHour(ts) IN {outcomes_linked:Array(DateTime('UTC'))}),
    written_units AS (
        SELECT unit FROM answer_parts_sealed
        WHERE is_row = true AND hour IN {events_linked:Array(DateTime('UTC'))} AND unit_kind = 'trace')
SELECT DISTINCT kind, hour, if(kind = 'shared_trace', toUInt32(unit), 0) AS value
FROM (
    SELECT unit, groupArrayIf(hour, is_row AND (hour, seal) IN (
        SELECT hour, max(seal) FROM answer_parts_sealed WHERE is_row = false GROUP BY hour)) AS hours
    FROM answer_parts_sealed AS parts
    LEFT SEMI JOIN (SELECT * FROM judged_units UNION ALL SELECT * FROM written_units) AS units USING unit
    GROUP BY unit
) ARRAY JOIN hours AS hour
ARRAY JOIN ['shared_trace', 'new_outcome'] AS kind
WHERE kind = 'new_outcome' AND unit IN judged_units
    OR kind = 'shared_trace' AND length(hours) > 1
        AND (hour, value) NOT IN (SELECT hour, value FROM answer_links WHERE answer_links.kind = 'shared_trace')
"""


def iter_linked_batches(db: Database) -> Iterator[list[datetime]]:
    """Link the sealed events and the outcomes of past hours. Yield the hours of each batch. Safe to interrupt."""
    versions = db.query_rows(_LINKABLE_VERSIONS_SQL)
    for hours in iter_hour_batches(db, sorted({row["hour"] for row in versions})):
        rows = [row for row in versions if hours[0] <= row["hour"] <= hours[-1]]
        kinds = ("events_linked", "outcomes_linked")
        db.insert_select(
            _INSERT_LINKS_SQL, {kind: [row["hour"] for row in rows if row["kind"] == kind] for kind in kinds}
        )
        db.insert_rows("answer_links", rows)
        yield hours


def load_linked_counters(db: Database) -> dict[int, int]:
    """Return the write counter at which each hour's events were last linked, by the hour in Unix seconds."""
    sql = """SELECT groupArray(toUInt32(hour)) AS hours, groupArray(counter) AS counters
        FROM (SELECT hour, max(value) AS counter FROM answer_links WHERE kind = 'events_linked' GROUP BY hour)"""
    (row,) = db.query_rows(sql)
    return dict(zip(row["hours"], row["counters"], strict=True))


def load_unlinked_outcome_hours(db: Database) -> list[int]:
    """Return Unix seconds. Call it before reading the seals that the links of these outcomes would invalidate."""
    return sorted(db.query_value(f"SELECT groupArray(toUInt32(hour)) FROM ({_UNLINKED_OUTCOMES_SQL})"))


def build_affected_hours_sql(condition: str, event_hours_sql: str, outcome_hours_sql: str) -> str:
    """Select at least the hours with a part that meets `condition` and has the trace of an unlinked event or outcome.

    The other parameters are the arrays of unlinked hours. A join scans the parts more than twice as fast as `IN`.
    """
    return f"""
        SELECT DISTINCT toUInt32(hour) AS affected_hour
        FROM (SELECT hour, unit FROM answer_parts_sealed WHERE indexHint({condition})) AS parts
        LEFT SEMI JOIN (
            SELECT cityHash64(trace_id) AS unit FROM usage_raw
            WHERE toStartOfHour(ts) IN {event_hours_sql} AND trace_id != ''
            UNION ALL SELECT cityHash64(trace_id) FROM outcome_notices WHERE toStartOfHour(ts) IN {outcome_hours_sql}
        ) AS units USING unit"""


def list_current_hours(db: Database, hours: list[datetime]) -> list[datetime]:
    """Return those of `hours` whose totals have a valid seal with every outcome."""
    params = {"starts": hours, "no_hours": [], "outcome_hours": load_unlinked_outcome_hours(db)}
    in_hours = "hour IN {starts:Array(DateTime('UTC'))}"
    affected_sql = build_affected_hours_sql(in_hours, "{no_hours:Array(UInt32)}", "{outcome_hours:Array(UInt32)}")
    sql = f"SELECT hour FROM answer_totals_seals WHERE {in_hours} AND toUInt32(hour) NOT IN ({affected_sql})"
    return [row["hour"] for row in db.query_rows(sql, params)]
