"""The attribute names and value types are those that Claude Code 2.1.361 and Codex 0.182.0 export."""

from datetime import timedelta
from decimal import Decimal

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from tests.console.otlp.spans import (
    build_export_request,
    build_log_request,
    build_span_event,
    convert_request,
    encode_request,
    merge_requests,
    quote_events,
)
from tests.support.console import build_auth_headers
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, query_ledger_totals, store_usage_events
from tokenbook_console.otlp.wire import JSON, PROTOBUF

END_TIME = DEFAULT_TIMESTAMP + timedelta(seconds=2)
TIMESTAMP = {"event.timestamp": END_TIME.isoformat(timespec="milliseconds").replace("+00:00", "Z")}
REQUEST_ID = "req_011Cabcdefghijklmnop"
CLAUDE_CALL = {
    "user.id": "installation",
    "user.email": "ada@example.com",
    "session.id": "session-1",
    "anthropic.provider": "firstParty",
    "model": "claude-sonnet-4-5",
    "request_id": REQUEST_ID,
    "speed": "normal",
    "duration_ms": 2000,
}
CLAUDE_COUNTS = {"input_tokens": 100, "output_tokens": 50, "cache_read_tokens": 3000, "cache_creation_tokens": 2000}
CLAUDE_LIFETIMES = {"cache_creation_5m_tokens": 500, "cache_creation_1h_tokens": 1500}
CLAUDE_COST = Decimal("0.012825")
CLAUDE_USAGE = CLAUDE_COUNTS | CLAUDE_LIFETIMES | {"cost_usd": float(CLAUDE_COST), "cost_usd_micros": 12825}
CODEX_CALL = {"conversation.id": "thread-1", "auth_mode": "ApiKey", "model": "gpt-5.2", "user.account_id": "account-1"}
CODEX_FRAME = {"event.name": "codex.sse_event", "event.kind": "response.completed"}
CODEX_USAGE = CODEX_FRAME | {
    "input_token_count": "5000",
    "output_token_count": "200",
    "cached_token_count": 3000,
    "cache_write_token_count": 0,
    "reasoning_token_count": 150,
    "tool_token_count": "5200",
}
CODEX_COST = Decimal("0.006825")


def build_claude_request(attributes=CLAUDE_USAGE, name="api_request", **options):
    attributes = CLAUDE_CALL | TIMESTAMP | {"event.name": name, "event.sequence": 8} | attributes
    body = {"stringValue": f"claude_code.{name}"}
    return build_log_request(attributes, scope="com.anthropic.claude_code.events", body=body, **options)


def build_codex_request(attributes=CODEX_USAGE, **resource):
    resource = {"service.name": "codex_exec", "env": "prod"} | resource
    fields = {"timeUnixNano": "0", "body": None, "traceId": "", "eventName": "event session_telemetry.rs:1214"}
    return build_log_request(
        CODEX_CALL | TIMESTAMP | attributes, scope="codex_otel.log_only", resource=resource, **fields
    )


def post_request(api, request, media_type=JSON):
    path = "/v1/logs" if "resourceLogs" in request else "/v1/traces"
    response = api.post(path, content=encode_request(request, media_type), headers={"Content-Type": media_type})
    assert (response.status_code, response.headers["content-type"]) == (200, media_type)
    return response


def test_a_call_of_a_claude_code_subagent_has_its_agent():
    [event] = convert_request(build_claude_request(CLAUDE_USAGE | {"agent.name": "Explore"}))
    assert event.tags["agent"] == "Explore"


def test_a_claude_code_call_has_its_user_session_and_exact_price():
    [event] = convert_request(build_claude_request(resource={"service.name": "claude-code", "tokenbook.tenant": "it"}))
    assert (event.user_id, event.tags["session_id"], event.tenant) == ("ada@example.com", "session-1", "it")
    assert (event.provider, event.request_id, event.billed_input_tokens) == ("anthropic", REQUEST_ID, 5100)
    assert (event.ts, event.latency_ms, len(event.from_span)) == (DEFAULT_TIMESTAMP, 2000, 16)
    assert quote_events([event]) == (CLAUDE_COST, set())


