"""Loads the sampled calls that advice is based on, grouped by call site."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import accumulate, starmap
from typing import Any, NamedTuple

import polars as pl
from pydantic import ValidationError

from tokenbook_ledger.frames import SCHEMA
from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.pricer import PRICING_INPUT_COLUMNS
from tokenbook_ledger.rag.activity import Activity, DailyTraffic, get_month_start
from tokenbook_ledger.rag.sources import build_samples_sql
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads
from tokenbook_schemas.prompt_profile import PromptProfile
from tokenbook_schemas.segments import HASH_CHARS

CALL_SITE_FIELDS = ("service", "feature", "step", "prompt_version", "provider", "model")
MAX_CALL_SITES = 20
TOKEN_COLUMNS = tuple(f"billed_{name}_tokens" for name in ("input", "cache_read", "cache_write", "output"))

_MAX_CANDIDATE_SITES = 1000
_MAX_TOTAL_CALLS = 6000
_COLUMNS = tuple(
    name
    for name in dict.fromkeys([*PRICING_INPUT_COLUMNS, *CALL_SITE_FIELDS, "tenant", "prompt_profile"])
    if name != "reported_cost_usd"  # advice prices each call with the rate card
)


class ProfiledCall(NamedTuple):
    epoch_seconds: float
    tenant: str
    weight: float
    input: int
    """Includes the cache's `read` and `write` tokens."""
    read: int
    write: int
    output: int
    profile: PromptProfile
    hashes: list[str]


class CallSite(NamedTuple):
    """The latest sampled calls with the same `CALL_SITE_FIELDS`, oldest first."""

    labels: dict[str, str]
    calls: list[ProfiledCall]
    frame: pl.DataFrame
    """The pricing inputs, with a row for each of `calls`."""
    warm_up_count: int
    """The number of leading calls that only fill the simulated cache, because earlier calls were not loaded."""
    estimated_calls: float
    """The number of calls from `first_ts` to `last_ts`, sampled or not."""
    first_ts: datetime
    last_ts: datetime
    monthly_calls: float
    """The number of calls in the next 30 days, at the current rate."""


@retry_stale_reads
def load_call_sites(db: Database, query: UsageQuery) -> list[CallSite]:
    """Load the active call sites with the highest cost, from the month before the period's last sample."""
    activity = Activity(db, query)
    if query.period.start < activity.query.period.start:
        query = _limit_to_latest_month(db, query)
    if not (rows := _query_candidate_sites(db, query)):
        return []
    is_current = (query.period, query.filters) == (activity.query.period, activity.query.filters)
    current_rows = rows if is_current else _query_candidate_sites(db, activity.query)
    monthly_calls = activity.estimate_monthly_counts(
        {row["site"]: starmap(DailyTraffic, row["days"]) for row in current_rows}
    )
    if not (rows := [row for row in rows if row["site"] in monthly_calls][:MAX_CALL_SITES]):
        return []
    call_limit = _MAX_TOTAL_CALLS // len(rows)
    samples = _query_latest_samples(db, query, rows, call_limit)
    sites = []
    for row in rows:
        frame = samples.filter(pl.col("site") == row["site"]).reverse()
        if calls_by_index := _parse_calls(frame):
            calls, frame = list(calls_by_index.values()), frame[list(calls_by_index)]
            labels = frame.select(CALL_SITE_FIELDS).row(0, named=True)
            warm_up_count = len(calls) // 2 if sum(row["sample_counts"]) > call_limit else 0
            traffic = (row["call_count"], row["first_ts"], row["last_ts"], monthly_calls[row["site"]])
            sites.append(CallSite(labels, calls, frame, warm_up_count, *traffic))
    return sites


def _limit_to_latest_month(db: Database, query: UsageQuery) -> UsageQuery:
    binder = QueryBinder(db, query.tenant)
    sql = f"SELECT max(ts) AS latest FROM ({build_samples_sql(binder, query, 'ts, is_replayable')}) WHERE is_replayable"
    (row,) = db.query_rows(sql, binder.params, QUERY_LIMITS)
    start = max(query.period.start, get_month_start(row["latest"]))
    return replace(query, period=Period(start, query.period.end))


