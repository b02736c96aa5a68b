"""Wrappers for the byte stream of an httpx response.

A tee passes each chunk to the attempt, and filters out the usage that the tap requested. In a chat stream, nearly
every chunk is one complete frame with a null `finish_reason`, and a null `usage` to remove. The loops handle those
inline, since calling the filter and the attempt would triple the cost per token.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial
from socket import SHUT_RDWR
from time import perf_counter
from typing import Any

from tokenbook.dialects.include_usage import COMPACT_NULL_USAGE, UsageChunkFilter
from tokenbook.tap import read_ahead
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.guard import call_safely
from tokenbook.tap.outcome import BODY_READ, CLOSED, Outcome
from tokenbook.tap.prefetch import create_httpx_prefetch
from tokenbook.tap.usage_option import process_chunk

_NEWLINE = ord("\n")
_NULL_FINISH_REASON = b'h_reason":null'
_FAST_PATH_OPERATIONS = ("chat", "completions")
_TIMER_STREAM_NAMES = ("BoundSyncStream", "BoundAsyncStream")


class _BaseTee:
    attempt: Attempt | None = None
    usage_filter: UsageChunkFilter | None = None
    extensions: Mapping[str, Any] = frozendict()
    decoder: Any = None
    """A response over the wrapped stream, which is iterated instead if the chunks must be decompressed."""
    _chunks: Any = None
    """The iterator that the tail was read from. An SDK may iterate a stream again to drain it, which must resume."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)  # httpx2 reads `elapsed` here

    def __del__(self) -> None:
        if self.attempt:
            call_safely(self.attempt.abandon)

    def _finish_attempt(self, outcome: Outcome | BaseException) -> None:
        if self.attempt:
            self.attempt.finish(outcome if isinstance(outcome, Outcome) else Outcome.from_exception(outcome))


class Tee(_BaseTee):
    _tail: read_ahead.SyncTail | None = None

    def __iter__(self) -> Iterator[bytes]:
        attempt, usage_filter, fast_path_bytes = self.attempt, self.usage_filter, 0
        has_fast_path = attempt and attempt.route.operation in _FAST_PATH_OPERATIONS
        chunks = self._chunks or (self.decoder.iter_bytes() if self.decoder else iter(_skip_timer(self._stream)))
        try:
            while self._tail and (output := self._tail.read_chunk()):
                yield output
            for chunk in chunks:
                if fast_path_bytes > 0 and chunk.find(_NEWLINE) + 2 == (size := len(chunk)) and attempt:
                    before, _, after = chunk.rpartition(COMPACT_NULL_USAGE) if usage_filter else (chunk, b"", b"")
                    if before.rfind(_NULL_FINISH_REASON) > 0:
                        fast_path_bytes -= size
                        attempt.pending_chunks.append(chunk)
                        attempt.last_received_at = perf_counter()
                        yield before + after
                        continue
                output = process_chunk(attempt, usage_filter, chunk)
                fast_path_bytes = _enter_fast_path(attempt, usage_filter, chunk) if has_fast_path else 0
                if attempt and attempt.is_in_tail:
                    self._chunks, self._tail = chunks, read_ahead.SyncTail(attempt, usage_filter)
                    read = partial(next, chunks, None)
                    if prefetch := call_safely(create_httpx_prefetch, self._stream, False):
                        self._tail.read_inline(read, prefetch)
                    elif self.extensions.get("http_version") == b"HTTP/2":  # a thread would block other requests
                        attempt.disable_read_ahead()
                    else:
                        self._tail.read_in_thread(read)
                    if output:
                        yield output
                    while output := self._tail.read_chunk():
                        yield output
                elif output:
                    yield output
        except BaseException as error:
            call_safely(self._finish_attempt, error)
            self._close_read_ahead()
            raise
        call_safely(self._finish_attempt, BODY_READ)
        if usage_filter and usage_filter.partial_line:
            yield usage_filter.partial_line

    def close(self) -> None:
        call_safely(self._finish_attempt, CLOSED)
        self._close_read_ahead()
        self._stream.close()

    def _close_read_ahead(self) -> None:
        if self._tail:
            call_safely(self._tail.interrupt_read, self._shut_down_socket)

    def _shut_down_socket(self) -> None:
        self.extensions["network_stream"].get_extra_info("socket").shutdown(SHUT_RDWR)


class AsyncTee(_BaseTee):
    _tail: read_ahead.AsyncTail | None = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        attempt, usage_filter, fast_path_bytes = self.attempt, self.usage_filter, 0
        has_fast_path = attempt and attempt.route.operation in _FAST_PATH_OPERATIONS
        chunks = self._chunks or (self.decoder.aiter_bytes() if self.decoder else aiter(_skip_timer(self._stream)))
        try:
            while self._tail and (output := await self._tail.read_chunk()):
                yield output
            async for chunk in chunks:
                if fast_path_bytes > 0 and chunk.find(_NEWLINE) + 2 == (size := len(chunk)) and attempt:
                    before, _, after = chunk.rpartition(COMPACT_NULL_USAGE) if usage_filter else (chunk, b"", b"")
                    if before.rfind(_NULL_FINISH_REASON) > 0:
                        fast_path_bytes -= size
                        attempt.pending_chunks.append(chunk)
                        attempt.last_received_at = perf_counter()
                        yield before + after
                        continue
                output = process_chunk(attempt, usage_filter, chunk)
                fast_path_bytes = _enter_fast_path(attempt, usage_filter, chunk) if has_fast_path else 0
                if attempt and attempt.is_in_tail:
                    self._chunks, self._tail = chunks, read_ahead.AsyncTail(attempt, usage_filter)
                    if prefetch := call_safely(create_httpx_prefetch, self._stream, True):
                        await self._tail.read_inline(chunks, prefetch)
                    else:
                        await self._tail.read_in_task(chunks)
                    if output:
                        yield output
                    while output := await self._tail.read_chunk():
                        yield output
                elif output:
                    yield output
        except BaseException as error:
            call_safely(self._finish_attempt, error)
            await self._close_read_ahead()
            if hasattr(chunks, "aclose") and not getattr(chunks, "ag_running", False):
                await chunks.aclose()
            raise
        call_safely(self._finish_attempt, BODY_READ)
        if usage_filter and usage_filter.partial_line:
            yield usage_filter.partial_line

    async def aclose(self) -> None:
        call_safely(self._finish_attempt, CLOSED)
        try:
            await self._close_read_ahead()
        finally:
            await self._stream.aclose()

    async def _close_read_ahead(self) -> None:
        if self._tail:
            await self._tail.interrupt_read()


def _skip_timer(stream: Any) -> Any:
    """The client's wrapper only times `close`. Iterating below it saves a generator step for each chunk."""
    return getattr(stream, "_stream", stream) if type(stream).__name__ in _TIMER_STREAM_NAMES else stream


def _enter_fast_path(attempt: Attempt | None, usage_filter: UsageChunkFilter | None, chunk: bytes) -> int:
    """Return how many bytes may take the fast path after `chunk`."""
    if not (attempt and attempt.remaining_bytes and chunk.rfind(_NULL_FINISH_REASON) > 0):
        return 0
    if usage_filter and usage_filter.partial_line:
        return 0
    remaining_bytes, attempt.remaining_bytes = attempt.remaining_bytes, 0  # makes the next `feed` parse the buffer
    return remaining_bytes