@pytest.mark.parametrize(
    ("attributes", "expected_flag"),
    [
        pytest.param(CLAUDE_USAGE | {"cost_usd": 0.032825}, "context_fallback", id="two searches"),
        pytest.param(CLAUDE_COUNTS | {"cost_usd": 0.012825}, "context_fallback", id="no lifetimes"),
        pytest.param(CLAUDE_COUNTS | CLAUDE_LIFETIMES, "context_fallback", id="no cost"),
        pytest.param(CLAUDE_USAGE | {"anthropic.custom_base_url": True}, "context_fallback", id="unknown biller"),
        pytest.param(CLAUDE_USAGE | {"anthropic.provider": "vertex"}, "context_fallback", id="unknown region"),
        pytest.param(CLAUDE_USAGE | {"anthropic.provider": "future"}, "unconfirmed_rate", id="unknown platform"),
        pytest.param(CLAUDE_USAGE | {"advisor_tokens": 7}, "unknown_field", id="unknown count"),
    ],
)
def test_a_claude_code_price_is_flagged_without_evidence(attributes, expected_flag):
    assert expected_flag in quote_events(convert_request(build_claude_request(attributes)))[1]


@pytest.mark.parametrize("cost", [{"cost_usd": "0.01395"}, {"cost_usd_micros": 13950}])
def test_a_claude_code_call_needs_no_scope_and_its_cost_confirms_one_hour_writes(cost):
    request = build_log_request(CLAUDE_CALL | TIMESTAMP | CLAUDE_COUNTS | cost | {"event.name": "api_request"})
    assert quote_events(convert_request(request)) == (Decimal("0.01395"), set())


def test_a_failed_claude_code_span_may_have_its_result_as_text():
    assert build_span_event(CLAUDE_CALL | {"success": "false"}, name="claude_code.llm_request").status == "error"


def test_a_declared_provider_confirms_a_custom_base_url():
    attributes = CLAUDE_USAGE | {"anthropic.custom_base_url": True}
    request = build_claude_request(attributes, resource={"tokenbook.provider": "anthropic"})
    assert quote_events(convert_request(request)) == (CLAUDE_COST, set())


def test_a_codex_call_has_its_user_session_and_counts():
    [event] = convert_request(build_codex_request(CODEX_USAGE | {"model_reasoning_effort": "high"}))
    assert (event.user_id, event.tags["session_id"], event.environment) == ("account-1", "thread-1", "prod")
    assert (event.billed_reasoning_tokens, event.effort, event.price_context) == (150, "high", "hosted_tools=unknown")
    events = convert_request(build_codex_request(**{"tokenbook.no_hosted_tools": "true"}))
    assert quote_events(events) == (CODEX_COST, set())


def test_a_codex_call_without_an_output_count_is_partial():
    [event] = convert_request(build_codex_request(CODEX_FRAME | {"input_token_count": "5000"}))
    assert (event.usage_state, event.usage_flag) == ("partial", "output_not_reported")


@pytest.mark.parametrize(
    ("request_body", "provider"),
    [
        (build_codex_request(CODEX_USAGE | {"auth_mode": "Chatgpt"}), "openai-subscription"),
        (build_claude_request(resource={"tokenbook.provider": "anthropic-subscription"}), "anthropic-subscription"),
    ],
)
def test_subscription_usage_is_not_api_spend(request_body, provider):
    [event] = convert_request(request_body)
    assert (event.provider, event.usage_state) == (provider, "complete")
    assert quote_events([event]) == (None, {"unknown_provider"})


@pytest.mark.parametrize(
    ("request_body", "http_status"),
    [
        (build_claude_request({"error": "my secret", "status_code": 529}, "api_error"), 529),
        (build_claude_request({"error": "my secret", "status_code": "undefined"}, "api_error"), None),
        (build_codex_request({"event.name": "codex.api_request", "http.response.status_code": 429}), 429),
        (build_codex_request({"event.name": "codex.websocket_request", "error.message": "my secret"}), None),
        (build_codex_request(CODEX_FRAME | {"error.message": "my secret"}), None),
    ],
)
def test_an_error_is_an_event_without_its_message(request_body, http_status):
    [event] = convert_request(request_body)
    assert (event.status, event.http_status, event.usage_state) == ("error", http_status, "missing")
    assert "secret" not in event.model_dump_json()