def _query_candidate_sites(db: Database, query: UsageQuery) -> list[dict[str, Any]]:
    """Return the sites by descending cost. `hours`, in Unix seconds, and `sample_counts` are parallel arrays."""
    binder = QueryBinder(db, query.tenant)
    samples_sql = build_samples_sql(binder, query, "site, hour, ts, weight, billed_cost_usd, is_replayable")
    sql = f"""SELECT site, sum(total_weight) AS call_count, min(day_start) AS first_ts, max(day_end) AS last_ts,
            groupArray((day_start, day_end, total_weight)) AS days,
            groupArrayArray(counts_by_hour.1) AS hours, groupArrayArray(counts_by_hour.2) AS sample_counts
        FROM (
            SELECT site, sum(hour_weight) AS total_weight, min(hour_start) AS day_start, max(hour_end) AS day_end,
                sum(hour_cost) AS cost, sumMap([toUInt32(hour)], [sample_count]) AS counts_by_hour
            FROM (
                SELECT site, hour, count() AS sample_count, sum(weight) AS hour_weight, min(ts) AS hour_start,
                    max(ts) AS hour_end, sum(weight * toFloat64(billed_cost_usd)) AS hour_cost
                FROM ({samples_sql}) WHERE is_replayable GROUP BY site, hour)
            GROUP BY site, toDate(hour))
        GROUP BY site ORDER BY sum(cost) DESC, call_count DESC, site LIMIT {_MAX_CANDIDATE_SITES}"""
    return db.query_rows(sql, binder.params, QUERY_LIMITS)


def _query_latest_samples(db: Database, query: UsageQuery, sites: list[dict[str, Any]], limit: int) -> pl.DataFrame:
    """Return the last `limit` samples of each of `sites`, newest first. Only the hours that have them are read."""
    first_hours = []
    for site in sites:
        hours, counts = zip(*sorted(zip(site["hours"], site["sample_counts"], strict=True), reverse=True), strict=True)
        first_hours.append(
            next((h for h, total in zip(hours, accumulate(counts), strict=True) if total >= limit), hours[-1])
        )
    binder = QueryBinder(db, query.tenant)
    site_ids = binder.bind_value([site["site"] for site in sites], "Array(UInt64)")
    start = max(query.period.start, datetime.fromtimestamp(min(first_hours), UTC))
    columns = ", ".join(["site", "hour", "is_replayable", *_COLUMNS])
    sql = f"""SELECT * EXCEPT (hour, is_replayable)
        FROM ({build_samples_sql(binder, replace(query, period=Period(start, query.period.end)), columns)})
        WHERE is_replayable AND has({site_ids}, site)
            AND toUInt32(hour) >= {binder.bind_value(first_hours, "Array(UInt32)")}[indexOf({site_ids}, site)]
        ORDER BY ts DESC, length(prompt_profile) DESC LIMIT {limit} BY site"""
    return db.query_frame(sql, binder.params, QUERY_LIMITS).cast({name: SCHEMA[name] for name in _COLUMNS})


def _parse_calls(frame: pl.DataFrame) -> dict[int, ProfiledCall]:
    """Return the calls by row index. Skip invalid profiles, because any sender can set `prompt_profile`."""
    epoch_seconds = pl.col("ts").dt.epoch("us") / 1e6
    columns = frame.select("prompt_profile", epoch_seconds, "tenant", pl.col(*TOKEN_COLUMNS).fill_null(0))
    calls = {}
    for index, (text, seconds, tenant, total, read, write, output) in enumerate(columns.iter_rows()):
        try:
            profile = PromptProfile.model_validate_json(text)
        except ValidationError:
            continue
        if sum(profile.sizes) == total and read + write <= total:
            hashes = [profile.hashes[start : start + HASH_CHARS] for start in range(0, len(profile.hashes), HASH_CHARS)]
            calls[index] = ProfiledCall(seconds, tenant, profile.weight, total, read, write, output, profile, hashes)
    return calls
