"""Mock responses of each API, for a call that is billed 11 input tokens and 7 output tokens."""

import json
from dataclasses import dataclass

from tests.producers.dialects.replay import AWS, SSE, encode_aws_chunk, encode_aws_frame, encode_json_lines, encode_sse
from tests.producers.tap.server import MockResponse

BILLED_COUNTERS = (11, 0, 0, 7, 0)
TEXT_DELTAS = ("The Danube, the Rhine ", "and the Loire.")
TEXT = "".join(TEXT_DELTAS)


@dataclass
class ResponseFactory:
    json_body: dict
    initial_frames: list
    """The frames up to and including the first text delta."""
    remaining_frames: list
    error_frame: bytes
    content_type: str = SSE
    partial_counters: tuple | None = None
    """The counters that `initial_frames` report."""

    def build_response(self, **options):
        return MockResponse([json.dumps(self.json_body).encode()], **options)

    def build_stream(self, **options):
        return MockResponse([*self.initial_frames, *self.remaining_frames], self.content_type, **options)

    def build_truncated_stream(self, end_action):
        return MockResponse(self.initial_frames, self.content_type, end_action=end_action)

    def build_error_stream(self):
        return MockResponse([*self.initial_frames, self.error_frame], self.content_type)


def build_error_response(status, message="No."):
    error = {"type": "error", "message": message, "error": {"type": "some_error", "message": message, "code": status}}
    return MockResponse([json.dumps(error).encode()], status=status)


def build_chat_chunk(delta=None, finish_reason=None, **extra_fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    return {
        "id": "c1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "served",
        "choices": choices,
        **extra_fields,
    }


def build_chat_stream_for_request(request_body, **options):
    """Return OpenAI's stream, which has usage only if `request_body` sets `include_usage`."""
    includes_usage = json.loads(request_body).get("stream_options", {}).get("include_usage")
    extra_fields = {"usage": None} if includes_usage else {}
    frames = [
        *(build_chat_chunk({"content": text}, **extra_fields) for text in TEXT_DELTAS),
        build_chat_chunk({}, "stop", **extra_fields),
    ]
    frames += [build_chat_chunk(usage=CHAT_USAGE)] if includes_usage else []
    return MockResponse([encode_sse(frame) for frame in (*frames, "[DONE]")], SSE, **options)


CHAT_USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
_assistant_message = {"role": "assistant", "content": TEXT}
CHAT = ResponseFactory(
    {
        **build_chat_chunk(usage=CHAT_USAGE),
        "object": "chat.completion",
        "choices": [{"index": 0, "message": _assistant_message, "finish_reason": "stop"}],
    },
    [encode_sse(build_chat_chunk({"role": "assistant", "content": TEXT_DELTAS[0]}))],
    [encode_sse(build_chat_chunk({"content": TEXT_DELTAS[1]}, "stop", usage=CHAT_USAGE)), encode_sse("[DONE]")],
    encode_sse({"error": {"message": "No.", "type": "server_error"}}),
)

_content = [{"type": "output_text", "text": TEXT, "annotations": []}]
_response = {
    "id": "resp_1",
    "object": "response",
    "created_at": 1790000000,
    "model": "served",
    "status": "completed",
    "output": [{"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": _content}],
    "usage": {
        "input_tokens": 11,
        "output_tokens": 7,
        "total_tokens": 18,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    },
}
RESPONSES = ResponseFactory(
    _response,
    [
        encode_sse(
            {
                "type": "response.created",
                "response": {**_response, "status": "in_progress", "output": [], "usage": None},
            },
            {"type": "response.output_text.delta", "delta": TEXT_DELTAS[0]},
        )
    ],
    [
        encode_sse(
            {"type": "response.output_text.delta", "delta": TEXT_DELTAS[1]},
            {"type": "response.completed", "response": _response},
        )
    ],
    encode_sse({"type": "error", "code": "server_error", "message": "No."}),
)

_message = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "served",
    "content": [{"type": "text", "text": TEXT}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 11, "output_tokens": 7},
}
_initial_usage = {"input_tokens": 11, "output_tokens": 1}
_message_frames = [
    {"type": "message_start", "message": {**_message, "content": [], "stop_reason": None, "usage": _initial_usage}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    *(
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        for text in TEXT_DELTAS
    ),
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}},
    {"type": "message_stop"},
]
MESSAGES = ResponseFactory(
    _message,
    [encode_sse(*_message_frames[:3])],
    [encode_sse(frame) for frame in _message_frames[3:]],
    encode_sse({"type": "error", "error": {"type": "overloaded_error", "message": "No."}}),
    partial_counters=(11, 0, 0, 1, 0),
)

