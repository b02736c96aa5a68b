"""Each real emitter's spans must cost the same as the tap's events for the same reply, or have a flagged price."""

from dataclasses import replace

import pytest

from tests.console.otlp.emitters.harness import collect_spans, group_events
from tests.console.otlp.emitters.replies import REPLIES
from tests.console.otlp.spans import quote_events, store_requests
from tokenbook_console.otlp.requests import encode_spans

pytestmark = pytest.mark.slow

CHAT_FRAMES = REPLIES["chat stream"].body
LITELLM_REPLIES = REPLIES | {
    "chat sync": REPLIES["chat"],
    "messages native": REPLIES["hour cache"],
    "cache miss": REPLIES["chat"],
    "cache hit": REPLIES["chat"],
    "stream without usage": replace(REPLIES["chat stream"], body=[*CHAT_FRAMES[:2], "[DONE]"]),
}
AI_SDK_REPLIES = {name: reply for name, reply in REPLIES.items() if reply.provider != "google"} | {
    "aborted": replace(REPLIES["chat stream"], body=CHAT_FRAMES[:1])
}


def parse_names(text):
    return {name.strip() for name in text.split(",")}


def assert_prices(groups, emitter, replies, *, equal_but_flagged, different):
    """The cases in neither list have exactly the tap's cost and flags."""
    actual, expected = {}, {}
    for name, reply in replies.items():
        cost, flags = quote_events(groups[emitter, name])
        tap_cost, tap_flags = quote_events(reply.replay_through_tap())
        is_flagged = "context_fallback" in flags
        actual[name] = cost == tap_cost, is_flagged or flags == tap_flags, is_flagged
        expected[name] = (
            name not in parse_names(different),
            True,
            name in parse_names(f"{equal_but_flagged},{different}"),
        )
    assert actual == expected


@pytest.fixture(scope="module")
def litellm_groups():
    return group_events(collect_spans("litellm_app.py", LITELLM_REPLIES), "service")


@pytest.fixture(scope="module")
def pydantic_ai_spans():
    return collect_spans("pydantic_ai_app.py", REPLIES)


@pytest.fixture(scope="module")
def ai_sdk_spans():
    return collect_spans("ai_sdk_spans.js", AI_SDK_REPLIES)


@pytest.fixture(scope="module")
def ai_sdk_groups(ai_sdk_spans):
    return group_events(ai_sdk_spans, "feature")


def omit_cases(replies, *omitted_names):
    return {name: reply for name, reply in replies.items() if name not in omitted_names}


def test_litellm_default_prices(litellm_groups):
    assert_prices(
        litellm_groups,
        "litellm",
        omit_cases(LITELLM_REPLIES, "cache hit"),
        equal_but_flagged="responses, responses flex tier, code execution, gemini audio",
        different="responses search, file search, stream without usage",
    )


def test_litellm_v2_prices(litellm_groups):
    assert_prices(
        litellm_groups,
        "litellm_v2",
        omit_cases(LITELLM_REPLIES, "cache hit", "chat sync"),  # it has no span for a synchronous call
        equal_but_flagged="responses, code execution, gemini audio",
        different="""priority tier, audio, responses flex tier, responses search, file search, hour cache,
            hour cache stream, messages native, messages search, fast speed, us inference, advisor, gemini search,
            openrouter, stream without usage""",
    )


@pytest.mark.parametrize("emitter", ["litellm", "litellm_v2"])
def test_litellm_labels_ids_and_cache_hit(litellm_groups, emitter):
    [event] = litellm_groups[emitter, "responses"]
    assert (event.tenant, event.tags["team"], event.tags["key"]) == ("acme", "acme", "checkout")
    assert (event.operation, event.response_id) == ("responses", REPLIES["responses"].body["id"])
    [hit] = litellm_groups[emitter, "cache hit"]
    assert (quote_events([hit]), hit.response_id) == ((0, set()), None)
    [rejected] = litellm_groups[emitter, "rejected"]
    assert (rejected.status, rejected.http_status) == ("error", 400)


def test_pydantic_ai_prices(pydantic_ai_spans):
    assert_prices(
        group_events(pydantic_ai_spans, "service"),
        None,
        REPLIES,
        equal_but_flagged="""messages, messages stream, hour cache, hour cache stream, messages search, code execution,
            advisor, compaction, gemini search""",
        different="priority tier, responses flex tier, file search, fast speed, us inference, openrouter",
    )


def test_pydantic_ai_prices_of_claude_are_exact_with_a_declared_region(pydantic_ai_spans):
    spans = [span._replace(resource={"tokenbook.region": "global"}) for span in pydantic_ai_spans]
    names = ("messages", "messages stream", "hour cache", "hour cache stream", "messages search")
    replies = {name: REPLIES[name] for name in names}
    assert_prices(group_events(spans, "service"), None, replies, equal_but_flagged="", different="")


def test_a_span_of_anthropics_sdk_is_flagged_without_its_pydantic_ai_parent(pydantic_ai_spans):
    groups = group_events([span for span in pydantic_ai_spans if span.scope != "pydantic-ai"], "service")
    events = groups[None, None]
    assert len(events) == sum(reply.provider == "anthropic" for reply in REPLIES.values())
    assert all("context_fallback" in quote_events([event])[1] for event in events)
    assert sum(event.billed_units.get("cache_write_1h_tokens") == 15_000 for event in events) == 2


def test_ai_sdk_default_prices(ai_sdk_groups):
    assert_prices(
        ai_sdk_groups,
        "default",
        omit_cases(AI_SDK_REPLIES, "aborted"),
        equal_but_flagged="chat, chat stream, responses, messages, messages stream, code execution, compaction",
        different="""priority tier, audio, responses flex tier, responses search, file search, hour cache,
            hour cache stream, messages search, fast speed, us inference, advisor, openrouter""",
    )


def test_ai_sdk_prices_with_provider_metadata(ai_sdk_groups):
    assert_prices(
        ai_sdk_groups,
        "metadata",
        omit_cases(AI_SDK_REPLIES, "aborted"),
        equal_but_flagged="chat, chat stream, code execution",
        different="priority tier, audio, responses search, file search, openrouter",
    )


def test_ai_sdk_labels_and_statuses(ai_sdk_groups):
    assert {event.tenant for events in ai_sdk_groups.values() for event in events} == {"acme"}
    expected = {
        "chat stream": ("ok", "complete"),
        "embeddings": ("ok", "complete"),
        "aborted": ("cancelled", "missing"),
        "rejected": ("error", "missing"),
    }
    for name, state in expected.items():
        assert [(event.status, event.usage_state) for event in ai_sdk_groups["default", name]] == [state]


@pytest.mark.parametrize("emitter", ["pydantic_ai", "ai_sdk"])
def test_calls_get_the_labels_of_agents_and_tools_that_arrive_in_other_requests(db, request, emitter):
    spans = request.getfixturevalue(f"{emitter}_spans")
    [trace_id] = {span.trace_id for span in spans if span.attributes.get("gen_ai.agent.name") == "triage"}
    store_requests(db, [encode_spans([span]) for span in spans if span.trace_id == trace_id])
    sql = "SELECT DISTINCT call_path, agent, tool, session_id, user_id, feature FROM usage_events ORDER BY call_path"
    outer_feature, inner_feature = ("triage", "reader") if emitter == "ai_sdk" else ("", "")
    assert [tuple(row.values()) for row in db.query_rows(sql)] == [
        ("triage", "triage", "", "conversation-1", "nested agents", outer_feature),
        ("triage/tool:search/reader", "reader", "search", "conversation-1", "nested agents", inner_feature),
    ]
