"""Compares the ledger with the producers' call states, first by event and then by total."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

import httpx2

from tests.chaos.calls import FINISHED, FINISHING, FIRST_HOUR, IN_FLIGHT, STARTING, UNSTARTED, parse_call_index
from tests.chaos.cluster import ADMIN_TOKEN, UNMERGED_TABLES
from tests.support.console import build_auth_headers
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.sealer import seal_finished_periods

ABSENT, INTERRUPTED, COMPLETE = "absent", "interrupted", "complete"
# The valid ledger outcomes for each last recorded call state. An interrupted call is stored with missing usage. Only a
# SIGKILL inside `begin_call` or `emit_event` allows two outcomes, and each outcome is at most one row.
ALLOWED_OUTCOMES = {
    UNSTARTED: {ABSENT},
    STARTING: {ABSENT, INTERRUPTED},
    IN_FLIGHT: {INTERRUPTED},
    FINISHING: {INTERRUPTED, COMPLETE},
    FINISHED: {COMPLETE},
}
_MINUTES_BY_GRAIN = {"minute": 1, "hour": 60, "day": 1440}
VIEWS = {  # view: (call count expression, period start expression, minutes per period)
    "usage_events": ("count()", "toStartOfMinute(ts)", 1),
    **{f"usage_{rollup.name}": ("sum(calls)", rollup.grain, _MINUTES_BY_GRAIN[rollup.grain]) for rollup in ROLLUPS},
}
del VIEWS["usage_samples"], VIEWS["usage_answer_totals"]  # neither has each call exactly once
_IDENTIFIER_VIEWS = frozenset(f"usage_{rollup.name}" for rollup in ROLLUPS if rollup.holds_identifiers) - {
    "usage_answer_parts",
    "usage_user_hours",
    "usage_user_days",
}
"""An erased call has neither a run nor a user, so these views omit it."""


@dataclass
class AuditResult:
    finished_count: int = 0
    interrupted_count: int = 0
    lost_count: int = 0
    duplicate_count: int = 0
    mismatch_count: int = 0
    """Rows whose id, cost or outcome differs from their call's."""
    rewritten_row_count: int = 0
    """Rows that were inserted again, which the views must deduplicate."""
    part_count: int = 0
    seal_counts: dict[str, int] = field(default_factory=dict)
    """The periods of each rollup that the workers sealed."""
    cost: Decimal = Decimal(0)
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self):
        return not (self.lost_count or self.duplicate_count or self.mismatch_count or self.problems)


def audit_ledger(cluster):
    db, result = cluster.db, AuditResult()
    totals = by_minute, _, by_tenant = _check_events(cluster, result)
    result.cost = _convert_to_dollars(sum(cost for _, cost in by_minute.values()))
    result.rewritten_row_count = db.query_value(
        "SELECT (SELECT count() FROM usage_raw) - (SELECT count() FROM usage_events)"
    )
    result.seal_counts = {rollup.name: count_sealed_periods(db, rollup) for rollup in ROLLUPS}
    result.problems += _check_totals(cluster, *totals, "at the end of the run")
    result.problems += _iter_differences("the feed", cluster.feed_consumer.read_final_totals(), by_tenant)
    seal_finished_periods(db)
    result.problems += _check_totals(cluster, *totals, "with every past period sealed")
    parts = db.query_rows(
        "SELECT count() AS total, countIf(min_block_number != max_block_number) AS merged FROM system.parts"
        " WHERE database = currentDatabase() AND active AND table IN {tables:Array(String)}",
        {"tables": list(UNMERGED_TABLES)},
    )[0]
    result.part_count = parts["total"]
    unexpected_counts = {
        "merged parts": parts["merged"],
        "dead letters": db.query_value("SELECT count() FROM dead_letters"),
        "drop notices": db.query_value("SELECT count() FROM drop_notices"),
        "calls never made": cluster.call_states.count_in_state(UNSTARTED),
    }
    result.problems += [f"{count} {description}" for description, count in unexpected_counts.items() if count]
    return result


def count_sealed_periods(db, rollup):
    return db.query_value(f"SELECT uniqExact({rollup.grain}) FROM {rollup.table} WHERE is_row = false")


