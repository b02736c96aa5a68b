"""Response bodies of any size, encoding and structure."""

import gzip
import json
import tracemalloc
import zlib
from compression import zstd

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenbook
from tests.producers.dialects.replay import (
    ANTHROPIC,
    BEDROCK,
    GEMINI,
    JSON,
    OPENAI,
    SSE,
    encode_sse,
    replay_response,
    replay_single_event,
    sum_token_counters,
)
from tests.producers.tap import mock_responses
from tokenbook import faults
from tokenbook.dialects import documents

CHAT = f"{OPENAI}/chat/completions"
scalars = st.none() | st.booleans() | st.integers(-5, 10**14) | st.floats() | st.text('ab"\\{}[]:, é\ud83d', max_size=8)
values = st.recursive(
    scalars,
    lambda child: st.lists(child, max_size=3) | st.dictionaries(st.text('k"\\}', max_size=3), child, max_size=3),
)


@given(
    st.dictionaries(st.text('ab"\\:', max_size=4), values, min_size=1, max_size=5),
    st.sampled_from([None, 1]),
    st.data(),
)
def test_parse_tail_returns_only_top_level_members(document, indent, data):
    body = json.dumps(document, indent=indent).encode()
    tail_start = data.draw(st.integers(0, len(body) - 1))
    tail_members = documents._parse_tail(body[tail_start:])
    members = list(json.loads(body).items())
    assert json.dumps(tail_members) == json.dumps(dict(members[len(members) - len(tail_members) :]))
    assert tail_start > 0 or len(tail_members) == len(members)


@pytest.mark.parametrize(
    "order", [("data", "model", "usage"), ("model", "usage", "data"), ("data", "usage", "model", "echo")]
)
@pytest.mark.parametrize("vector_count", [1, 8, 600])
def test_usage_is_found_at_either_end_of_an_embeddings_response(order, vector_count):
    data = [{"embedding": [0.015625] * 256, "usage": {"prompt_tokens": 1}}] * vector_count
    members = {"data": data, "model": "served", "usage": {"prompt_tokens": 4096}, "echo": ['"usage": {'] * 999}
    event = replay_single_event(f"{OPENAI}/embeddings", {key: members[key] for key in order})
    assert (event.model, event.billed_input_tokens) == ("served", 4096)


@pytest.mark.parametrize(
    ("content_type", "head", "middle", "tail"),
    [
        (JSON, b'{"choices":["', b"x" * 65_536, b'"],"usage":%b}' % json.dumps(mock_responses.CHAT_USAGE).encode()),
        (
            SSE,
            b": hello\n\n",
            encode_sse(mock_responses.build_chat_chunk({"content": "x" * 65_536})),
            b"".join(mock_responses.CHAT.remaining_frames),
        ),
    ],
    ids=["unstreamed", "streamed"],
)
def test_memory_does_not_grow_with_the_response(content_type, head, middle, tail):
    def iter_chunks():
        yield head
        yield from (middle[:-1] + middle[-1:] for _ in range(500))
        yield tail

    mock_response = httpx2.Response(200, headers={"content-type": content_type}, content=iter_chunks())
    client = httpx2.Client(transport=httpx2.MockTransport(lambda _: mock_response))
    with tokenbook.testing.capture() as events, client.stream("POST", CHAT, json={}) as response:
        tracemalloc.start()
        received_bytes = sum(map(len, response.iter_raw()))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert sum_token_counters(*events) == mock_responses.BILLED_COUNTERS
    assert peak_bytes < 4_000_000 < received_bytes / 8


def compress_raw_deflate(body):
    return zlib.compress(body, wbits=-15)


def compress_zstd_frames(body):
    return zstd.compress(body[:99]) + zstd.compress(body[99:])


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("deflate", zlib.compress),
        ("deflate", compress_raw_deflate),
        ("zstd", compress_zstd_frames),
        ("deflate, GZIP", lambda body: gzip.compress(zlib.compress(body))),
    ],
)
def test_every_content_encoding_is_decompressed(encoding, compress):
    body = compress(b"".join(mock_responses.CHAT.build_stream().chunks))
    event = replay_single_event(CHAT, body, headers={"content-encoding": encoding})
    assert sum_token_counters(event) == mock_responses.BILLED_COUNTERS