@pytest.mark.parametrize(
    "request_body",
    [
        build_claude_request({"prompt": "my secret"}, "user_prompt"),
        build_claude_request({"status_code": 500}, "api_retries_exhausted"),
        build_claude_request(resource={"tokenbook.metered": "true"}),
        build_codex_request(CODEX_FRAME | {"duration_ms": "0"}),
        build_codex_request(CODEX_FRAME | {"event.kind": "response.failed", "error.message": "x", "duration_ms": "0"}),
        build_codex_request({"event.name": "codex.api_request", "http.response.status_code": 200}),
        build_codex_request({"event.name": "codex.api_request", "endpoint": "/models", "error.message": "x"}),
        build_log_request({"event.name": "api_request", "input_tokens": 5}, scope="another.service"),
    ],
)
def test_other_records_are_ignored(request_body):
    assert convert_request(request_body) == []


def test_resends_count_once_and_calls_that_share_a_request_id_all_count(api, drain_topic, db):
    second_call = build_claude_request(CLAUDE_USAGE | {"event.sequence": 9})
    request = merge_requests(build_claude_request(), second_call, build_codex_request())
    for media_type in (JSON, PROTOBUF):
        post_request(api, request, media_type)
    assert len(drain_topic()) == 6
    assert query_ledger_totals(db) == (3, 2 * CLAUDE_COST + CODEX_COST)


def test_a_call_that_is_logged_traced_and_tapped_counts_once(api, drain_topic, db):
    span_attributes = CLAUDE_CALL | CLAUDE_COUNTS | {"cost_usd": float(CLAUDE_COST)}
    # The span starts before the request is built, and the log event's duration starts when it is sent.
    options = {"name": "claude_code.llm_request", "start_time": DEFAULT_TIMESTAMP - timedelta(milliseconds=1)}
    span = build_export_request(span_attributes, scope="com.anthropic.claude_code.tracing", **options)
    post_request(api, build_claude_request())
    post_request(api, span)
    drain_topic()
    assert query_ledger_totals(db) == (1, CLAUDE_COST)

    counts = {"billed_input_tokens": 5100, "billed_cache_read_tokens": 3000, "billed_cache_write_tokens": 2000}
    units = {"cache_write_1h_tokens": 1500, "web_searches": 1}
    call = {"provider": "anthropic", "model": "claude-sonnet-4-5", "request_id": REQUEST_ID, "billed_units": units}
    store_usage_events(db, [make_usage_event(**call, **counts, billed_output_tokens=50)])
    assert query_ledger_totals(db) == (1, CLAUDE_COST + Decimal("0.01"))


def test_a_span_of_codex_does_not_repeat_its_log_event():
    attributes = {"gen_ai.usage.input_tokens": 5000, "gen_ai.usage.output_tokens": 200}
    assert build_span_event(attributes, scope="codex_exec", name="handle_responses") is None


def test_an_invalid_log_record_is_reported(api):
    request = merge_requests(build_claude_request(CLAUDE_USAGE | {"event.timestamp": "soon"}), build_codex_request())
    result = ExportLogsServiceResponse.FromString(post_request(api, request, PROTOBUF).content).partial_success
    assert (result.rejected_log_records, ": ts: " in result.error_message) == (1, True)


@pytest.mark.parametrize(("media_type", "expected_body"), [(JSON, b"{}"), (PROTOBUF, b"")])
def test_metrics_are_accepted_from_an_ingest_token_and_dropped(api, services, media_type, expected_body):
    for scope, expected_status in (("read", 403), ("ingest", 200)):
        headers = build_auth_headers(services.tokens.create_token(scope, scope, None, "test")) | {
            "Content-Type": media_type
        }
        assert api.post("/v1/logs", content=b"", headers=headers).status_code == expected_status
        response = api.post("/v1/metrics", content=b"any bytes", headers=headers)
        assert response.status_code == expected_status
    assert response.content == expected_body
