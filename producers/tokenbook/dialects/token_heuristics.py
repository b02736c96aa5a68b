"""Rough token counts for usage that a provider did not report. They are stored only in `estimated_*` fields."""

from tokenbook.dialects.values import as_dict, parse_json

BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4
TOKENS_PER_ATTACHMENT = 1000
_MIN_ATTACHMENT_CHARS = 2000
_PROMPT_KEYS = (
    *("messages", "system", "tools", "functions", "input", "instructions", "prompt", "response_format"),
    *("contents", "content", "systemInstruction", "system_instruction", "requests", "instances"),
    *("toolConfig", "inputText", "message", "chat_history", "preamble", "texts", "query", "documents"),
)


def estimate_input_tokens(body: bytes) -> int:
    """Return 0 if `body` has no readable prompt."""
    request = as_dict(parse_json(body))
    pending = [request[key] for key in _PROMPT_KEYS if key in request]
    byte_count = 0
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            if len(value) >= _MIN_ATTACHMENT_CHARS and value.isascii() and " " not in value:  # base64
                byte_count += TOKENS_PER_ATTACHMENT * BYTES_PER_TOKEN
            else:
                byte_count += len(value.encode(errors="replace"))
        elif isinstance(value, dict):
            byte_count += (_TOKENS_PER_MESSAGE - 1 if "role" in value else len(value)) * BYTES_PER_TOKEN
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        else:  # a token id, or a number in a tool's schema
            byte_count += BYTES_PER_TOKEN
    return -(-byte_count // BYTES_PER_TOKEN)


def count_text_bytes(text_deltas: list[bytes]) -> int:
    """Return the approximate decoded size of `text_deltas`, which are JSON-escaped."""
    text = b"".join(text_deltas)
    return len(text) - text.count(b"\\") - 2 * text.count(b"\\u")
