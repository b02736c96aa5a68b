"""Gives each result of a batch or background response a stable timestamp, and its submission's tags and price context.

A submission, its results and the notice that links them may reach any workers in any order. Each worker writes its
records before it queries for the others, so the last writer finds all of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import polars as pl

from tokenbook_ledger.frames import SCHEMA
from tokenbook_ledger.ingestion.corrections.rows import restore_labels
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import STORED_FIELDS, read_events
from tokenbook_schemas.limits import ATTRIBUTION_FIELDS, CONTEXT_RESULT_REGION, SNAPSHOT_PREFIX, UNKNOWN_WINDOW

_ERASURE_COLUMNS = ("is_erased", "retag_revisions")
_INHERITED_COLUMNS = (*ATTRIBUTION_FIELDS, "tags", "account", *_ERASURE_COLUMNS)
# Only a snapshot inherits these, and only if it has no value. An agent's turn, for example, does not name its model.
_DEFAULTED_COLUMNS = ("model", "service_tier", "speed", "region")
_JOB_KEY_COLUMNS = ("provider", "job_id")
_CLAIM_COLUMNS = ("event_id", "ts", *_JOB_KEY_COLUMNS, "job_role")
_IDS_PER_QUERY = 200
_IS_RESULT = pl.col("job_role") == "result"
IS_SNAPSHOT = _IS_RESULT & (pl.col("job_id") != "") & pl.col("call_id").str.starts_with(SNAPSHOT_PREFIX)

# Maps each `job_id` that a result of these jobs may have to the id of the submitted job.
_JOB_ALIASES_SQL = """
SELECT provider, output_id AS job_id, n.job_id AS submitted_id FROM job_output_notices AS n
WHERE output_id IN {ids:Array(String)} OR n.job_id IN {ids:Array(String)}
UNION DISTINCT
SELECT provider, job_id, job_id FROM job_claims WHERE job_role = 'submission' AND job_id IN {ids:Array(String)}
"""
_SUBMISSION_TIMES_SQL = f"""
SELECT n.provider AS provider, n.job_id AS job_id, min(c.ts) AS pinned_ts
FROM job_claims AS c JOIN ({_JOB_ALIASES_SQL}) AS n ON c.provider = n.provider AND c.job_id = n.submitted_id
WHERE c.job_role = 'submission' AND c.job_id IN (SELECT submitted_id FROM ({_JOB_ALIASES_SQL}))
GROUP BY ALL
"""
_CLAIMS_SQL = """job_claims WHERE event_id IN
(SELECT event_id FROM job_claims WHERE job_id IN {ids:Array(String)} AND job_role = {role:String})"""
# `max(job_id)`: an imported copy of a result may have no `job_id`, and must not erase that of a fetched copy.
_FIRST_CLAIMS_SQL = f"""
SELECT toString(event_id) AS id, argMin(ts, (claimed_at, ts)) AS pinned_ts, max(job_id) AS claimed_job_id
FROM {_CLAIMS_SQL} GROUP BY event_id
"""
CLAIMED_EVENTS_FILTER = f"(ts, event_id) IN (SELECT ts, event_id FROM {_CLAIMS_SQL})"


def pin_result_timestamps(db: Database, events: pl.DataFrame) -> pl.DataFrame:
    """Give each result the `ts` of its first claim: its submission's if that was stored by then, otherwise its own."""
    if not (events["job_role"] != "").any():
        return events
    db.insert("job_claims", events.filter(pl.col("job_role") == "submission").select(_CLAIM_COLUMNS))
    pinned = [events.filter(~_IS_RESULT)]
    for ids in iter_id_chunks(events.filter(_IS_RESULT)["job_id"]):
        results = events.filter(_IS_RESULT, pl.col("job_id").is_in(ids))
        submission_times = db.query_frame(_SUBMISSION_TIMES_SQL, {"ids": ids})
        db.insert("job_claims", _replace_timestamps(results, submission_times, _JOB_KEY_COLUMNS).select(_CLAIM_COLUMNS))
        first_claims = db.query_frame(_FIRST_CLAIMS_SQL, {"ids": ids, "role": "result"})
        results = _replace_timestamps(results, first_claims.rename({"id": "event_id"}), ["event_id"])
        pinned.append(results.with_columns(job_id=pl.col("claimed_job_id").cast(pl.String)).drop("claimed_job_id"))
    return pl.concat(pinned)


