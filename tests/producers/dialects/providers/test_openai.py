import json

import httpx2
import pytest

import tokenbook
from tests.producers.dialects.replay import (
    JSON,
    OPENAI,
    encode_sse,
    replay_response,
    replay_single_event,
    sum_token_counters,
)
from tests.producers.tap.mock_responses import CHAT_USAGE, build_chat_chunk

CHAT = f"{OPENAI}/chat/completions"
RESPONSES = f"{OPENAI}/responses"


def replay_chat(usage, url=CHAT, **fields):
    return replay_single_event(
        url, {"model": "served", "choices": [{"finish_reason": "stop"}], "usage": usage, **fields}
    )


def build_response(**fields):
    usage = {"input_tokens": 30, "output_tokens": 4}
    return {"id": "resp_1", "object": "response", "status": "completed", "model": "served", "usage": usage, **fields}


def test_input_includes_cache_writes():
    details = {
        "cache_write_tokens": 18_011,
        "cache_write_tokens_details": {"ttl_12h_tokens": 11, "ttl_30m_tokens": 18_000},
    }
    usage = {"input_tokens": 18_014, "output_tokens": 1, "input_tokens_details": details}
    event = replay_single_event(RESPONSES, build_response(usage=usage))
    assert sum_token_counters(event) == (18_014, 0, 18_011, 1, 0)
    assert event.billed_units == {"cache_write_12h_tokens": 11}


def test_reasoning_is_not_added_to_an_output_that_includes_it():
    usage = {"prompt_tokens": 5, "completion_tokens": 1970, "completion_tokens_details": {"reasoning_tokens": 956}}
    assert sum_token_counters(replay_chat({**usage, "total_tokens": 1975})) == (5, 0, 0, 1970, 956)


def test_audio_tokens_are_units_included_in_the_totals():
    inputs, outputs = {"audio_tokens": 8, "text_tokens": 3, "image_tokens": 0}, {"audio_tokens": 6}
    event = replay_chat({**CHAT_USAGE, "prompt_tokens_details": inputs, "completion_tokens_details": outputs})
    assert sum_token_counters(event) == (11, 0, 0, 7, 0)
    assert event.billed_units == {"input_audio_tokens": 8, "output_audio_tokens": 6}


def test_compaction_is_a_separate_call():
    body = {"object": "response.compaction", "usage": {"input_tokens": 192_000, "output_tokens": 900}}
    event = replay_single_event(f"{RESPONSES}/compact", body)
    assert (event.operation, event.model) == ("responses.compact", "requested")
    assert sum_token_counters(event) == (192_000, 0, 0, 900, 0)


def test_the_service_tier_comes_from_the_last_frame():
    created_frame = {
        "type": "response.created",
        "response": build_response(status="in_progress", service_tier="auto", usage=None),
    }
    terminal_frame = {
        "type": "response.incomplete",
        "response": build_response(status="incomplete", service_tier="flex"),
    }
    event = replay_single_event(RESPONSES, encode_sse(created_frame, terminal_frame))
    assert (event.service_tier, event.status, event.usage_state) == ("flex", "ok", "complete")
    assert replay_single_event(RESPONSES, encode_sse(created_frame), cancel=True).service_tier is None


def test_a_failed_response_keeps_its_usage():
    failed = build_response(status="failed", error={"code": "server_error", "message": "No."})
    event = replay_single_event(RESPONSES, encode_sse({"type": "response.failed", "response": failed}))
    assert (event.status, event.error_type, event.usage_state) == ("error", "server_error", "complete")


def test_only_searches_count_as_web_searches():
    calls = [
        {"type": "web_search_call", "action": {"type": action_type}}
        for action_type in ("search", "open_page", "search")
    ]
    output = [*calls, {"type": "file_search_call"}]
    event = replay_single_event(RESPONSES, build_response(output=output))
    assert event.billed_units == {"web_searches": 2, "storage_searches": 1}
    reported = build_response(output=calls, tool_usage={"web_search": {"num_requests": 5}})
    assert replay_single_event(RESPONSES, reported).billed_units == {"web_searches": 5}


