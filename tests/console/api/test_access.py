import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from clickhouse_connect.driver.exceptions import OperationalError

from tests.support.console import build_auth_headers
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.access import tokens

PUBLIC_PATHS = {"/healthz", "/v1/events/schema"}
INGEST_ROUTES = {("post", f"/v1/{name}") for name in ("events", "traces", "logs", "metrics")}


def list_protected_routes(api):
    paths = api.get("/openapi.json").json()["paths"]
    return [(method, path) for path in paths for method in paths[path] if path not in PUBLIC_PATHS]


def find_authorized_routes(api, headers):
    def get_status_code(method, path):
        return api.request(method, re.sub(r"{\w+}", "x", path), headers=headers).status_code

    return {route for route in list_protected_routes(api) if get_status_code(*route) not in (401, 403)}


@pytest.fixture
def create_headers(api):
    def create_token_headers(scope, tenant=None):
        response = api.post("/v1/tokens", json={"name": scope, "scope": scope, "tenant": tenant})
        return build_auth_headers(response.json()["token"])

    return create_token_headers


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic YTpi"])
def test_every_route_needs_a_token(api, header):
    assert len(list_protected_routes(api)) > 10
    assert find_authorized_routes(api, {"Authorization": header}) == set()
    assert api.get("/healthz", headers={"Authorization": header}).status_code == 200


@pytest.mark.slow
def test_an_ingest_token_can_only_send_events_and_read_budget_state_and_probes(api, create_headers):
    assert ("post", "/v1/events") in find_authorized_routes(api, producer := create_headers("ingest"))
    readable_routes = {("post", "/v1/budgets/state"), ("get", "/v1/probes/{event_id}"), ("get", "/v1/tokens/current")}
    assert find_authorized_routes(api, producer) == INGEST_ROUTES | readable_routes


@pytest.mark.slow
def test_a_read_token_cannot_send_or_administer(api, create_headers):
    allowed = find_authorized_routes(api, create_headers("read"))
    assert ("get", "/v1/usage") in allowed
    assert not allowed & INGEST_ROUTES
    assert not [
        path for _, path in allowed if re.search("tokens(?!/current)|dead-letters|verify|apply|reprice$|resume", path)
    ]


def test_a_tenant_token_reads_only_its_tenant_regardless_of_filters(api, db, create_headers):
    store_usage_events(
        db,
        [
            make_usage_event(tenant="acme", trace_id="shared"),
            make_usage_event(tenant="zeta", trace_id="shared", tags={"secret": "1"}),
        ],
    )
    store_usage_events(db, [make_usage_event(tenant="zeta", trace_id="zeta-only")])
    api.headers.update(create_headers("read", "acme"))
    assert [row["tenant"] for row in api.get("/v1/usage?group_by=tenant").json()["rows"]] == ["acme"]
    assert api.get("/v1/usage?tenant=zeta").json()["total"]["calls"] == 0
    assert api.get("/v1/usage?group_by=secret").status_code == 400
    assert [event["tenant"] for event in api.get("/v1/events").json()["events"]] == ["acme"]
    assert api.get("/v1/traces/shared").json()["total"]["calls"] == 1
    assert api.get("/v1/traces/zeta-only").status_code == 404
    assert api.get("/v1/status").status_code == 403


def test_a_revoked_token_stops_working_and_no_secret_is_stored(api, db, create_headers):
    reader = create_headers("read")
    assert reader["Authorization"].split()[1] not in str(db.query_rows("SELECT * FROM api_tokens"))
    assert api.post("/v1/tokens", json={"name": "read", "scope": "admin"}).status_code == 400
    assert api.get("/v1/usage", headers=reader).status_code == 200
    assert api.delete("/v1/tokens/read").status_code == 200
    assert api.get("/v1/usage", headers=reader).status_code == 401


def test_free_form_sql_is_not_served_over_tcp_even_to_an_admin(api):
    assert api.post("/v1/sql", json={"sql": "SELECT 1"}).status_code == 404


def test_a_hung_clickhouse_blocks_one_producer_and_authenticates_no_reader(services, db, monkeypatch):
    producer, reader = (services.tokens.create_token(scope, scope, None, "test") for scope in ("ingest", "read"))
    query_started, timed_out = threading.Event(), threading.Event()

    def block_query(*_):
        query_started.set()
        timed_out.wait(60)
        raise OperationalError("timed out")

    monkeypatch.setattr(tokens, "_CACHE_TTL_S", 0)
    monkeypatch.setattr(db, "query_rows", block_query)
    with ThreadPoolExecutor(1) as pool:
        blocked_call = pool.submit(services.tokens.authenticate_secret, producer)
        query_started.wait(60)
        assert services.tokens.authenticate_secret(producer).scope == "ingest"
        assert not blocked_call.done()
        timed_out.set()
        assert blocked_call.result().scope == "ingest"
    with pytest.raises(OperationalError):
        services.tokens.authenticate_secret(reader)


def test_a_lone_surrogate_in_a_request_is_escaped_in_the_error_response(api):
    body = b'{"rules": "[[rule", "file": "\\ud83d"}'
    response = api.post("/v1/alerts/backtest", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, response.json()["detail"][0]) == (400, "\ud83d")
