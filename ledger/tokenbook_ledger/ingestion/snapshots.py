"""Keeps only the latest snapshot of a job whose usage grows or is revised, such as an agent session.

A snapshot is a result whose `call_id` is `SNAPSHOT_PREFIX` followed by its revision, which sorts as text. Its
`response_id` is its scope: one turn, or the whole job if it equals `job_id`. A higher revision of the same scope or of
the whole job supersedes it. That order is fixed and superseding is permanent, so the order of arrival has no effect.
"""

import polars as pl

from tokenbook_ledger.ingestion.jobs import CLAIMED_EVENTS_FILTER, IS_SNAPSHOT, iter_id_chunks
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import invalidate_minutes, read_events, write_events
from tokenbook_schemas.limits import SNAPSHOT_PREFIX

_KEY_COLUMNS = ("event_id", "job_id", "response_id", "call_id")
_REVISION = pl.col("call_id")
_JOB_REVISION = _REVISION.filter(pl.col("response_id") == pl.col("job_id")).max().over("job_id")
_IS_OUTDATED = (_REVISION.max().over("job_id", "response_id") > _REVISION) | (_JOB_REVISION > _REVISION)
_SNAPSHOTS_FILTER = f"{CLAIMED_EVENTS_FILTER} AND startsWith(call_id, '{SNAPSHOT_PREFIX}')"
_MINUTES_SQL = f"SELECT DISTINCT toStartOfMinute(ts) AS minute FROM usage_raw WHERE {_SNAPSHOTS_FILTER} AND superseded"


def supersede_snapshots(db: Database, events: pl.DataFrame) -> pl.DataFrame:
    """Supersede the outdated stored snapshots of the jobs in `events`, and return `events` without outdated ones.

    Call before `events` are written, so that two revisions do not count together, and again afterwards, because
    another worker may have written a revision in between.
    """
    if not (events["job_role"] == "result").any():
        return events
    snapshots = events.filter(IS_SNAPSHOT).select(_KEY_COLUMNS)
    for job_ids in iter_id_chunks(snapshots["job_id"]):
        params = {"ids": job_ids, "role": "result"}
        stored = read_events(db, _SNAPSHOTS_FILTER, params)
        candidates = pl.concat([snapshots.filter(pl.col("job_id").is_in(job_ids)), stored.select(_KEY_COLUMNS)])
        outdated = candidates.filter(_IS_OUTDATED).select("event_id")
        write_events(db, stored.join(outdated, on="event_id", how="semi").with_columns(superseded=pl.lit(1, pl.UInt8)))
        # Unconditional, because an earlier attempt may have failed between its insert and its invalidation.
        invalidate_minutes(db, [row["minute"] for row in db.query_rows(_MINUTES_SQL, params)])
        events = events.join(outdated, on="event_id", how="anti", maintain_order="left")
    return events
