import re

import pytest
from jsonschema import Draft202012Validator

from tests.contract.normalization import normalize_response
from tests.contract.scenario import EMPTY_LEDGER_CASES, POPULATED_LEDGER_CASES
from tests.contract.snapshot import assert_no_stale_snapshots, assert_snapshot

CASES = [*EMPTY_LEDGER_CASES, *POPULATED_LEDGER_CASES]
# JSON Schema and OTLP define these responses. None stands for a request that matches no route.
EXTERNALLY_DEFINED_PATHS = ("/v1/events/schema", "/v1/traces", "/v1/logs", "/v1/metrics", None)


def assert_response(session, case, rates_case_id):
    response = session.responses[case.id]
    if isinstance(response, Exception):
        raise response
    actual = normalize_response(response, session.get_json(rates_case_id)["revisions"][0]["card"])
    if case.sort_body:
        case.sort_body(actual["body"])
    assert_snapshot(case.id, actual)


@pytest.mark.parametrize("case", EMPTY_LEDGER_CASES, ids=lambda case: case.id)
def test_empty_ledger(empty_session, case):
    assert_response(empty_session, case, "rates.empty_list")


@pytest.mark.parametrize("case", POPULATED_LEDGER_CASES, ids=lambda case: case.id)
def test_populated_ledger(populated_session, case):
    assert_response(populated_session, case, "rates.list")


def find_route(paths, request):
    """Return the method and the path template. A literal path takes precedence over a template that also matches."""
    method, encoded_path = request.method.lower(), request.url.raw_path.decode().partition("?")[0]
    matches = [
        path
        for path, operations in paths.items()
        if method in operations and re.fullmatch(re.sub(r"{\w+}", "[^/]+", path), encoded_path)
    ]
    return method, min(matches, key=lambda path: path.count("{"), default=None)


@pytest.fixture
def document(populated_session):
    """The owner's OpenAPI document, which lists every route except the dashboard's."""
    return populated_session.owner_client.get("/openapi.json").raise_for_status().json()


@pytest.fixture
def responses(empty_session, populated_session):
    sessions = empty_session.responses | populated_session.responses
    return {case.id: sessions[case.id] for case in CASES}


def test_every_route_has_a_successful_case(document, responses):
    paths = document["paths"]
    routes = {(method, path) for path, operations in paths.items() for method in operations}
    assert ("get", "/v1/usage") in routes
    tested = {find_route(paths, response.request) for response in responses.values() if response.is_success}
    assert sorted(routes - tested) == []


def test_every_json_response_matches_its_declared_model(document, responses):
    problems, validated_count = [], 0
    for case_id, response in responses.items():
        method, path = find_route(document["paths"], response.request)
        if response.headers.get("content-type") != "application/json" or path in EXTERNALLY_DEFINED_PATHS:
            continue
        if case_id == "operations.sql_over_tcp":  # only the owner's app has this route
            continue
        declared = document["paths"][path][method]["responses"]
        status = str(response.status_code)
        schema = (declared.get(status) or declared.get("default", {})).get("content", {}).get("application/json")
        if not schema or "#/components/" not in str(schema):
            problems.append(f"{case_id}: status {status} has no model")
            continue
        validator = Draft202012Validator(schema["schema"] | {"components": document["components"]})
        problems += [f"{case_id}: {error.message[:200]}" for error in validator.iter_errors(response.json())]
        validated_count += 1
    assert problems == []
    assert validated_count > 100


def test_case_ids_are_unique():
    assert len({case.id for case in CASES}) == len(CASES)


@pytest.mark.parametrize("area", sorted({case.id.split(".")[0] for case in CASES}))
def test_no_stale_snapshots(area):
    assert_no_stale_snapshots(area, [case.id.split(".")[1] for case in CASES if case.id.startswith(f"{area}.")])
