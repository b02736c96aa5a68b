"""The pool of connections to upstreams."""

import asyncio
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError


class _UpstreamProtocol(ResponseHandler):
    def set_exception(self, exc: BaseException, *args: Any, **options: Any) -> None:
        """aiohttp does not pass a framing error in a body to the body's reader, which would then wait forever."""
        if isinstance(exc, HttpProcessingError) and self._payload and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError("the response body has invalid framing"))
        super().set_exception(exc, *args, **options)


def create_connector() -> aiohttp.TCPConnector:
    connector = aiohttp.TCPConnector(limit=0)
    connector._factory = partial(_UpstreamProtocol, loop=asyncio.get_running_loop())  # type: ignore[assignment]
    return connector