@pytest.mark.parametrize("content_type", ["", JSON, "text/plain"])
def test_a_stream_is_detected_by_its_first_bytes(content_type):
    body = b"".join(mock_responses.MESSAGES.build_stream().chunks)
    event = replay_single_event(f"{ANTHROPIC}/messages", body, headers={"content-type": content_type})
    assert sum_token_counters(event) == mock_responses.BILLED_COUNTERS


def test_frames_embedded_in_generated_text_are_not_parsed():
    usage_chunk = mock_responses.build_chat_chunk({}, "stop", usage={"prompt_tokens": 999})
    embedded_frames = encode_sse(usage_chunk, {"error": {}}, "[DONE]").decode()
    text_frame = encode_sse(mock_responses.build_chat_chunk({"content": f"\n{embedded_frames}\ud83d"}))
    event = replay_single_event(CHAT, text_frame + b"".join(mock_responses.CHAT.remaining_frames))
    assert (event.status, sum_token_counters(event)) == ("ok", mock_responses.BILLED_COUNTERS)


def iter_paths(value, path=()):
    yield path
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from iter_paths(child, (*path, key))


def replace_at_path(value, path, replacement):
    if not path:
        return replacement
    copy = value.copy()
    copy[path[0]] = replace_at_path(value[path[0]], path[1:], replacement)
    return copy


RESPONSE_BODIES = [
    (CHAT, mock_responses.CHAT.json_body),
    (f"{OPENAI}/responses", mock_responses.RESPONSES.json_body),
    (f"{ANTHROPIC}/messages", mock_responses.MESSAGES.json_body),
    (f"{GEMINI}/models/m:generateContent", mock_responses.GEMINI.json_body),
    (f"{BEDROCK}/m/converse", mock_responses.CONVERSE.json_body),
    (f"{BEDROCK}/m/invoke", mock_responses.INVOKE.json_body),
    ("https://api.cohere.com/v2/chat", mock_responses.COHERE.json_body),
    ("http://localhost:11434/api/chat", mock_responses.OLLAMA.json_body),
]


@settings(max_examples=400)
@given(st.sampled_from(RESPONSE_BODIES), values | st.just("x" * 9000) | st.just(10**12), st.data())
def test_any_value_in_any_field_still_produces_a_valid_event(case, value, data):
    url, document = case
    document = replace_at_path(document, data.draw(st.sampled_from(list(iter_paths(document)))), value)
    with pytest.MonkeyPatch.context() as patch:
        reported_faults = []
        patch.setattr(faults, "report_exception", reported_faults.append)
        assert len(replay_response(url, json.dumps(document).encode(), content_type=JSON)) == 1
    assert reported_faults == []


_IMAGE = "x" * 2_000_000
_SEARCH = {"type": "web_search_call"}
_GROUNDED_CANDIDATE = {"content": _IMAGE, "groundingMetadata": {"webSearchQueries": ["a", "b"]}}


@pytest.mark.parametrize(
    ("url", "document", "unit"),
    [
        (
            f"{OPENAI}/responses",
            {"output": [_SEARCH, {"result": _IMAGE}, _SEARCH], "usage": {"input_tokens": 3, "output_tokens": 1}},
            "web_searches",
        ),
        (
            f"{GEMINI}/models/gemini-3-pro:generateContent",
            {"candidates": [_GROUNDED_CANDIDATE], "usageMetadata": {"promptTokenCount": 3}},
            "web_searches",
        ),
        (f"{OPENAI}/audio/transcriptions", {"text": _IMAGE, "duration": 2, "segments": [_IMAGE]}, "audio_seconds"),
    ],
    ids=["responses", "gemini", "transcription"],
)
def test_billed_units_in_the_middle_of_a_long_response_are_found(url, document, unit):
    assert replay_single_event(url, document).billed_units[unit] == 2


@pytest.mark.parametrize(
    "response",
    [mock_responses.CHAT.build_response(), mock_responses.CHAT.build_stream()],
    ids=["unstreamed", "streamed"],
)
def test_a_byte_order_mark_is_skipped(response):
    event = replay_single_event(CHAT, b"\xef\xbb\xbf" + b"".join(response.chunks), content_type=response.content_type)
    assert sum_token_counters(event) == mock_responses.BILLED_COUNTERS
