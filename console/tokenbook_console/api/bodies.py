"""Limits the size of request bodies, before and after decompression."""

import gzip
import io
import zlib

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 * 1024 * 1024
_LIMIT_SCOPE_KEY = "tokenbook.body_limit"


def build_too_large_error(limit: int) -> HTTPException:
    return HTTPException(413, f"The body is larger than {limit // 2**20} MiB. Send it in smaller parts.")


def set_body_limit(request: Request, limit: int) -> None:
    """Override `MAX_BODY_BYTES` for one request. Call this after authentication and before reading the body."""
    request.scope[_LIMIT_SCOPE_KEY] = limit


class BodyLimitMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > scope[_LIMIT_SCOPE_KEY]:
                raise build_too_large_error(scope[_LIMIT_SCOPE_KEY])
            return message

        scope[_LIMIT_SCOPE_KEY] = MAX_BODY_BYTES
        await self._app(scope, receive_with_limit, send)


async def read_body(request: Request) -> bytes:
    """Return the body, decompressed if it has `Content-Encoding: gzip`."""
    return decompress_body(request, await request.body())


def decompress_body(request: Request, body: bytes) -> bytes:
    limit = request.scope[_LIMIT_SCOPE_KEY]
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding != "gzip":
        raise HTTPException(415, "The only supported Content-Encoding is gzip.")
    try:
        decompressed = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPException(400, "The body is not valid gzip, or is truncated.") from error
    if len(decompressed) > limit:
        raise build_too_large_error(limit)
    return decompressed
