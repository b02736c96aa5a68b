"""Counts an event once when its sender resends it with another `ts`, which gives it a second key in `usage_raw`.

A copy is superseded if a nearby copy has a higher `event_revision`. Within a revision, it is superseded if a nearby
copy has more complete usage, or is earlier and has the same content. Uncorrected copies with different content are
different calls that share an id, so they all count.

The copies may reach any workers. Each worker writes its events before it queries for others, so the last finds all.
"""

from datetime import datetime, timedelta

import polars as pl

from tokenbook_ledger.frames import TIME
from tokenbook_ledger.ingestion.event_ids import HAS_ID_BITS_SQL, HAS_SENDER_ID, ID_BITS
from tokenbook_ledger.ingestion.event_times import RESEND_WINDOW, EventTimeIndex, hash_event_ids
from tokenbook_ledger.ingestion.hash_index import list_nearby_buckets
from tokenbook_ledger.periods import HOUR
from tokenbook_ledger.storage.database import Database, Params
from tokenbook_ledger.storage.events import invalidate_minutes
from tokenbook_ledger.storage.parameters import pack_integers
from tokenbook_schemas.limits import ERROR_PROCESS_DIED, TOKEN_COUNTERS

CORRECTION_WINDOW = timedelta(days=1)
"""How far a corrected copy may move an event's `ts`. It covers a wrong UTC offset."""

# A span's `ts` is its start time, and `jobs` pins that of a result.
MAY_CHANGE_TS = ~pl.col("fixed_ts") & HAS_SENDER_ID
IS_CORRECTED = (pl.col("event_revision") > 0) & HAS_SENDER_ID
_WINDOW_MS = RESEND_WINDOW // timedelta(milliseconds=1)
_USAGE_RANK_SQL = (
    f"multiIf(usage_state = 'complete', 3, usage_state = 'partial', 2, error_type != '{ERROR_PROCESS_DIED}')"
)
_USAGE_SQL = f"toString(({', '.join(TOKEN_COUNTERS)}, mapSort(billed_units), reported_cost_usd))"

# No FINAL: a superseded copy must still supersede the copies after it.
_COPIES_SQL = """
SELECT * FROM usage_raw
WHERE ts IN {timestamps:Array(DateTime64(6, 'UTC'))} AND event_id IN {ids:Array(UUID)}
ORDER BY version DESC LIMIT 1 BY ts, event_id
"""
# Two observers of one response may label it differently, and may stop reading it at different points.
# Merging with another record of the call may have changed the tenant of a copy.
_SENT_TENANT_SQL = "if(original_labels = '', tenant, JSONExtractString(original_labels, 'tenant'))"
_CONTENT_SQL = f"""cityHash64(usage_rank, provider, part, job_id, response_id,
    if(response_id = '', toString((model, if(is_merged, '', {_SENT_TENANT_SQL}))), ''),
    if(response_id = '' OR usage_rank = 3, {_USAGE_SQL}, ''))"""
# If an id has several complete calls, its incomplete event may be yet another call, so none of them supersedes it.
_SUPERSEDE_SQL = f"""
INSERT INTO usage_raw SELECT * EXCEPT (is_merged, usage_rank, content, ts_ms)
    REPLACE (1 AS superseded, true AS is_resend)
FROM (
    SELECT *, {_USAGE_RANK_SQL} AS usage_rank, {_CONTENT_SQL} AS content, toUnixTimestamp64Milli(ts) AS ts_ms
    FROM (SELECT *, max(merge_version) OVER (PARTITION BY event_id) > 0 AS is_merged FROM ({_COPIES_SQL}))
    QUALIFY if(max(event_revision) OVER (PARTITION BY event_id) > 0,
        row_number() OVER (PARTITION BY event_id ORDER BY event_revision DESC, usage_rank DESC, ts) > 1,
        ts_ms - lagInFrame(ts_ms, 1, 0) OVER (PARTITION BY event_id, content ORDER BY ts) <= {_WINDOW_MS}
            OR (uniqExactIf(content, usage_rank = 3) OVER (PARTITION BY event_id) <= 1
                AND usage_rank < max(usage_rank) OVER (PARTITION BY event_id ORDER BY ts_ms
                    RANGE BETWEEN {_WINDOW_MS} PRECEDING AND {_WINDOW_MS} FOLLOWING)))
) AS copies
WHERE NOT copies.superseded AND ts >= {{cutoff:DateTime('UTC')}}
"""
_NEARBY_COPIES_SQL = f"""
SELECT toString(event_id) AS id, ts, toInt64(max(event_revision)) AS highest_revision FROM usage_raw
WHERE toStartOfHour(ts) IN {{hours:Array(DateTime('UTC'))}} AND {HAS_ID_BITS_SQL}
GROUP BY event_id, ts
"""


def supersede_resent_events(db: Database, index: EventTimeIndex, events: pl.DataFrame, cutoff: datetime) -> None:
    """Call after `events` are written, also on a retry. No hour before the retention `cutoff` is written."""
    if events["event_revision"].max() and (corrected := events.filter(IS_CORRECTED)).height:
        copies = query_nearby_copies(db, corrected, CORRECTION_WINDOW).filter(pl.col("event_id").is_duplicated())
        _supersede_copies(db, copies["event_id"], copies["ts"], cutoff)
    if events["fixed_ts"].all():
        return
    keys = events.select("event_id", "ts", MAY_CHANGE_TS.alias("may_change_ts")).filter("may_change_ts")
    if keys.is_empty():
        return
    keys = keys.with_columns(hash_event_ids(keys["event_id"]))
    candidates = keys.filter(pl.col("id_hash").is_in(index.add_entries(keys).implode()))
    if candidates.is_empty() or (entries := index.query_conflicts(candidates)).is_empty():
        return
    _supersede_copies(db, candidates.join(entries, on="id_hash", how="semi")["event_id"], entries["ts"], cutoff)


def query_nearby_copies(db: Database, events: pl.DataFrame, window: timedelta, settings: Params = None) -> pl.DataFrame:
    """Return `event_id`, `ts` and `highest_revision` of each stored key with an id of `events`, within `window`.

    It scans the table, because a correction may arrive after the entries of the index have expired.
    """
    hours, ids = list_nearby_buckets(events["ts"], HOUR, window), pack_integers(events.select(ID_BITS).to_series())
    copies = db.query_frame(_NEARBY_COPIES_SQL, {"hours": hours, "ids": ids}, settings).rename({"id": "event_id"})
    return copies.cast({"event_id": pl.String, "ts": TIME}).join(events, on="event_id", how="semi")


def _supersede_copies(db: Database, event_ids: pl.Series, timestamps: pl.Series, cutoff: datetime) -> None:
    if len(event_ids):
        params = {"timestamps": timestamps.unique().to_list(), "ids": event_ids.unique().to_list(), "cutoff": cutoff}
        db.insert_select(_SUPERSEDE_SQL, params)
        # Unconditional, because an earlier attempt may have failed between its insert and its invalidation.
        invalidate_minutes(db, timestamps.filter(timestamps >= cutoff))