def _check_events(cluster, result):
    """Count the errors in `result`. Return the expected call count and picodollars.

    They are grouped by minute, by minute without the erased calls, and by tenant.
    """
    rows = cluster.db.query_frame(
        "SELECT toString(event_id) AS id, toInt64(ifNull(billed_cost_usd, 0) * 1000000000000) AS picodollars,"
        f" multiIf(usage_state = 'complete' AND status = 'ok', '{COMPLETE}',"
        f" usage_state = 'missing' AND error_type = 'process_died', '{INTERRUPTED}', 'other') AS outcome"
        " FROM usage_events"
    )
    rows_by_index = {parse_call_index(row[0]): row for row in rows.iter_rows()}
    result.duplicate_count = rows.height - len(rows_by_index)
    by_minute, unerased_by_minute, by_tenant = (defaultdict(lambda: [0, 0]) for _ in range(3))
    outcomes = Counter()
    for index, state in enumerate(cluster.call_states.states):
        call, allowed = cluster.calls[index], ALLOWED_OUTCOMES[state]
        row = rows_by_index.pop(index, None)
        outcome = row[2] if row else ABSENT
        first_allowed = min(allowed, key=(ABSENT, INTERRUPTED, COMPLETE).index)
        expected = outcome if outcome in allowed else first_allowed
        cost = call.picodollars if expected == COMPLETE else 0
        if outcome != expected and outcome in (ABSENT, INTERRUPTED):
            result.lost_count += 1
        elif row and row != (call.start_fields["event_id"], cost, expected):
            result.mismatch_count += 1
        outcomes[expected] += 1
        if expected != ABSENT:
            tenant = call.start_fields["tenant"]
            totals = [by_minute[call.minute], by_tenant[cluster.retagged_tenants.get(tenant, tenant)]]
            if (tenant, call.start_fields["user_id"]) not in cluster.erased_users:
                totals.append(unerased_by_minute[call.minute])
            for total in totals:
                total[0] += 1
                total[1] += cost
    result.mismatch_count += len(rows_by_index)
    result.finished_count, result.interrupted_count = outcomes[COMPLETE], outcomes[INTERRUPTED]
    return by_minute, unerased_by_minute, by_tenant


def _check_totals(cluster, by_minute, unerased_by_minute, by_tenant, phase):
    for view, (count_sql, start_sql, period_minutes) in VIEWS.items():
        by_start = defaultdict(lambda: [0, 0])
        for minute, (count, cost) in (unerased_by_minute if view in _IDENTIFIER_VIEWS else by_minute).items():
            by_start[minute - minute % period_minutes][0] += count
            by_start[minute - minute % period_minutes][1] += cost
        rows = cluster.db.query_rows(
            f"SELECT intDiv(toUInt32({start_sql}), 60) AS key, {count_sql} AS calls,"
            f" ifNull(sum(billed_cost_usd), 0) AS cost FROM {view} GROUP BY key"
        )
        actual = {row["key"]: (row["calls"], row["cost"]) for row in rows}
        yield from _iter_differences(f"{view}, {phase}", actual, by_start)
    params = {"group_by": "tenant", "from": f"{FIRST_HOUR:%Y-%m-%d}", "to": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
    response = httpx2.get(
        f"{cluster.api.url}/v1/usage",
        params=params,
        headers=build_auth_headers(ADMIN_TOKEN),
        trust_env=False,
        timeout=120,
    )
    body = response.raise_for_status().json()
    rows = {row["tenant"]: row for row in body["rows"]} | {"all": body["total"]}
    expected = by_tenant | {"all": [sum(column) for column in zip(*by_tenant.values(), strict=True)]}
    actual = {key: (row["calls"], Decimal(row["billed_cost_usd"])) for key, row in rows.items()}
    yield from _iter_differences(f"the API, {phase}", actual, expected)


def _iter_differences(source, actual, expected):
    expected = {key: (calls, _convert_to_dollars(cost)) for key, (calls, cost) in expected.items()}
    if keys := sorted(key for key in actual.keys() | expected.keys() if actual.get(key) != expected.get(key)):
        key = keys[0]
        yield f"{source}: {len(keys)} totals differ; {key} has {actual.get(key)}, not {expected.get(key)}"


def _convert_to_dollars(picodollars):
    return Decimal(picodollars).scaleb(-12)
