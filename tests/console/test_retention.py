"""Past the retention limit, no list or file may be short without saying that raw events expired."""

import re
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.support.console import build_auth_headers
from tests.support.ledger import DEFAULT_COST, make_usage_event, seal_cold_hours, store_usage_events
from tokenbook_ledger.periods import DAY
from tokenbook_ledger.storage.retention import set_retention

DOWNLOAD_URLS = (
    *("/calls.csv?", "/runs.csv?", "/runs/findings.csv?", "/explore.csv?group_by=user_id&"),
    *("/v1/export?", "/v1/export?format=parquet&", "/v1/export?format=focus&user_id=u&"),
)
EXPIRY_PATTERN = r"Raw events before (\S+Z) have expired"


@pytest.fixture
def expired_event(services):
    """Under a limit of 10 days, ClickHouse has deleted the calls of 20 days ago, but not yet that of 11 days ago."""
    db, now = services.db, datetime.now(UTC)
    calls = [("old", 20), ("split", 20), ("split", 11), ("new", 1)]
    events = [make_usage_event(tenant="acme", user_id="u", trace_id=name, ts=now - age * DAY) for name, age in calls]
    store_usage_events(db, events)
    seal_cold_hours(db, 0)
    set_retention(db, 10)
    try:
        assert db.query_value("SELECT count() FROM usage_events") == 2
        yield events[0]
    finally:
        set_retention(db, 0)


@pytest.mark.slow
def test_each_result_says_that_raw_events_expired(api, services, expired_event, subtests):
    period = f"from={expired_event.ts:%F}"
    with subtests.test("totals from rollups are whole"):
        total = api.get(f"/v1/usage?{period}").json()["total"]
        assert (Decimal(total["billed_cost_usd"]), total["cost_is_partial"]) == (4 * DEFAULT_COST, False)
        assert "\nacme,4," in api.get(f"/explore.csv?group_by=tenant&{period}").text
    for path in ("/calls", "/runs"):
        with subtests.test(path):
            assert 'id="expired"' in api.get(f"{path}?{period}").text
    for path in ("/v1/events", "/v1/rag/segments"):
        with subtests.test(path):
            assert "retained_from" in api.get(f"{path}?{period}").json()
    for url in ("/trace?id=old", "/v1/traces/old", f"/calls/{expired_event.event_id}"):
        with subtests.test(url):
            response = api.get(url)
            assert (response.status_code, bool(re.search(EXPIRY_PATTERN, response.text))) == (404, True)
    for url in ("/trace?id=split", "/v1/runs"):
        with subtests.test(url):
            assert "retained only from" in api.get(url).raise_for_status().text
    for url in DOWNLOAD_URLS:
        with subtests.test(url):
            response = api.get(url + period)
            assert (response.status_code, bool(re.search(EXPIRY_PATTERN, response.text))) == (400, True)
    with subtests.test("the retained period, and a tenant without expired calls"):
        assert api.get("/calls.csv?since=9d").raise_for_status().text.count("acme") == 1
        reader = build_auth_headers(services.tokens.create_token("zeta", "read", "zeta", "test"))
        assert "retained_from" not in api.get("/v1/events", headers=reader).json()
        assert api.get("/v1/export", headers=reader).status_code == 200


@pytest.mark.slow
def test_other_pages_and_the_commands_say_that_raw_events_expired(api, cli, expired_event, subtests):
    assert 'id="expired"' in api.get("/rag").text
    assert "retained only from" in api.get("/explore?group_by=user_id").text
    for arguments in (["trace", "split"], ["runs"], ["report", "--by", "user_id"], ["rag", "segments"]):
        with subtests.test(arguments[0]):
            assert re.search("retained only from|have expired", cli(*arguments, "--format", "csv").stderr)
