"""Collects what a running release reports about the fixture's ledger."""

from datetime import UTC, datetime

from tests.upgrade.inputs import make_event_id
from tests.upgrade.release import get_json, wait_for_timestamp, wait_until_stored

ALL_USAGE_PATH = "/v1/usage?group_by=tenant,month"
MARCH_USAGE_PATH = "/v1/usage?group_by=provider,model,tags.plan&from=2026-03&to=2026-04"
API_PATHS = (
    ALL_USAGE_PATH,
    MARCH_USAGE_PATH,
    "/v1/events",
    "/v1/rates",
    f"/v1/rates/explain/{make_event_id(0)}",  # at the list price
    f"/v1/rates/explain/{make_event_id(24)}",  # re-priced
    "/v1/bills",
    "/v1/reconciliation?from=2026-03&to=2026-04",
    "/v1/statements",
    "/v1/statements/2026-03",
    "/v1/tokens",
    "/v1/dead-letters",
    "/v1/budgets",
    "/v1/alerts",
    "/v1/alerts/history?rule=dead-letters",
)
SUM_EXPRESSIONS = ", ".join(
    f"sum({column}) AS total_{column}"
    for column in ("calls", "unpriced_calls", "missing_usage_calls", "billed_input_tokens", "billed_cost_usd")
)
QUERIES = {
    "usage_events": "SELECT * FROM usage_events ORDER BY ts, event_id",
    "usage_hourly": (
        f"SELECT hour, tenant, model, {SUM_EXPRESSIONS} FROM usage_hourly GROUP BY ALL ORDER BY hour, tenant, model"
    ),
    "usage_daily": f"SELECT day, tenant, {SUM_EXPRESSIONS} FROM usage_daily GROUP BY ALL ORDER BY day, tenant",
    "usage_metrics": f"SELECT minute, model, {SUM_EXPRESSIONS} FROM usage_metrics GROUP BY ALL ORDER BY minute, model",
}


def collect_responses(release, api):
    """Return the responses by API path or view name, once the worker has stored every record in Kafka."""
    wait_until_stored(api)
    responses = {path: get_json(api, path) for path in API_PATHS}
    return responses | {view: release.run_query(sql) for view, sql in QUERIES.items()}


def collect_responses_around_shipping(release, api):
    """Return the responses before and after the journal is shipped. The alert rules run before the second set."""
    started_at = datetime.now(UTC)
    before_shipping = collect_responses(release, api)
    release.ship_journal()
    wait_for_timestamp(api, "/v1/alerts", "evaluated_at", started_at)
    return {"before_shipping": before_shipping, "after_shipping": collect_responses(release, api)}