def iter_linked_results(db: Database, job_ids: Iterable[str]) -> Iterator[pl.DataFrame]:
    """Yield stored, unlinked results with their submission's tags added. The caller must price and write them."""
    for ids in iter_id_chunks(job_id for job_id in job_ids if job_id):
        aliases = db.query_frame(_JOB_ALIASES_SQL, {"ids": ids}).cast(pl.String)
        if aliases.is_empty():
            continue
        submitted_ids, result_job_ids = aliases["submitted_id"].unique().to_list(), aliases["job_id"].to_list()
        submissions = read_events(db, CLAIMED_EVENTS_FILTER, {"ids": submitted_ids, "role": "submission"})
        earliest = restore_labels(submissions).sort("ts").unique(_JOB_KEY_COLUMNS, keep="first")
        columns = (*_INHERITED_COLUMNS, *_DEFAULTED_COLUMNS, "price_context", "provider", "ts")
        inherited = aliases.join(earliest.select(*columns, submitted_id="job_id"), on=["provider", "submitted_id"])
        inherited = inherited.sort("ts").unique(_JOB_KEY_COLUMNS, keep="first")  # several jobs may use one container
        unlinked_filter = f"{CLAIMED_EVENTS_FILTER} AND NOT job_linked"
        results = read_events(db, unlinked_filter, {"ids": result_job_ids, "role": "result"})
        linked = results.drop(_INHERITED_COLUMNS).join(inherited, on=_JOB_KEY_COLUMNS, suffix="_submitted")
        linked = linked.with_columns(
            pl.when(IS_SNAPSHOT, pl.col(name) == "").then(f"{name}_submitted").otherwise(name).alias(name)
            for name in _DEFAULTED_COLUMNS
        )
        if linked.height:
            yield _merge_price_context(linked).select(*STORED_FIELDS, *_ERASURE_COLUMNS, job_linked=True)


def _merge_price_context(results: pl.DataFrame) -> pl.DataFrame:
    """The region comes from `price_context`, so that replaying a submission that lacks it changes no price."""
    submitted, pair = pl.col("price_context_submitted"), pl.element()
    region = submitted.str.extract(f"{CONTEXT_RESULT_REGION}=([^,]+)").fill_null("")
    # The context describes the tokens of a background response, which is part 1, and not those of its tools.
    inherited = pl.when(pl.col("part") == 1, ~IS_SNAPSHOT).then(submitted).otherwise(pl.lit(""))
    pairs = pl.concat_str("price_context", inherited, separator=",").str.split(",")
    pairs = pairs.list.filter(~pair.is_in(("", UNKNOWN_WINDOW)) & ~pair.str.starts_with(f"{CONTEXT_RESULT_REGION}="))
    return results.with_columns(
        region=pl.when(pl.col("region") == "").then(region).otherwise("region"),
        price_context=pairs.list.unique().list.sort().list.join(","),
    )


def _replace_timestamps(events: pl.DataFrame, timestamps: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    timestamps = timestamps.cast({**dict.fromkeys(on, pl.String()), "pinned_ts": SCHEMA["ts"]})
    return events.join(timestamps, on=on, how="left").with_columns(ts=pl.coalesce("pinned_ts", "ts")).drop("pinned_ts")


def iter_id_chunks(job_ids: Iterable[str]) -> Iterator[list[str]]:
    return map(list, batched(sorted(set(job_ids)), _IDS_PER_QUERY, strict=False))
