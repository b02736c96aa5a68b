"""Hands a stream's chunks to a callback as aiohttp parses them, so that no task wakes up for each token.

The reader's class is replaced, since its `__slots__` allow no new attribute.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiohttp import StreamReader

_callbacks: dict[StreamReader, Callable[[bytes], bool]] = {}


class _ForwardingReader(StreamReader):
    __slots__ = ()

    def feed_data(self, data: bytes, size: int = 0) -> bool:
        # A task waits only after it has handled all earlier data, so the order is kept.
        is_forwarded = self._waiter is not None and _callbacks[self](data)
        return False if is_forwarded else super().feed_data(data)


@contextmanager
def forward_chunks(reader: StreamReader, callback: Callable[[bytes], bool]) -> Iterator[None]:
    """If `callback` returns False, the task that reads from `reader` receives the chunk."""
    _callbacks[reader], reader.__class__ = callback, _ForwardingReader
    try:
        yield
    finally:
        reader.__class__ = StreamReader
        del _callbacks[reader]
