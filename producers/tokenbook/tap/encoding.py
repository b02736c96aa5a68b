"""Converts the header and body types that aiohttp, botocore and requests accept to bytes."""

from io import BytesIO
from typing import Any

from tokenbook.dialects.base import Headers


def encode_headers(headers: Any) -> Headers:
    """`headers` is any mapping of `str` or `bytes`."""
    return {_encode_latin1(name).lower(): _encode_latin1(value) for name, value in headers.items()}


def encode_body(body: object) -> bytes:
    """Return empty bytes for a file or an iterator, which the tap must not consume."""
    if isinstance(body, BytesIO):
        return body.getvalue()
    if isinstance(body, str):
        return body.encode(errors="replace")
    return bytes(body) if isinstance(body, bytes | bytearray | memoryview) else b""


def _encode_latin1(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode("latin-1", "replace")
