"""An excerpt must give the same events as the complete response, and hold none of its text."""

import json

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from tests.producers.dialects.test_recordings import iter_recordings
from tests.producers.tap.mock_responses import CHAT, CHAT_USAGE
from tokenbook.dialects import routes
from tokenbook.dialects.base import ResponseState
from tokenbook.dialects.call_events import build_call_events
from tokenbook.dialects.documents import parse_complete_body
from tokenbook.dialects.excerpts import build_excerpt_events, extract_excerpt, supports_excerpts
from tokenbook.dialects.providers import openai

REQUEST_BODY = b'{"messages":[{"role":"user","content":"Name three rivers."}]}'


def assert_same_events(body, excerpt, provider):
    fields = {"event_id": "1", "provider": provider, "model": "requested", "status": "ok", "http_status": 200}
    state = ResponseState(provider, {})
    parse_complete_body(openai.CHAT, state, body)
    assert state.error is None
    expected = build_call_events(fields.copy(), openai.CHAT, "call", state, None, REQUEST_BODY)
    assert build_excerpt_events(fields, excerpt) == expected


_TEXT = st.lists(st.sampled_from(["SECRET", '"', "\\", "]", "[", '],"usage":{', "\n", "é"]), max_size=5).map("".join)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 30) | st.floats(0, 1) | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["usage", "error", "a"]), inner),
    max_leaves=3,
)
_CHOICE_KEYS = st.sampled_from(["message", "logprobs", "usage"])
_CHOICES = st.lists(st.dictionaries(_CHOICE_KEYS, _VALUES) | st.just({"finish_reason": "error"}), max_size=2)
_USAGE_KEYS = st.sampled_from(["prompt_tokens", "total_tokens", "cost", "new_tokens", "prompt_tokens_details"])
_RESPONSE_KEYS = st.sampled_from(["error", "x_groq", "usage_breakdown", "provider_metadata", "text", "usage"])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    _CHOICES,
    st.dictionaries(_USAGE_KEYS, _VALUES, max_size=1),
    st.dictionaries(_RESPONSE_KEYS, _VALUES, max_size=1),
    st.sampled_from([{"separators": (",", ":")}, {"indent": 2, "ensure_ascii": False}, {"indent": "\t"}]),
)
def test_an_excerpt_gives_the_events_of_its_response(choices, usage, members, json_options):
    response = CHAT.json_body | {"choices": choices, "usage": CHAT_USAGE | usage} | members
    body = json.dumps(response, **json_options).encode()
    if excerpt := extract_excerpt(body):
        event("accepted")
        assert b"SECRET" not in excerpt
        assert min(excerpt) >= ord(" ")
        assert_same_events(body, excerpt, "openrouter")


@pytest.mark.parametrize("indent", [None, 2])
def test_quotes_and_brackets_in_the_reply_are_skipped(indent):
    body = json.dumps(CHAT.json_body | {"choices": [{"message": {"content": 'a "b" ],\\ ['}}]}, indent=indent).encode()
    assert json.loads(extract_excerpt(body)) == CHAT.json_body | {"choices": []}


def test_the_excerpt_of_each_recording_gives_its_events():
    accepted_count = 0
    for recording, body in iter_recordings("replies"):
        host, _, path = recording["url"].removeprefix("https://").partition("/")
        route = routes.find_route(recording["method"], host, None, f"/{path}", None)
        if route and supports_excerpts(route) and (excerpt := extract_excerpt(body)):
            assert_same_events(body, excerpt, route.provider)
            accepted_count += 1
    assert accepted_count >= 5
