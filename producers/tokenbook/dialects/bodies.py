"""Selects the reader for a response body. Its first bytes override the content type, which gateways get wrong."""

from tokenbook.dialects.base import Dialect, ResponseState
from tokenbook.dialects.documents import DocumentReader, SummingReader
from tokenbook.dialects.streams import AwsEventStreamReader, BatchResultReader, LineStreamReader
from tokenbook.dialects.values import Json, extract_error_code

type BodyReader = DocumentReader | SummingReader | LineStreamReader

BODY_PREFIX_BYTES = 6
"""The length of the prefix that `create_reader` needs."""

_LINE_CONTENT_TYPES = (b"event-stream", b"ndjson", b"jsonl", b"stream+json")


def create_reader(dialect: Dialect, state: ResponseState, content_type: bytes, prefix: bytes) -> BodyReader | None:
    """Return None for a body that cannot contain usage, such as audio."""
    first_byte = prefix[:64].lstrip()[:1]
    if dialect.is_results_file:
        return BatchResultReader(dialect, state) if first_byte == b"{" else None
    if first_byte == b"{":
        is_json = content_type.startswith(b"application/json")
        if not is_json and any(line_type in content_type for line_type in _LINE_CONTENT_TYPES):
            return LineStreamReader(dialect, state)
        if dialect.json_lines and state.request.get("stream"):
            return LineStreamReader(dialect, state)
        return SummingReader(dialect, state) if dialect.sum_key else DocumentReader(dialect, state)
    if prefix.startswith((b"data:", b"event:", b": ")) or b"event-stream" in content_type:
        return LineStreamReader(dialect, state)
    if first_byte == b"\x00" and dialect.is_bedrock:
        return AwsEventStreamReader(dialect, state)
    if first_byte == b"[" or (not first_byte and prefix):  # OpenRouter sends blank lines as a keep-alive
        return DocumentReader(dialect, state)
    return None


def is_single_json_object(dialect: Dialect, content_type: bytes, body: bytes) -> bool:
    """Whether the complete `body` is one JSON object, which can be parsed without a reader."""
    needs_reader = dialect.is_results_file or dialect.json_lines or dialect.sum_key
    return not needs_reader and content_type[:16] == b"application/json" and body[:1] == b"{"


def _parse_error_response(state: ResponseState, response: Json) -> None:
    state.error = extract_error_code(response.get("error")) or extract_error_code(response)


ERROR_RESPONSE = Dialect(_parse_error_response, max_full_parse_bytes=65_536)
"""The dialect of any response with an error status."""