def test_the_image_tool_is_a_part_with_its_own_model():
    tools = [{"type": "image_generation", "model": "gpt-image-1.5"}]
    call, part = replay_response(
        RESPONSES, build_response(tools=tools, tool_usage={"image_gen": {"input_tokens": 9, "output_tokens": 272}})
    )
    assert (call.part, call.model, sum_token_counters(call)) == (0, "served", (30, 0, 0, 4, 0))
    assert (part.part, part.model, part.billed_units) == (1, "gpt-image-1.5", {"output_image_tokens": 272})


def test_images_without_usage_are_counted():
    request = {"model": "dall-e-3", "prompt": "A river", "quality": "hd", "size": "1792x1024", "n": 2}
    event = replay_single_event(
        f"{OPENAI}/images/generations", {"data": [{"b64_json": "A" * 900_000}] * 2}, request=request
    )
    assert (event.billed_units, event.effort, sum_token_counters(event)) == ({"output_images": 2}, "hd 1792x1024", None)


def test_a_streamed_image_has_the_usage_of_its_last_frame():
    usage = {"input_tokens": 50, "output_tokens": 1000, "input_tokens_details": {"image_tokens": 40, "text_tokens": 10}}
    frames = [
        {"type": "image_edit.partial_image", "b64_json": "A" * 200_000},
        {"type": "image_edit.completed", "usage": usage},
    ]
    event = replay_single_event(f"{OPENAI}/images/edits", encode_sse(*frames))
    assert (event.status, event.billed_units) == ("ok", {"input_image_tokens": 40, "output_image_tokens": 1000})


def test_speech_is_billed_by_the_character():
    request = {"model": "tts-1", "input": "Déjà vu"}
    event = replay_single_event(
        f"{OPENAI}/audio/speech", b"\xff\xfb\x90" * 999, request=request, content_type="audio/mpeg"
    )
    assert (event.status, event.usage_state, event.billed_units) == ("ok", "complete", {"input_characters": 7})


def test_a_transcription_takes_its_model_from_the_form():
    from openai import OpenAI

    mock_response = httpx2.Response(200, json={"text": "Hi", "usage": {"type": "duration", "seconds": 4}})
    client = OpenAI(api_key="dummy", http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: mock_response)))
    with tokenbook.testing.capture() as events:
        client.audio.transcriptions.create(model="whisper-1", file=("a.wav", b"RIFF"))
    (event,) = events
    assert (event.model, event.billed_units) == ("whisper-1", {"audio_seconds": 4, "input_audio_seconds": 4})


def test_a_plain_text_transcript_has_missing_usage():
    event = replay_single_event(
        f"{OPENAI}/audio/transcriptions", b"Hello there.", content_type="text/plain", request={"model": "w"}
    )
    assert (event.status, event.usage_state) == ("ok", "missing")


def test_azure_keeps_the_deployment_and_the_served_model():
    url = "https://acme.openai.azure.com/openai/deployments/search-index/embeddings?api-version=2024-10-21"
    event = replay_single_event(url, {"model": "ada", "data": [], "usage": {"prompt_tokens": 8, "total_tokens": 8}})
    assert (event.provider, event.requested_model, event.model) == ("azure", "search-index", "ada")


def test_a_finished_stream_without_usage_is_missing_not_zero():
    event = replay_single_event(
        CHAT, encode_sse(build_chat_chunk({"content": "x" * 40}), build_chat_chunk({}, "stop"), "[DONE]")
    )
    assert (event.status, event.usage_state, sum_token_counters(event)) == ("ok", "missing", None)
    assert (event.estimated_input_tokens, event.estimated_output_tokens) == (11, 10)


def test_running_totals_are_not_summed_and_are_partial_when_cancelled():
    url = "https://api.perplexity.ai/chat/completions"
    frames = [
        build_chat_chunk(
            {"content": "a"}, reason, usage={"prompt_tokens": 8, "completion_tokens": n, "cost": {"total_cost": cost}}
        )
        for n, reason, cost in ((1, None, 0), (2, None, 0), (5, "stop", 0.00501))
    ]
    event = replay_single_event(url, encode_sse(*frames))
    assert (event.status, sum_token_counters(event), str(event.reported_cost_usd)) == ("ok", (8, 0, 0, 5, 0), "0.00501")
    event = replay_single_event(url, encode_sse(*frames[:2]), cancel=True)
    assert (event.status, event.usage_state) == ("cancelled", "partial")
    assert (event.billed_output_tokens, event.reported_cost_usd) == (2, None)