_throttling_frame = encode_aws_frame("throttlingException", {"message": "No."}, "exception")
INVOKE = ResponseFactory(
    _message,
    [b"".join(map(encode_aws_chunk, _message_frames[:3]))],
    [encode_aws_chunk(frame) for frame in _message_frames[3:]],
    _throttling_frame,
    AWS,
    MESSAGES.partial_counters,
)

_converse_usage = {"usage": {"inputTokens": 11, "outputTokens": 7, "totalTokens": 18}, "metrics": {"latencyMs": 1}}
_deltas = [
    encode_aws_frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}) for text in TEXT_DELTAS
]
CONVERSE = ResponseFactory(
    {"output": {"message": {"role": "assistant", "content": [{"text": TEXT}]}}, "stopReason": "end_turn"}
    | _converse_usage,
    [encode_aws_frame("messageStart", {"role": "assistant"}) + _deltas[0]],
    [
        _deltas[1],
        encode_aws_frame("messageStop", {"stopReason": "end_turn"}),
        encode_aws_frame("metadata", _converse_usage),
    ],
    _throttling_frame,
    AWS,
)


def build_gemini_chunk(text, output_tokens, **candidate):
    usage = {"promptTokenCount": 11, "candidatesTokenCount": output_tokens, "totalTokenCount": 11 + output_tokens}
    candidates = [{"content": {"role": "model", "parts": [{"text": text}]}, **candidate}]
    return {"candidates": candidates, "usageMetadata": usage, "modelVersion": "served", "responseId": "r1"}


GEMINI = ResponseFactory(
    build_gemini_chunk(TEXT, 7, finishReason="STOP"),
    [encode_sse(build_gemini_chunk(TEXT_DELTAS[0], 1), newline="\r\n")],
    [encode_sse(build_gemini_chunk(TEXT_DELTAS[1], 7, finishReason="STOP"), newline="\r\n")],
    json.dumps({"error": {"code": 503, "message": "No.", "status": "UNAVAILABLE"}}, indent=2).encode() + b"\n",
    partial_counters=(11, 0, 0, 1, 0),
)

_cohere_usage = {"billed_units": {"input_tokens": 11.0, "output_tokens": 7.0}, "tokens": {"input_tokens": 500}}
_cohere_deltas = [{"type": "content-delta", "delta": {"message": {"content": {"text": text}}}} for text in TEXT_DELTAS]
COHERE = ResponseFactory(
    {"id": "c1", "finish_reason": "COMPLETE", "message": {"role": "assistant"}, "usage": _cohere_usage},
    [encode_sse({"type": "message-start", "id": "c1"}, _cohere_deltas[0])],
    [
        encode_sse(
            _cohere_deltas[1], {"type": "message-end", "delta": {"finish_reason": "COMPLETE", "usage": _cohere_usage}}
        )
    ],
    encode_sse({"type": "message-end", "delta": {"finish_reason": "ERROR", "error": "No."}}),
)

_ollama = {"model": "served", "message": _assistant_message, "done": True, "prompt_eval_count": 11, "eval_count": 7}
OLLAMA = ResponseFactory(
    _ollama,
    [
        encode_json_lines(
            {"model": "served", "message": {**_assistant_message, "content": TEXT_DELTAS[0]}, "done": False}
        )
    ],
    [encode_json_lines({**_ollama, "message": {**_assistant_message, "content": TEXT_DELTAS[1]}})],
    encode_json_lines({"error": "No."}),
    "application/x-ndjson",
)
