"""Every route of the app against every kind of token. A new route fails here until it is listed."""

import re

import pytest
from fastapi.routing import iter_route_contexts

from tests.console.dashboard.sample_ledger import SCRIPT_MARKUP
from tests.support.console import build_auth_headers
from tokenbook_console.dashboard.rendering import PageRoute

ROUTES = {
    "public": "GET /healthz /openapi.json /docs /static/{name} /v1/events/schema",
    "ingest": "POST /v1/events /v1/traces /v1/logs /v1/metrics",
    "tenant ingest": "POST /v1/budgets/state",
    "any": "GET /v1/tokens/current",
    "probe": "GET /v1/probes/{event_id}",
    "tenant": """GET / /session /explore /explore.csv /filter-values /calls /calls/{event_id} /trace /rag /alerts
        /v1/usage /v1/events /v1/traces/{trace_id} /v1/export /v1/budgets /v1/rates/explain/{event_id}
        /runs /runs.csv /runs/findings /runs/findings.csv /calls.csv /budgets.csv
        /v1/runs /v1/runs/findings /budgets /v1/budgets/definitions
        /v1/rag /v1/rag/segments /v1/rag/answers /v1/rag/advice /v1/rag/calibration""",
    "read": """GET /reconciliation /months /months/{month} /months/{month}/statement.csv /rates /pipeline
        /audit /rates/cards/{card}.toml /rates/revisions/{revision}
        /metrics /v1/alerts /v1/alerts/history /v1/status /v1/status/topic /v1/rag/settings /v1/budgets/history
        /v1/rates /v1/rates/impact /v1/rates/cards/{card} /v1/rates/cards/{card}/tariff
        /reconciliation/bills/{bill} /v1/bills/history /audit.csv /rates.csv /months.csv
        /reconciliation/bills.csv /reconciliation/history.csv /reconciliation/{table}.csv
        /v1/reconciliation /v1/bills /v1/statements /v1/statements/{month};
        POST /v1/alerts/backtest /v1/rates/diff /v1/rates/what-if /v1/rates/reprice/preview;
        GET /v1/corrections /v1/alerts/silences /v1/alerts/silences/history""",
    "admin": """GET /v1/tokens /v1/dead-letters /v1/dead-letters/{letter_id} /v1/verify /budgets/edit;
        POST /reconciliation /v1/reconciliation /v1/bills/pull /v1/statements/{month} /v1/tokens /v1/alerts/test
        /v1/rates/apply /v1/rates/reprice /v1/rates/resume /v1/dead-letters/replay /v1/dead-letters/discard /v1/verify
        /months/{month} /v1/rates/update/preview /v1/rates/update /budgets;
        GET /rates/price /rates/reprice; POST /rates/price /rates/reprice /rates/revisions/{revision};
        POST /reconciliation/bills/{bill} /v1/bills/{bill}/restore;
        POST /v1/corrections/retag/preview /v1/corrections/retag /v1/corrections/erase/preview /v1/corrections/erase
        /v1/corrections/resume;
        GET /tokens /tokens/{name} /pipeline/dead-letters /pipeline/dead-letters/{letter_id};
        POST /tokens /tokens/{name} /pipeline/dead-letters /pipeline/dead-letters/{letter_id};
        GET /alerts/silence /alerts/acknowledge /alerts/silence/end;
        POST /alerts/silence /alerts/acknowledge /alerts/silence/end
        /v1/alerts/silences /v1/alerts/acknowledgements /v1/alerts/silences/{silence_id}/end;
        PUT /v1/rag/settings /v1/dead-letters/{letter_id} /v1/budgets;
        DELETE /v1/tokens/{name} /v1/bills/{bill} /v1/budgets/{name}""",
}


def get_expected_routes(*kinds):
    groups = [group.split() for kind in kinds for group in ROUTES[kind].split(";")]
    return {(method, path) for method, *paths in groups for path in paths}


def get_routes(api):
    return {
        (method, context.path_format): context.original_route
        for context in iter_route_contexts(api.app.routes)
        for method in context.methods - {"HEAD"}
    }


def find_authorized_routes(api, headers):
    def is_authorized(method, path):
        return api.request(method, re.sub(r"{\w+}", "x", path), headers=headers).status_code not in (401, 403)

    return {route for route in get_routes(api) if is_authorized(*route)}


