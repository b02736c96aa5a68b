"""The provider replies that each real emitter receives, and the tap's events for the same bytes."""

import json
from dataclasses import dataclass

from tests.producers.dialects.replay import ANTHROPIC, GEMINI, JSON, OPENAI, SSE, encode_sse, replay_response

OPENROUTER = "https://openrouter.ai/api/v1"
BASE_URLS = {"openai": OPENAI, "anthropic": ANTHROPIC, "google": GEMINI, "openrouter": OPENROUTER}
PATHS = {"chat": "chat/completions", "generate_content": "models/{model}:generateContent"}


@dataclass(frozen=True)
class Reply:
    provider: str
    api: str
    model: str
    body: dict | list
    """A list is the frames of a stream."""
    status: int = 200

    @property
    def is_stream(self):
        return isinstance(self.body, list)

    @property
    def content_type(self):
        return SSE if self.is_stream else JSON

    @property
    def url(self):
        return f"{BASE_URLS[self.provider]}/{PATHS.get(self.api, self.api).format(model=self.model)}"

    def encode_body(self):
        return encode_sse(*self.body) if self.is_stream else json.dumps(self.body).encode()

    def replay_through_tap(self):
        options = {"request": {"model": self.model}, "content_type": self.content_type, "status": self.status}
        return replay_response(self.url, self.encode_body(), **options)


def build_chat_reply(model="gpt-5.2", *, provider="openai", stream=False, tier="default", **usage):
    usage = {
        "prompt_tokens": 100_000,
        "completion_tokens": 500,
        "total_tokens": 100_500,
        "prompt_tokens_details": {"cached_tokens": 98_000},
        "completion_tokens_details": {"reasoning_tokens": 300},
    } | usage
    head = {"id": "chatcmpl-0123456789abcdef", "created": 1_799_000_000, "model": model, "service_tier": tier}
    message = {"role": "assistant", "content": "Nile"}
    if not stream:
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        return Reply(provider, "chat", model, head | {"object": "chat.completion", "choices": choices, "usage": usage})
    head["object"] = "chat.completion.chunk"
    frames = [
        head | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        head | {"choices": [], "usage": usage},
    ]
    return Reply(provider, "chat", model, [*frames, "[DONE]"])