@pytest.mark.parametrize(
    ("host", "usage", "expected"),
    [
        ("api.x.ai", {"total_tokens": 48, "completion_tokens_details": {"reasoning_tokens": 30}}, (11, 0, 0, 37, 30)),
        ("api.mistral.ai", {"total_tokens": 393, "prompt_tokens_details": {"audio_tokens": 375}}, (386, 0, 0, 7, 0)),
        ("api.mistral.ai", {"num_cached_tokens": 9}, (11, 9, 0, 7, 0)),
        ("llm.internal", {"total_tokens": 918, "cache_read_input_tokens": 900}, (911, 900, 0, 7, 0)),
        ("api.deepseek.com", {"prompt_cache_hit_tokens": 8, "prompt_cache_miss_tokens": 3}, (11, 8, 0, 7, 0)),
        ("api.perplexity.ai", {"reasoning_tokens": 100, "citation_tokens": 20}, (11, 0, 0, 127, 100)),
    ],
)
def test_counters_excluded_from_input_or_output_are_added(host, usage, expected):
    event = replay_chat({**CHAT_USAGE, **usage}, f"https://{host}/v1/chat/completions")
    assert (sum_token_counters(event), event.usage_flag) == (expected, None)


@pytest.mark.parametrize(
    ("host", "usage", "cost"),
    [
        ("openrouter.ai", {"cost": 3.4e-07}, "0.00000034"),
        ("openrouter.ai", {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, "0.3"),
        ("openrouter.ai", {"cost": 0.1, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.1}}, "0.1"),
        ("openrouter.ai", {"cost": 0, "is_byok": True}, None),
        ("api.x.ai", {"cost_in_usd_ticks": 5743500}, "0.0005743500"),
        ("llm.internal", {"cost": 12}, None),
    ],
)
def test_the_reported_cost_is_exact(host, usage, cost):
    reported = replay_chat({**CHAT_USAGE, **usage}, f"https://{host}/v1/chat/completions").reported_cost_usd
    assert (reported if reported is None else f"{reported:f}") == cost


@pytest.mark.parametrize(
    ("usage", "reason"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 163}}, "cache_exceeds_input"),
        ({"completion_tokens_details": {"reasoning_tokens": 8}}, "reasoning_exceeds_output"),
        ({"total_tokens": 109}, "total_exceeds_parts"),
        ({"prompt_tokens": 0, "total_tokens": 7}, "input_is_zero"),
        ({"prompt_tokens": -3}, "input_not_reported"),
    ],
)
def test_inconsistent_counters_are_kept_and_flagged(usage, reason):
    event = replay_chat({**CHAT_USAGE, **usage})
    assert (event.usage_flag, event.billed_output_tokens) == (reason, 7)
    assert json.loads(event.raw_usage) == {**CHAT_USAGE, **usage}


def test_an_error_body_under_status_200_is_an_error():
    event = replay_single_event(CHAT, {"error": {"code": "content_filter", "message": "No."}})
    assert (event.status, event.error_type, event.estimated_input_tokens) == ("error", "content_filter", None)


def test_the_error_type_of_an_html_page_is_its_status():
    event = replay_single_event(CHAT, b"<html>Bad gateway</html>", status=502, content_type="text/html")
    assert (event.status, event.error_type, event.usage_state) == ("error", "http_502", "missing")


def test_keep_alive_blank_lines_are_skipped():
    body = (b"\n         \n",) * 40 + (json.dumps({"usage": CHAT_USAGE}).encode(),)
    assert sum_token_counters(replay_single_event(CHAT, body, content_type=JSON)) == (11, 0, 0, 7, 0)


def test_usage_is_found_however_many_frames_follow_it():
    annotations = [build_chat_chunk({}, content_filter_results={"hate": "x" * 200})] * 50
    body = encode_sse(
        build_chat_chunk({"content": "a"}, "stop"), build_chat_chunk(usage=CHAT_USAGE), *annotations, "[DONE]"
    )
    assert sum_token_counters(replay_single_event(CHAT, (body,))) == (11, 0, 0, 7, 0)


def test_counts_may_be_floats_or_strings():
    assert sum_token_counters(replay_chat({"prompt_tokens": "11", "completion_tokens": 7.0})) == (11, 0, 0, 7, 0)