def test_every_route_is_listed(api):
    assert set(get_routes(api)) == get_expected_routes(*ROUTES)


@pytest.mark.parametrize(
    ("scope", "tenant", "kinds"),
    [
        (None, None, []),
        ("ingest", None, ["any", "ingest", "tenant ingest", "probe"]),
        ("ingest", "acme", ["any", "tenant ingest"]),
        ("read", "acme", ["any", "tenant"]),
        ("read", None, ["any", "tenant", "read", "probe"]),
    ],
)
def test_a_token_is_authorized_for_exactly_its_routes(api, services, scope, tenant, kinds):
    token = services.tokens.create_token("client", scope, tenant, "test") if scope else "wrong"
    assert find_authorized_routes(api, build_auth_headers(token)) == get_expected_routes("public", *kinds)


def test_the_openapi_document_declares_each_routes_scope_and_token_errors(api):
    scopes = {"public": None, "any": "ingest", "ingest": "ingest", "tenant ingest": "ingest", "admin": "admin"}
    scopes |= dict.fromkeys(("probe", "tenant", "read"), "read")
    expected_scopes = {route: scope for kind, scope in scopes.items() for route in get_expected_routes(kind)}
    for path, methods in api.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            scope = expected_scopes[method.upper(), path]
            assert operation.get("security") == (scope and [{"HTTPBearer": [scope]}]), path
            assert operation["responses"].keys() & {"401", "403"} == ({"401", "403"} if scope else set()), path


def test_operation_ids_are_unique_function_names(api):
    routes = get_routes(api)
    operation_ids = {
        (method.upper(), path): operation["operationId"]
        for path, methods in api.get("/openapi.json").json()["paths"].items()
        for method, operation in methods.items()
    }
    assert operation_ids == {key: routes[key].endpoint.__name__ for key in operation_ids}
    assert len(set(operation_ids.values())) == len(operation_ids)


def test_without_a_token_every_page_is_the_same_empty_shell(api):
    del api.headers["authorization"]
    pages = {key for key, route in get_routes(api).items() if isinstance(route, PageRoute) and key[0] == "GET"}
    assert find_authorized_routes(api, {}) == get_expected_routes("public") | pages
    (shell,) = {api.get(re.sub(r"{\w+}", "x", path)).text for _, path in pages}
    assert "Sign in" in shell


@pytest.mark.slow
def test_no_route_exposes_another_tenants_data_to_a_tenant_token(api, services, sample_ledger):
    """The other tenant has markup in every label, and a call of eight million tokens in a shared trace."""
    other_tenant_data = re.compile(r"alert\([12]\)|DROP TABLE|8,?000,?000|8\.0M|(?<!:)20\.00")
    reader = build_auth_headers(services.tokens.create_token("acme-reader", "read", "acme", "test"))
    shown_to_admin = {"/", "/explore", "/explore.csv", "/calls", "/trace", "/rag", "/alerts", "/v1/export"}
    shown_to_admin |= {"/runs", "/runs.csv", "/v1/runs", "/calls.csv"}
    for _, path in get_expected_routes("tenant"):
        url = path.format(event_id=sample_ledger.call.event_id, trace_id="%2E%2E")
        params = {"id": ".."} if path == "/trace" else {}
        response = api.get(url, params=params, headers=reader)
        assert response.status_code == (404 if "{event_id}" in path else 200), path
        assert not other_tenant_data.search(response.text), path
        if path in shown_to_admin:
            assert other_tenant_data.search(api.get(url, params=params).text), path
    filtered = api.get("/explore.csv", params={"tenant": SCRIPT_MARKUP}, headers=reader)
    assert len(filtered.text.splitlines()) == 1


def test_only_an_admin_sees_dead_letters_and_the_upload_form(api, services, sample_ledger):
    reader = build_auth_headers(services.tokens.create_token("finance", "read", None, "test"))
    for path, expected_text in [("/pipeline", "alert(1)"), ("/reconciliation", 'type="file"')]:
        assert expected_text in api.get(path).text
        assert expected_text not in api.get(path, headers=reader).raise_for_status().text
