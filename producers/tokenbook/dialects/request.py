"""Extracts the few settings that an event needs from a request body."""

import re
from collections.abc import Callable, Iterable

from pydantic_core import SchemaValidator, ValidationError, core_schema

from tokenbook.dialects.skipping import ARRAY_REGEX, MAX_SKIPPED_BYTES
from tokenbook.dialects.usage import add_price_context
from tokenbook.dialects.values import EventFields, Json, as_dict, as_dict_list, parse_json, to_count, to_label
from tokenbook_schemas.limits import CONTEXT_COMPLETION_WINDOW

# The APIs that have no top-level `model`: OpenAI's Realtime and Live calls, and Bedrock's StartAsyncInvoke and Rerank.
_MODEL_PATHS = frozendict(
    session=("model",),
    modelId=(),
    rerankingConfiguration=("bedrockRerankingConfiguration", "modelConfiguration", "modelArn"),
)
_SETTING_KEYS = (
    *("model", "stream", "stream_options", "store", "n", "size", "quality", "data_sources", "speed"),
    *("background_options", "metadata", "requestMetadata", "labels"),
    *("reasoning_effort", "reasoning", "output_config", "thinking", "think"),
    *("generationConfig", "generation_config", "additionalModelRequestFields", "guardrailConfig"),
    *_MODEL_PATHS,
)
BASIC_SETTING_KEYS = frozenset(("model", "stream", "stream_options", "store", "n"))
"""Settings with only these keys yield no metadata, effort or completion window."""
# pydantic-core skips the prompt without building objects, which is faster than searching for a single key.
_extract_setting_keys: Callable[[bytes], Json] = SchemaValidator(
    core_schema.typed_dict_schema(
        {key: core_schema.typed_dict_field(core_schema.any_schema(), required=False) for key in _SETTING_KEYS}
    )
).validate_json
_FORM_FIELD = re.compile(rb'name="(model|stream|n|size|quality)"\r\n(?:[^\r]+\r\n)*\r\n([^\r]{1,512})\r\n')
_FORM_SESSION = re.compile(rb'name="(session)"\r\n(?:[^\r]+\r\n)*\r\n([^\r]+)\r\n')
_FORM_HEAD_TAIL_BYTES = 8192
_MIN_BYTES_PER_BRACE = 1000
_CLOSING_BRACE = ord("}")
_PROMPT_PREFIX = r'\{(?:"\w++":(?:\d++|"[^"\\]*+"),)*+"(?:messages|contents|input)":'
_LEADING_PROMPT = re.compile(rf"{_PROMPT_PREFIX}\[(?=\{{)".encode())
_BODY_WITH_PROMPT = re.compile(rf"({_PROMPT_PREFIX}){ARRAY_REGEX}(.*)".encode(), re.DOTALL)
_STOP_EVENT_TYPES = ("user.interrupt", "agent.session.input.cancel")
_PROMPT_KEYS = frozendict(
    messages=b'"messages"', responses=b'"input"', embeddings=b'"input"', completions=b'"prompt"', rerank=b'"documents"'
)


def parse_json_settings(body: bytes) -> Json | None:
    """Return None if `body` is not a valid JSON object."""
    try:
        settings = _extract_setting_keys(body)
    except ValidationError:
        return None
    return settings if "model" in settings else _add_nested_model(settings)


def parse_settings(body: bytes) -> Json:
    """Return the settings in a JSON or multipart `body`, or an empty dict for any other body."""
    if (settings := parse_json_settings(body) if body else {}) is not None:
        return settings
    if body.startswith(b"--"):
        head, tail = body[:_FORM_HEAD_TAIL_BYTES], body[-_FORM_HEAD_TAIL_BYTES:]
        session_fields = _FORM_SESSION.findall(body) if b"application/sdp" in head else []
        return parse_form_settings(_FORM_FIELD.findall(head + tail) + session_fields)
    return {key: value for key, value in as_dict(parse_json(body)).items() if key in _SETTING_KEYS}


def _add_nested_model(settings: Json) -> Json:
    for key in _MODEL_PATHS:
        if key in settings:
            value = settings.pop(key)
            for nested_key in _MODEL_PATHS[key]:
                value = as_dict(value).get(nested_key)
            if value:
                settings["model"] = value
    return settings