def build_responses_reply(*items, tier="default"):
    text = {"type": "output_text", "text": "Nile", "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}
    usage = {"input_tokens": 9000, "output_tokens": 700, "total_tokens": 9700}
    usage |= {"input_tokens_details": {"cached_tokens": 8000}, "output_tokens_details": {"reasoning_tokens": 600}}
    body = {"id": "resp_0123456789abcdef", "object": "response", "created_at": 1_799_000_000, "model": "gpt-5.2"}
    body |= {"status": "completed", "service_tier": tier, "output": [*items, message], "usage": usage}
    return Reply("openai", "responses", "gpt-5.2", body)


def build_messages_reply(model="claude-sonnet-4-6", *, stream=False, hour_writes=0, blocks=(), **usage):
    lifetimes = {"ephemeral_5m_input_tokens": 20_000 - hour_writes, "ephemeral_1h_input_tokens": hour_writes}
    usage = MESSAGE_COUNTS | {"cache_creation": lifetimes, "service_tier": "standard"} | usage
    message = {"id": "msg_0123456789abcdef", "type": "message", "role": "assistant", "model": model, "usage": usage}
    text = {"type": "text", "text": "Nile"}
    if not stream:
        return Reply("anthropic", "messages", model, message | {"content": [*blocks, text], "stop_reason": "end_turn"})
    frames = [
        {"type": "message_start", "message": message | {"content": [], "usage": usage | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": text | {"text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Nile"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 400}},
        {"type": "message_stop"},
    ]
    return Reply("anthropic", "messages", model, frames)


def build_iterations_reply(iteration_type, **fields):
    counts = dict.fromkeys(MESSAGE_COUNTS, 0) | {"input_tokens": 30_000, "output_tokens": 2000}
    message = {"type": "message", **MESSAGE_COUNTS, "cache_creation": {"ephemeral_5m_input_tokens": 20_000}}
    return build_messages_reply(iterations=[{"type": iteration_type, **counts, **fields}, message])


def build_gemini_reply(grounding=None, **usage):
    usage = {"promptTokenCount": 9000, "candidatesTokenCount": 100, "thoughtsTokenCount": 900} | usage
    candidate = {"content": {"role": "model", "parts": [{"text": "Nile"}]}, "finishReason": "STOP"}
    candidate |= {"groundingMetadata": grounding} if grounding else {}
    body = {"candidates": [candidate], "modelVersion": "gemini-2.5-flash", "responseId": "0123456789abcdef"}
    body["usageMetadata"] = usage | {"totalTokenCount": 10_000}
    return Reply("google", "generate_content", "gemini-2.5-flash", body)


MESSAGE_COUNTS = {
    "input_tokens": 100,
    "cache_read_input_tokens": 50_000,
    "cache_creation_input_tokens": 20_000,
    "output_tokens": 400,
}
SEARCH_ITEM = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
CODE_EXECUTION_BLOCK = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "1"}}
EMBEDDINGS = {
    "object": "list",
    "model": "text-embedding-3-small",
    "data": [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}],
    "usage": {"prompt_tokens": 8000, "total_tokens": 8000},
}
AUDIO_DETAILS = {"prompt_tokens_details": {"audio_tokens": 60_000}, "completion_tokens_details": {"audio_tokens": 400}}
GEMINI_MODALITIES = [{"modality": "TEXT", "tokenCount": 2000}, {"modality": "AUDIO", "tokenCount": 7000}]
GROUNDING = {"webSearchQueries": ["rivers", "lakes"], "groundingChunks": [{"web": {"uri": "x", "title": "x"}}]}
REPLIES = {
    "chat": build_chat_reply(),
    "chat stream": build_chat_reply(stream=True),
    "priority tier": build_chat_reply(tier="priority"),
    "audio": build_chat_reply("gpt-audio", **AUDIO_DETAILS),
    "responses": build_responses_reply(),
    "responses flex tier": build_responses_reply(tier="flex"),
    "responses search": build_responses_reply(SEARCH_ITEM | {"action": {"type": "search", "query": "rivers"}}),
    "file search": build_responses_reply(SEARCH_ITEM | {"type": "file_search_call", "queries": ["rivers"]}),
    "embeddings": Reply("openai", "embeddings", "text-embedding-3-small", EMBEDDINGS),
    "messages": build_messages_reply(),
    "messages stream": build_messages_reply(stream=True),
    "hour cache": build_messages_reply(hour_writes=15_000),
    "hour cache stream": build_messages_reply(hour_writes=15_000, stream=True),
    "messages search": build_messages_reply(server_tool_use={"web_search_requests": 3, "web_fetch_requests": 1}),
    "code execution": build_messages_reply(blocks=[CODE_EXECUTION_BLOCK]),
    "fast speed": build_messages_reply("claude-opus-5", speed="fast"),
    "us inference": build_messages_reply(inference_geo="us"),
    "advisor": build_iterations_reply("advisor_message", model="claude-opus-4-6"),
    "compaction": build_iterations_reply("compaction"),
    "gemini": build_gemini_reply(cachedContentTokenCount=6000),
    "gemini audio": build_gemini_reply(promptTokensDetails=GEMINI_MODALITIES),
    "gemini search": build_gemini_reply(GROUNDING, promptTokenCount=8000, toolUsePromptTokenCount=1000),
    "openrouter": build_chat_reply("openai/gpt-5.2", provider="openrouter", cost=0.0421, is_byok=False),
    "rejected": Reply("openai", "chat", "gpt-5.2", {"error": {"message": "swordfish", "type": "invalid"}}, 400),
}
