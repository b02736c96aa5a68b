"""Intercepts the data that aiohttp's parser pushes to a response's `StreamReader`.

The reader's class is replaced, since its `__slots__` allow no new attribute. To read a stream's tail ahead, the tee
withholds the frames from the end of the reply onwards, and releases them when the tail is complete or a timer expires.
"""

from asyncio import TimerHandle
from typing import Any

from aiohttp.streams import StreamReader

from tokenbook.dialects.include_usage import UsageChunkFilter
from tokenbook.tap import read_ahead
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.guard import call_safely
from tokenbook.tap.outcome import BODY_READ, CLOSED, Outcome
from tokenbook.tap.usage_option import filter_body, process_chunk

_tees_by_reader_id: dict[int, _Tee] = {}


class _Tee:
    attempt: Attempt | None = None
    usage_filter: UsageChunkFilter | None = None
    tail: read_ahead.TailBuffer | None = None
    timer: TimerHandle | None = None
    error_arguments: tuple[Any, ...] = ()


class _Registration:
    """Keeps a tee in `_tees_by_reader_id` for the lifetime of its response."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self.tee = _tees_by_reader_id[id(reader)] = _Tee()

    def __del__(self) -> None:
        if hasattr(self, "tee"):  # `__init__` may have failed
            _tees_by_reader_id.pop(id(self._reader), None)
            if self.tee.attempt:
                call_safely(self.tee.attempt.abandon)


class TeeStreamReader(StreamReader):
    __slots__ = ()

    def feed_data(self, data: bytes, size: int = 0) -> Any:
        if tee := _tees_by_reader_id.get(id(self)):
            attempt = tee.attempt
            data = process_chunk(attempt, tee.usage_filter, data)
            if attempt and (attempt.is_in_tail or tee.tail):
                is_withheld = call_safely(self._buffer_chunk, tee, attempt, data)
                if is_withheld:
                    return False
        return StreamReader.feed_data(self, data)

    def feed_eof(self) -> None:
        if tee := _tees_by_reader_id.get(id(self)):
            if tee.attempt:
                call_safely(tee.attempt.finish, BODY_READ)
            self._release_tail(tee)
            if tee.usage_filter:
                self._push_chunk(tee.usage_filter.partial_line)
                tee.usage_filter = None
        super().feed_eof()

    def set_exception(self, exc: Any, *args: Any, **options: Any) -> None:
        tee = _tees_by_reader_id.get(id(self))
        if tee and tee.attempt:
            call_safely(_finish_with_error, tee.attempt, self, exc)
            if tee.tail and not _is_closed_by_caller(exc):
                # A reader with an exception discards its buffer, so let the caller read the withheld frames first.
                self._release_tail(tee)
                tee.error_arguments = exc, *args, *options.values()
                self.__class__ = _FailingStreamReader
                self._loop.call_soon(StreamReader.set_exception, self, *tee.error_arguments)
                return
            self._release_tail(tee)
        super().set_exception(exc, *args, **options)

    def _buffer_chunk(self, tee: _Tee, attempt: Attempt, chunk: bytes) -> bool:
        if tee.tail is None:
            tee.tail = read_ahead.TailBuffer(attempt)
            tee.timer = self._loop.call_later(read_ahead.TIMEOUT_SECONDS, self._release_tail, tee)
        tee.tail.append_chunk(chunk)
        if not attempt.is_in_tail:
            self._release_tail(tee)
        return True

    def _release_tail(self, tee: _Tee) -> None:
        tail, tee.tail = tee.tail, None
        if tee.timer:
            tee.timer.cancel()
        if tail:
            if tail.attempt.is_in_tail:
                call_safely(tail.attempt.disable_read_ahead)
            for chunk in tail.chunks:
                self._push_chunk(chunk)

    def _push_chunk(self, chunk: bytes) -> None:
        StreamReader.feed_data(self, chunk)
        if self._http_chunk_splits is not None:
            self.end_http_chunk_receiving()


class _FailingStreamReader(TeeStreamReader):
    """Raises its deferred exception if the caller empties the buffer before the exception is set."""

    __slots__ = ()

    async def _wait(self, func_name: str) -> None:
        if tee := _tees_by_reader_id.get(id(self)):
            raise tee.error_arguments[0]
        await super()._wait(func_name)


def install_tee(response: Any, attempt: Attempt | None, usage_filter: UsageChunkFilter | None) -> None:
    """Pass the body of `response`, including what has arrived already, through `attempt` and `usage_filter`."""
    reader = response.content
    if response._body is not None:  # read by a middleware, or to check for a rejection
        if attempt:
            attempt.feed(response._body)
            attempt.finish(BODY_READ)
        if usage_filter:
            response._body = filter_body(response._body)
    elif reader.exception() or reader.at_eof() or (reader.is_eof() and not usage_filter):
        if attempt:
            attempt.feed(b"".join(getattr(reader, "_buffer", ())))
            _finish_with_error(attempt, reader, reader.exception())
    else:
        _replay_buffer(response, attempt, usage_filter)


def restore_content(response: Any) -> None:
    """Make the body that `response.read()` has consumed readable from `response.content` again."""
    if body := response._body:
        response.content._buffer.append(body)
        response.content._size += len(body)
        response._body = None


def _replay_buffer(response: Any, attempt: Attempt | None, usage_filter: UsageChunkFilter | None) -> None:
    reader = response.content
    if not hasattr(response, "_tokenbook_registration"):
        response._tokenbook_registration = _Registration(reader)
    tee = response._tokenbook_registration.tee
    reader.__class__ = TeeStreamReader
    # An inner layer's attempt has been fed the buffered and the withheld chunks already.
    inner_attempt, inner_tail, tee.tail = tee.attempt, tee.tail, None
    tee.attempt, tee.usage_filter = attempt, usage_filter
    chunks, is_eof = list(reader._buffer), reader._eof
    if chunks:
        chunks[0] = chunks[0][reader._buffer_offset :]
    reader._buffer.clear()
    reader._size, reader._buffer_offset, reader._eof, reader.total_bytes = 0, 0, False, reader._cursor
    if reader._http_chunk_splits:
        reader._http_chunk_splits.clear()
    for chunk in chunks:
        reader.feed_data(chunk)
        if reader._http_chunk_splits is not None:
            reader.end_http_chunk_receiving()
    if inner_attempt:
        tee.attempt, tee.tail = inner_attempt, inner_tail
        for _ in range(len(inner_tail.chunks) if inner_tail else 0):
            inner_tail.chunks.append(process_chunk(None, usage_filter, inner_tail.chunks.popleft()))
    if is_eof:
        reader.feed_eof()


def _is_closed_by_caller(error: BaseException) -> bool:
    return type(error).__name__ == "ClientConnectionError"


def _finish_with_error(attempt: Attempt, reader: Any, error: BaseException | None) -> None:
    """aiohttp also signals a close with an exception, and closes the response when the total timeout expires."""
    if error is None:
        attempt.finish(BODY_READ)
    elif not _is_closed_by_caller(error):
        attempt.fail(error)
    elif getattr(reader._timer, "_cancelled", False):
        attempt.finish(Outcome("error", "TimeoutError"))
    else:
        attempt.finish(CLOSED)