def strip_prompt(body: bytes) -> bytes | None:
    """Return `body` with an empty array for its leading prompt, or None. A valid result has the settings of `body`.

    A long prompt is scanned for closing braces, which for prose is many times faster than parsing it. If its end is
    misidentified, the result is invalid JSON.
    """
    if len(body) < MAX_SKIPPED_BYTES:
        match = _BODY_WITH_PROMPT.fullmatch(body)
        return match and b"[]".join(match.groups())
    if prefix := _LEADING_PROMPT.match(body):
        index = prefix.end()
        for _ in range(len(body) // _MIN_BYTES_PER_BRACE):
            if not (index := body.find(_CLOSING_BRACE, index) + 1):
                break
            if body[index : index + 3] == b'],"' or (index + 2 == len(body) and body[index:] == b"]}"):
                return prefix[0] + body[index:]
    return None


def parse_form_settings(fields: Iterable[tuple[object, object]]) -> Json:
    settings: Json = {_to_text(name): _to_text(value) for name, value in fields if isinstance(value, str | bytes)}
    settings["stream"] = settings.get("stream") in ("true", "True")
    settings["n"] = int(settings["n"]) if settings.get("n", "").isdecimal() else None
    if "session" in settings:
        settings["session"] = parse_json(settings["session"].encode(errors="replace"))
    return _add_nested_model({key: value for key, value in settings.items() if key in _SETTING_KEYS})


def _to_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def has_prompt(operation: str, body: bytes) -> bool:
    """Whether `body` contains the key under which `operation` takes its prompt."""
    return operation in _PROMPT_KEYS and _PROMPT_KEYS[operation] in body


def is_stop_request(body: bytes) -> bool:
    """Whether the input to an agent session only interrupts it. That is free, and no budget may refuse it."""
    events = as_dict_list(as_dict(parse_json(body)).get("events"))
    return bool(events) and all(event.get("type") in _STOP_EVENT_TYPES for event in events)


def extract_metadata(request: Json) -> Json | None:
    """Return the caller's labels, from OpenAI's, Bedrock's or Vertex's key for them."""
    metadata = as_dict(request.get("metadata") or request.get("requestMetadata") or request.get("labels"))
    user_id = metadata.get("user_id")
    if type(user_id) is str and user_id.startswith('{"device_id"'):  # Claude Code's, which changes with each session
        identity = as_dict(parse_json(user_id.encode(errors="replace")))
        return metadata | {"user_id": identity.get("account_uuid") or identity.get("device_id")}
    return metadata or None


def add_completion_window(fields: EventFields, request: Json) -> None:
    """Add the window of a background request to `price_context`. The response does not repeat it."""
    window = as_dict(request.get("background_options")).get("completion_window")
    if window and window != "soonest":
        add_price_context(fields, CONTEXT_COMPLETION_WINDOW, window)


def extract_effort(request: Json) -> str | None:
    """Return the reasoning effort or thinking budget; for an image, the quality and size."""
    request = as_dict(request.get("additionalModelRequestFields")) or request
    config = as_dict(request.get("generationConfig") or request.get("generation_config"))
    gemini = as_dict(config.get("thinkingConfig") or config.get("thinking_config")) or config
    reasoning = as_dict(request.get("reasoning") or request.get("thinking") or request.get("reasoningConfig"))
    for value in (
        request.get("reasoning_effort"),
        as_dict(request.get("output_config")).get("effort"),
        *map(reasoning.get, ("effort", "maxReasoningEffort", "budget_tokens", "max_tokens", "type")),
        *map(gemini.get, ("thinkingLevel", "thinking_level", "thinkingBudget", "thinking_budget")),
        request.get("think"),
    ):
        if isinstance(value, str | int):
            return to_label(str(value).lower())
    return to_label(" ".join(value for value in map(request.get, ("quality", "size")) if isinstance(value, str)))


def count_speech_characters(body: bytes) -> int:
    text = as_dict(parse_json(body)).get("input")
    return to_count(len(text)) if isinstance(text, str) else 0
