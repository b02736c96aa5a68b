"""SDK features beyond a plain call: stream helpers, raw responses, retries, thread pools and unread bodies."""

import json
from datetime import timedelta

import pytest

import tokenbook
from tests.producers.dialects.replay import sum_token_counters
from tests.producers.tap import mock_responses
from tests.producers.tap.sdks import (
    MESSAGES,
    MODEL,
    SDKS_BY_NAME,
    call_chat_completions,
    call_converse,
    call_invoke_model,
    connect_boto,
)
from tests.producers.tap.server import MockResponse

REQUEST = {"model": MODEL, "messages": MESSAGES}


@pytest.fixture
def openai(server):
    server.set_responses(mock_responses.CHAT.build_stream())
    return SDKS_BY_NAME["openai-chat"].connect(server.url)


def test_a_stream_in_a_with_block_keeps_its_type(openai, events):
    from openai import Stream

    with call_chat_completions(openai, True) as stream:
        assert type(stream) is Stream
        assert len(list(stream)) == 2
    assert [sum_token_counters(event) for event in events] == [mock_responses.BILLED_COUNTERS]


def test_a_raw_response_has_its_headers_and_parses(openai, events):
    raw = openai.chat.completions.with_raw_response.create(**REQUEST, stream=True)
    assert raw.headers["content-type"] == "text/event-stream"
    assert "".join(chunk.choices[0].delta.content for chunk in raw.parse()) == mock_responses.TEXT
    assert raw.http_response.elapsed > timedelta(0)
    assert [sum_token_counters(event) for event in events] == [mock_responses.BILLED_COUNTERS]


def test_the_anthropic_stream_helper_is_metered(server, events):
    server.set_responses(mock_responses.MESSAGES.build_stream())
    with SDKS_BY_NAME["anthropic"].connect(server.url).messages.stream(**REQUEST, max_tokens=9) as stream:
        assert "".join(stream.text_stream) == mock_responses.TEXT
    assert [sum_token_counters(event) for event in events] == [mock_responses.BILLED_COUNTERS]


def test_a_stream_left_open_after_its_last_frame_is_reported_immediately(server, events):
    server.set_responses(mock_responses.MESSAGES.build_stream(end_action="stall"))
    stream = SDKS_BY_NAME["anthropic"].connect(server.url).messages.create(**REQUEST, max_tokens=9, stream=True)
    assert any(event.type == "message_stop" for event in stream)
    assert [(event.status, sum_token_counters(event)) for event in events] == [("ok", mock_responses.BILLED_COUNTERS)]


def test_timed_out_attempts_are_events_of_the_same_call(server, events):
    stalled_response = MockResponse([], status=None, end_action="stall")
    server.set_responses(stalled_response, stalled_response, mock_responses.CHAT.build_response())
    call_chat_completions(SDKS_BY_NAME["openai-chat"].connect(server.url, timeout=1, retries=2), False)
    assert [(event.attempt, event.usage_state) for event in events] == [(1, "missing"), (2, "missing"), (3, "complete")]
    assert len({event.call_id for event in events}) == 1


def test_two_failed_calls_in_one_trace_are_two_calls(openai, server, events):
    server.set_responses(mock_responses.build_error_response(500))
    with tokenbook.tags(trace_id="same"):
        for _ in range(2):
            with pytest.raises(Exception, match="500"):
                call_chat_completions(openai, False)
    assert len({event.event_id for event in events}) == len({event.call_id for event in events}) == 2


def test_attribution_is_fixed_when_the_call_starts(openai, events):
    with tokenbook.tags(tenant="starter"):
        stream = call_chat_completions(openai, True)
    with tokenbook.tags(tenant="reader"):
        list(stream)
    assert [event.tenant for event in events] == ["starter"]


def test_keyboard_interrupt_in_the_stream_loop_cancels_the_event(openai, server, events):
    def read_until_interrupt():
        with call_chat_completions(openai, True) as stream:
            for _ in stream:
                raise KeyboardInterrupt

    server.set_responses(mock_responses.CHAT.build_truncated_stream("stall"))
    with pytest.raises(KeyboardInterrupt):
        read_until_interrupt()
    assert [(event.status, event.usage_state) for event in events] == [("cancelled", "missing")]


def test_cohere_embedding_threads_inherit_the_tags(server, events):
    meta = {"billed_units": {"input_tokens": 5}, "api_version": {"version": "1"}}
    body = {"id": "e", "response_type": "embeddings_floats", "embeddings": [[0.5]], "texts": ["a"], "meta": meta}
    server.set_responses(MockResponse([json.dumps(body).encode()]))
    import cohere

    with tokenbook.tags(tenant="acme"):
        cohere.Client("dummy", base_url=server.url).embed(texts=["a"] * 200, model="embed")
    assert [(event.tenant, event.billed_input_tokens) for event in events] == [("acme", 5)] * 3


def test_an_unread_invoke_body_is_metered_from_its_headers(server, events):
    headers = {"x-amzn-bedrock-input-token-count": "11", "x-amzn-bedrock-output-token-count": "7"}
    server.set_responses(mock_responses.INVOKE.build_response(headers=headers))
    response = connect_boto(server.url).invoke_model(modelId="m", body="{}")
    assert [(event.status, sum_token_counters(event)) for event in events] == [("ok", mock_responses.BILLED_COUNTERS)]
    assert json.load(response["body"]) == mock_responses.INVOKE.json_body


def test_an_invoke_with_cache_writes_reads_their_ttl_from_the_body(server, events):
    counts = {"input": "11", "output": "7", "cache-write-input": "90"}
    usage = {"input_tokens": 11, "output_tokens": 7, "cache_creation_input_tokens": 90}
    body = {**mock_responses.INVOKE.json_body, "usage": {**usage, "cache_creation": {"ephemeral_1h_input_tokens": 90}}}
    headers = {f"x-amzn-bedrock-{name}-token-count": value for name, value in counts.items()}
    server.set_responses(MockResponse([json.dumps(body).encode()], headers=headers))
    call_invoke_model(connect_boto(server.url), False)
    (event,) = events
    assert (sum_token_counters(event), event.billed_units) == ((101, 0, 90, 7, 0), {"cache_write_1h_tokens": 90})


def test_a_boto3_stream_keeps_its_type(server, events):
    from botocore.eventstream import EventStream

    server.set_responses(mock_responses.CONVERSE.build_stream())
    stream = call_converse(connect_boto(server.url), True)
    assert (type(stream), len(list(stream))) == (EventStream, 5)
    assert sum_token_counters(*events) == mock_responses.BILLED_COUNTERS
