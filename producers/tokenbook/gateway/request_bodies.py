"""Reads the body of a metered request, within a limit."""

import zlib
from compression import zstd

from aiohttp import web

from tokenbook.gateway.errors import GatewayError

MAX_BODY_BYTES = 256 << 20
"""The largest request that a provider accepts: a batch for Anthropic."""
_MAX_DECOMPRESSED_BYTES = 64 << 20


async def read_body(request: web.BaseRequest) -> bytes:
    chunks: list[bytes] = []
    byte_count = 0
    while max(byte_count, request.content_length or 0) <= MAX_BODY_BYTES:
        if not (chunk := await request.content.readany()):
            return b"".join(chunks)
        chunks.append(chunk)
        byte_count += len(chunk)
    raise GatewayError(413, f"the request body exceeds {MAX_BODY_BYTES >> 20} MiB.")


def decompress_body(body: bytes, content_encoding: str) -> bytes:
    """Return empty bytes if `body` cannot be decompressed. The call is then metered from its response alone."""
    try:
        match content_encoding.lower():
            case "identity":
                return body
            case "zstd":
                data = zstd.ZstdDecompressor().decompress(body, _MAX_DECOMPRESSED_BYTES + 1)
            case _:
                data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, _MAX_DECOMPRESSED_BYTES + 1)
    except zlib.error, zstd.ZstdError:
        return b""
    if len(data) > _MAX_DECOMPRESSED_BYTES:
        raise GatewayError(413, f"the request body exceeds {_MAX_DECOMPRESSED_BYTES >> 20} MiB when decompressed.")
    return data
