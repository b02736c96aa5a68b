"""The response bodies and event streams of the OpenAI and Anthropic APIs."""

import json
from typing import Any, NamedTuple

from tokenbook_console.demo.billing import TokenCounts
from tokenbook_console.demo.model import Completion

type Json = dict[str, Any]

_ERROR_TYPES = frozendict(
    {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error", 500: "api_error"}
)


class EventStream(NamedTuple):
    """Server-sent events, and the usage that the first and the last of them carry."""

    initial_events: bytes
    deltas: list[bytes]
    final_events: bytes
    initial_usage: TokenCounts | None
    final_usage: TokenCounts | None


def build_error_body(provider: str, status: int, message: str) -> Json:
    detail = {"type": _ERROR_TYPES[status], "message": message}
    return {"type": "error", "error": detail} if provider == "anthropic" else {"error": detail | {"code": None}}


def build_embeddings_body(model: str, input_count: int, tokens: TokenCounts) -> Json:
    data = [{"object": "embedding", "index": index, "embedding": [0.25] * 16} for index in range(input_count)]
    usage = {"prompt_tokens": tokens.input, "total_tokens": tokens.input}
    return {"object": "list", "model": model, "data": data, "usage": usage}


def build_chat_body(completion: Completion) -> Json:
    choice = {"index": 0, "message": {"role": "assistant", "content": completion.text}, "finish_reason": "stop"}
    usage = _build_openai_usage(completion.tokens, "prompt", "completion")
    return _build_chat_envelope(completion, "chat.completion") | {"choices": [choice], "usage": usage}


def build_chat_stream(completion: Completion) -> EventStream:
    null_usage = {"usage": None} if completion.include_usage else {}
    envelope = _build_chat_envelope(completion, "chat.completion.chunk") | null_usage

    def encode_chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        return _encode_data(envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    usage_event = _encode_data(envelope | {"choices": [], "usage": build_chat_body(completion)["usage"]})
    return EventStream(
        encode_chunk({"role": "assistant", "content": ""}),
        [encode_chunk({"content": chunk}) for chunk in completion.chunks],
        encode_chunk({}, "stop") + (usage_event if completion.include_usage else b"") + b"data: [DONE]\n\n",
        None,
        completion.tokens if completion.include_usage else None,
    )


def build_responses_body(completion: Completion) -> Json:
    part = {"type": "output_text", "text": completion.text, "annotations": []}
    item = {"type": "message", "id": f"msg_{completion.id_suffix}", "role": "assistant", "status": "completed"}
    return {
        "id": f"resp_{completion.id_suffix}",
        "object": "response",
        "created_at": completion.created,
        "model": completion.model,
        "status": "completed",
        "service_tier": "default",
        "output": [item | {"content": [part]}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _build_openai_usage(completion.tokens, "input", "output"),
    }


def build_responses_stream(completion: Completion) -> EventStream:
    final_body = build_responses_body(completion)
    item = final_body["output"][0]
    part = item["content"][0]
    position = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    initial_body: Json = final_body | {"status": "in_progress", "service_tier": "auto", "output": [], "usage": None}
    events: list[tuple[str, Json]] = [
        ("created", {"response": initial_body}),
        ("output_item.added", {"output_index": 0, "item": item | {"status": "in_progress", "content": []}}),
        ("content_part.added", position | {"part": part | {"text": ""}}),
        *(("output_text.delta", position | {"delta": chunk, "logprobs": []}) for chunk in completion.chunks),
        ("output_text.done", position | {"text": completion.text, "logprobs": []}),
        ("content_part.done", position | {"part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": final_body}),
    ]
    numbered = enumerate(events)
    frames = [_encode_event(f"response.{name}", sequence_number=index, **fields) for index, (name, fields) in numbered]
    return EventStream(b"".join(frames[:3]), frames[3:-4], b"".join(frames[-4:]), None, completion.tokens)


def build_messages_body(completion: Completion) -> Json:
    tokens = completion.tokens
    return {
        "id": f"msg_{completion.id_suffix}",
        "type": "message",
        "role": "assistant",
        "model": completion.model,
        "content": [{"type": "text", "text": completion.text}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": tokens.uncached,
            "cache_read_input_tokens": tokens.cache_read,
            "cache_creation_input_tokens": tokens.cache_write,
            "cache_creation": {
                "ephemeral_5m_input_tokens": tokens.cache_write_5m,
                "ephemeral_1h_input_tokens": tokens.cache_write_1h,
            },
            "output_tokens": tokens.output,
            "service_tier": "standard",
        },
    }


def build_messages_stream(completion: Completion) -> EventStream:
    final_body = build_messages_body(completion)
    initial_usage = final_body["usage"] | {"output_tokens": 1}
    initial_body: Json = final_body | {"content": [], "stop_reason": None, "usage": initial_usage}
    deltas = [{"type": "text_delta", "text": text} for text in completion.chunks]
    totals = {name: count for name, count in final_body["usage"].items() if name.endswith("_tokens")}
    return EventStream(
        _encode_event("message_start", message=initial_body)
        + _encode_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        [_encode_event("content_block_delta", index=0, delta=delta) for delta in deltas],
        _encode_event("content_block_stop", index=0)
        + _encode_event("message_delta", delta={"stop_reason": "end_turn", "stop_sequence": None}, usage=totals)
        + _encode_event("message_stop"),
        completion.tokens._replace(output=1),
        completion.tokens,
    )


def _build_chat_envelope(completion: Completion, object_type: str) -> Json:
    identity = {"id": f"chatcmpl-{completion.id_suffix}", "object": object_type, "created": completion.created}
    return identity | {"model": completion.model, "service_tier": "default"}


def _build_openai_usage(tokens: TokenCounts, input_name: str, output_name: str) -> Json:
    return {
        f"{input_name}_tokens": tokens.input,
        f"{input_name}_tokens_details": {"cached_tokens": tokens.cache_read},
        f"{output_name}_tokens": tokens.output,
        f"{output_name}_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "total_tokens": tokens.input + tokens.output,
    }


def _encode_data(payload: Json) -> bytes:
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n".encode()


def _encode_event(name: str, **fields: Any) -> bytes:
    return f"event: {name}\n".encode() + _encode_data({"type": name, **fields})
