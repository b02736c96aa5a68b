from collections import Counter
from decimal import Decimal

import pytest

from tokenbook.testing import capture
from tokenbook_console.demo import traffic
from tokenbook_console.demo.answer_specs import generate_answer_specs
from tokenbook_console.demo.provider import FakeProvider
from tokenbook_console.local.ports import find_free_port
from tokenbook_schemas.limits import TOKEN_COUNTERS

ANSWER_COUNT = 48


def run_traffic():
    with FakeProvider() as provider, capture() as events:
        traffic.send_traffic(provider.url, answer_count=ANSWER_COUNT, seed=7)
        return provider.ledger, events


def count_entries(ledger):
    return Counter(
        (entry.tenant, entry.feature, entry.step, entry.status, entry.http_status, entry.tokens) for entry in ledger
    )


@pytest.fixture(scope="module")
def traffic_result():
    return run_traffic()


def test_events_match_the_providers_ledger_request_by_request(traffic_result):
    ledger, events = traffic_result
    calls = [event for event in events if event.category != "vector_search"]
    assert Counter(event.request_id for event in calls) == Counter(entry.request_id for entry in ledger)
    events_by_request_id = {event.request_id: event for event in calls}
    for entry in ledger:
        event, reported = events_by_request_id[entry.request_id], entry.reported_tokens
        for name in ("provider", "model", "tenant", "feature", "step", "status", "http_status"):
            assert getattr(event, name) == getattr(entry, name), (name, entry)
        assert event.usage_state == ("complete" if entry.usage_sent else "partial" if reported else "missing"), entry
        counters = [getattr(event, name) for name in TOKEN_COUNTERS]
        if reported:
            expected = [reported.input, reported.cache_read, reported.cache_write, reported.output, reported.reasoning]
            assert [count or 0 for count in counters] == expected, entry
        else:
            assert counters == [None] * 5, entry


def test_each_answer_is_one_trace_of_four_steps(traffic_result):
    _, events = traffic_result
    for answer in generate_answer_specs(ANSWER_COUNT, 7):
        trace = [event for event in events if event.trace_id == answer.trace_id]
        assert [event.step for event in trace if event.attempt == 1] == ["embed", "search", "rerank", "generate"]
        assert {(event.user_id, event.prompt_version) for event in trace} == {(answer.user_id, answer.prompt_version)}
        assert trace[1].reported_cost_usd == Decimal(traffic.SEARCH_COST_USD)


def test_the_traffic_has_cache_hits_errors_retries_and_cancellations(traffic_result):
    ledger, events = traffic_result
    assert {entry.provider for entry in ledger if entry.tokens.cache_read} == {"openai", "anthropic"}
    assert {entry.http_status for entry in ledger} == {200, 400, 429, 500}
    assert len({entry.model for entry in ledger if entry.status == "cancelled"}) == 3
    assert {event.status for event in events if event.attempt == 3} == {"ok", "error"}


def test_the_bill_is_deterministic_and_ignores_proxy_and_key_variables(traffic_result, monkeypatch):
    unreachable_url = f"http://127.0.0.1:{find_free_port()}"
    for name in ("HTTP_PROXY", "ALL_PROXY", "http_proxy", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.setenv(name, unreachable_url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "invalid\nheader value")
    assert count_entries(run_traffic()[0]) == count_entries(traffic_result[0])
