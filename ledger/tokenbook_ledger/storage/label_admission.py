"""Replaces the named values of a full dimension of `usage_metrics` with the values that have the most recent spend.

A new set applies from a recent hour. Earlier hours keep their names, so no older seal is invalidated.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from tokenbook_ledger.periods import DAY
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import invalidate_minutes
from tokenbook_ledger.storage.locks import try_acquire_lock
from tokenbook_ledger.storage.metric_labels import (
    DIMENSIONS,
    OFFERS_SINCE,
    OVERFLOW_LABEL,
    PAIR_DIMENSION,
    VALUES_PER_DIMENSION,
    LabelSet,
    load_label_sets,
)
from tokenbook_ledger.storage.metric_pairs import (
    MAX_MODEL_PAIRS,
    PAIR_COLUMNS,
    PAIR_LABEL_SQL,
    load_offered_pair_labels,
)

_MIN_WINDOW = timedelta(minutes=30)  # the window starts at a whole hour, so it spans 30 to 90 minutes
_EVICTION_RATIO = 2  # keeps two similar values from replacing each other repeatedly
# Each change stores a set that every query of `usage_metrics` loads. Below these thresholds, a set changes once a day.
_URGENT_SHARE = 0.01
_URGENT_EVENT_COUNT = 10
_URGENT_COST_USD = 1
_LOCK_SECONDS = 60
_USAGE_SQL = f"""
SELECT label, greatest(ifNotFinite(cost_usd / sum(cost_usd) OVER (), 0), event_count / sum(event_count) OVER ()) AS share,
    share >= {_URGENT_SHARE} AND (event_count >= {_URGENT_EVENT_COUNT} OR cost_usd >= {_URGENT_COST_USD}) AS is_urgent
FROM ({{totals}}) WHERE event_count > 0
ORDER BY label IN {{{{labels:Array(String)}}}} DESC, share DESC, label LIMIT {2 * MAX_MODEL_PAIRS}
"""  # noqa: E501
_COST_SQL = "toFloat64(sum(ifNull(billed_cost_usd, 0) + ifNull(estimated_cost_usd, 0))) AS cost_usd"
_SINCE_PARAM = "{since:DateTime('UTC')}"


class RecentUsage(NamedTuple):
    share: float
    """The value's share of the cost or of the events, whichever is larger, so that an unpriced model has one too."""
    is_urgent: bool


def admit_labels(db: Database, now: datetime) -> None:
    """Costs two small queries while no dimension is full, and one scan of recent raw rows for each full dimension."""
    since = (now - _MIN_WINDOW).replace(minute=0, second=0, microsecond=0)
    current = _load_current_sets(db)
    full_dimensions = [name for name in DIMENSIONS if len(current[name].labels) >= VALUES_PER_DIMENSION]
    for name in full_dimensions:
        # Without FINAL: a replayed event changes a share only slightly.
        totals_sql = (
            f"SELECT toString({name}) AS label, count() AS event_count, {_COST_SQL} FROM usage_raw"
            f" WHERE ts >= {_SINCE_PARAM} AND {name} != '{OVERFLOW_LABEL}' GROUP BY label"
        )
        _update_set(db, name, current[name], totals_sql, since)
    # Workers offer only pairs of offered values, so the pair of an admitted value must be admitted too.
    has_admitted_values = any(current[name].since > OFFERS_SINCE for name in (*PAIR_COLUMNS, PAIR_DIMENSION))
    is_full = len(current[PAIR_DIMENSION].labels) >= MAX_MODEL_PAIRS
    if has_admitted_values or is_full or not set(PAIR_COLUMNS).isdisjoint(full_dimensions):
        totals_sql = (
            f"SELECT {PAIR_LABEL_SQL} AS label, sum(calls + refused_calls) AS event_count, {_COST_SQL}"
            f" FROM usage_metrics WHERE hour >= {_SINCE_PARAM}"
            f" AND (provider, model) != ('{OVERFLOW_LABEL}', '{OVERFLOW_LABEL}') GROUP BY label"
        )
        _update_set(db, PAIR_DIMENSION, current[PAIR_DIMENSION], totals_sql, since)


def choose_labels(
    labels: Sequence[str], usage: Mapping[str, RecentUsage], capacity: int, *, urgent_only: bool
) -> list[str]:
    """Return `labels` by descending share, with the last ones replaced by values that have a much larger share.

    Idle values keep their order, so the value that has been idle for the most changes is evicted first.
    """

    def get_share(label: str) -> float:
        return usage[label].share if label in usage else 0.0

    kept, admitted = sorted(labels, key=get_share, reverse=True), list[str]()
    for candidate in sorted(usage.keys() - set(labels), key=lambda label: (-get_share(label), label)):
        is_eligible = usage[candidate].is_urgent or not urgent_only
        if len(kept) + len(admitted) < capacity:
            admitted.append(candidate)
        elif kept and is_eligible and get_share(candidate) > _EVICTION_RATIO * get_share(kept[-1]):
            kept.pop()
            admitted.append(candidate)
    return sorted([*admitted, *kept], key=get_share, reverse=True)


def _load_current_sets(db: Database) -> dict[str, LabelSet]:
    current = {dimension: sets[-1] for dimension, sets in load_label_sets(db).items()}
    if PAIR_DIMENSION not in current:
        current[PAIR_DIMENSION] = LabelSet(OFFERS_SINCE, load_offered_pair_labels(db))
    return dict.fromkeys(DIMENSIONS, LabelSet(OFFERS_SINCE, [])) | current


def _update_set(db: Database, dimension: str, current: LabelSet, totals_sql: str, since: datetime) -> None:
    since = max(since, current.since)
    rows = db.query_rows(_USAGE_SQL.format(totals=totals_sql), {"since": since, "labels": current.labels})
    usage = {row["label"]: RecentUsage(row["share"], row["is_urgent"]) for row in rows}
    capacity = MAX_MODEL_PAIRS if dimension == PAIR_DIMENSION else VALUES_PER_DIMENSION
    labels = choose_labels(current.labels, usage, capacity, urgent_only=since - current.since < DAY)
    if not (changed_labels := sorted(set(labels).symmetric_difference(current.labels))):
        return
    with try_acquire_lock(db, "label admission", _LOCK_SECONDS) as is_acquired:
        if is_acquired and set(_load_current_sets(db)[dimension].labels) == set(current.labels):
            # The first invalidation covers a crash after the insert. The second covers a concurrent seal.
            _invalidate_renamed_minutes(db, dimension, changed_labels, since)
            db.insert_rows("metric_label_sets", [{"dimension": dimension, "since": since, "labels": labels}])
            _invalidate_renamed_minutes(db, dimension, changed_labels, since)


def _invalidate_renamed_minutes(db: Database, dimension: str, labels: list[str], since: datetime) -> None:
    if dimension != PAIR_DIMENSION:  # no seal depends on the pairs
        rows = db.query_rows(
            "SELECT DISTINCT toStartOfMinute(ts) AS minute FROM usage_raw"
            f" WHERE ts >= {_SINCE_PARAM} AND {dimension} IN {{labels:Array(String)}}",
            {"since": since, "labels": labels},
        )
        invalidate_minutes(db, [row["minute"] for row in rows])
