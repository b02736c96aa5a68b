"""Streams an upstream's response to the client, and feeds it to the attempt that meters it."""

import asyncio
from contextlib import nullcontext, suppress
from functools import partial

import aiohttp
from aiohttp import hdrs, web

from tokenbook.dialects.include_usage import UsageChunkFilter
from tokenbook.gateway.chunk_forwarding import forward_chunks
from tokenbook.gateway.headers import copy_end_to_end_headers
from tokenbook.tap import read_ahead
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.decompression import Decompressor, create_decompressor
from tokenbook.tap.guard import call_safely, observe_safely
from tokenbook.tap.outcome import BODY_READ
from tokenbook.tap.usage_option import FRAMING_HEADERS, process_chunk

UPSTREAM_ERRORS = (aiohttp.ClientError, TimeoutError)
CLOSES_CONNECTION = web.RequestKey("closes_connection", bool)
"""Set on a request whose response must tell the client not to reuse the connection."""
_MAX_UNSENT_BYTES = 16 << 10
_MAX_UNPARSED_BYTES = 8 << 10
"""Less than the tap buffers, because one gateway holds thousands of streams."""


class _RelayedResponse(web.StreamResponse):
    """Overrides two private members of aiohttp, which has no other way to omit its default headers."""

    _send_headers_immediately = False

    async def _prepare_headers(self) -> None:
        absent_names = [name for name in (hdrs.CONTENT_TYPE, hdrs.DATE, hdrs.SERVER) if name not in self.headers]
        await super()._prepare_headers()
        for name in absent_names:
            self.headers.pop(name, None)


class ResponseRelay:
    def __init__(
        self, upstream: aiohttp.ClientResponse, attempt: Attempt | None = None, *, hides_usage: bool = False
    ) -> None:
        """`hides_usage`: the gateway added `include_usage` to the request, so it removes the option's effects."""
        self._upstream, self._attempt = upstream, attempt
        self._filter = UsageChunkFilter() if hides_usage and upstream.status == 200 else None
        self._decompress: Decompressor | None = None
        self._unparsed_bytes = 0
        headers = copy_end_to_end_headers(upstream.headers)
        if self._filter:
            self._decompress = create_decompressor(headers.get(hdrs.CONTENT_ENCODING, "").encode())
            for name in FRAMING_HEADERS:
                headers.popall(name, None)
        self._response = _RelayedResponse(status=upstream.status, reason=upstream.reason, headers=headers)
        if attempt:
            observe_safely(self._observe_headers, attempt)

    async def send_response(self, request: web.BaseRequest, first_chunk: bytes = b"") -> web.StreamResponse:
        """`first_chunk` is the part of the body that was read already. The caller closes the upstream response."""
        content, response = self._upstream.content, self._response
        is_delimited_by_close = request.version < aiohttp.HttpVersion11 and response.content_length is None
        if is_delimited_by_close or CLOSES_CONNECTION in request:
            response.force_close()
        try:
            writer = await response.prepare(request)
            assert writer
            if not (first_chunk or content.is_eof()):
                writer.send_headers()  # otherwise they are sent in one write with the body
            data = self._process_chunk(first_chunk) if first_chunk else b""
            is_forwardable = hdrs.TRANSFER_ENCODING in response.headers and not (self._decompress or content.is_eof())
            write_chunk = partial(self._write_chunk, request.transport)
            while not content.at_eof():
                if data:
                    await writer.write(data)
                try:
                    with forward_chunks(content, write_chunk) if is_forwardable else nullcontext():
                        chunk = await content.readany()
                    data = self._process_chunk(chunk) if chunk else b""
                except UPSTREAM_ERRORS as error:
                    return await self._truncate_response(request, error)
        except asyncio.CancelledError, ConnectionError:
            await self._read_tail()
            raise
        if self._attempt:
            call_safely(self._attempt.finish, BODY_READ)
        await response.write_eof(data + self._filter.partial_line if self._filter else data)
        return response

    def _observe_headers(self, attempt: Attempt) -> None:
        headers = {name.lower(): value for name, value in self._upstream.raw_headers}
        attempt.on_response_headers(self._upstream.status, headers)
        if not self._filter:
            attempt.enable_decompression()

    def _write_chunk(self, transport: asyncio.Transport | None, chunk: bytes) -> bool:
        """Return False if the client is slow or has left. `send_response` then waits for it, or raises."""
        if not transport or transport.is_closing() or transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            return False
        if data := self._process_chunk(chunk):
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def _process_chunk(self, chunk: bytes) -> bytes:
        """Return the bytes that the client receives for `chunk`. Raises `ClientPayloadError`."""
        if self._decompress:
            try:
                chunk = self._decompress(chunk)
            except Exception:  # each compression library has its own class
                raise aiohttp.ClientPayloadError("the response body does not match its Content-Encoding") from None
        data = process_chunk(self._attempt, self._filter, chunk)
        self._unparsed_bytes += len(chunk)
        if self._unparsed_bytes > _MAX_UNPARSED_BYTES and self._attempt:
            self._unparsed_bytes = 0
            call_safely(self._attempt.release_stream_buffers)
        return data

    def _process_buffered_bytes(self) -> bytes:
        """After a connection error, aiohttp's public methods raise it and omit the bytes that arrived before it."""
        content = self._upstream.content
        with suppress(aiohttp.ClientPayloadError):
            if content.exception() and (chunk := content._read_nowait(-1)):
                return self._process_chunk(chunk)
        return b""

    async def _truncate_response(self, request: web.BaseRequest, error: Exception) -> web.StreamResponse:
        """Close the connection without ending the body, so that the client also sees a broken response."""
        data = self._process_buffered_bytes()
        if self._attempt:
            call_safely(self._attempt.fail, error)
        await self._response.write(data + self._filter.partial_line if self._filter else data)
        if request.transport:
            request.transport.close()
        return self._response

    async def _read_tail(self) -> None:
        """The client has left. If the reply is complete, nothing more is generated, so wait briefly for its usage."""
        if not (attempt := self._attempt):
            return
        content = self._upstream.content
        is_document = bool(attempt.event) and not attempt.is_streamed and self._upstream.content_type.endswith("/json")
        with suppress(*UPSTREAM_ERRORS):
            async with asyncio.timeout(read_ahead.TIMEOUT_SECONDS):
                while (is_document or attempt.is_in_tail or content.is_eof()) and (chunk := await content.readany()):
                    self._process_chunk(chunk)
        self._process_buffered_bytes()
        if content.at_eof():
            call_safely(attempt.finish, BODY_READ)
