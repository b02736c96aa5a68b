"""Forwards an HTTP request to its upstream, as one attempt of the tap."""

from functools import partial

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict

from tokenbook.gateway import request_bodies
from tokenbook.gateway.failures import FailureIndex
from tokenbook.gateway.headers import is_claude_subscription
from tokenbook.gateway.responses import ResponseRelay
from tokenbook.gateway.upstreams import Upstream
from tokenbook.tap import admission
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.decompression import create_decompressor
from tokenbook.tap.encoding import encode_headers
from tokenbook.tap.guard import call_safely, start_safely_async
from tokenbook.tap.outcome import CLOSED
from tokenbook.tap.usage_option import FRAMING_HEADERS, REJECTION_STATUSES, UsageOption, create_usage_option
from tokenbook_schemas.limits import SUBSCRIPTION_SUFFIX


class HttpRelay:
    """One request. `target` is its path and query at the upstream, and `headers` are the ones to forward."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        request: web.BaseRequest,
        upstream: Upstream,
        target: str,
        headers: CIMultiDict[str],
    ) -> None:
        self._request, self._upstream, self._target, self._headers = request, upstream, target, headers
        self._url = upstream.build_url(target)
        self._send = partial(session.request, request.method, self._url, proxy=upstream.proxy, allow_redirects=False)

    async def forward_request(self, failures: FailureIndex) -> web.StreamResponse:
        """Raises `Refused`, `GatewayError`, or one of `UPSTREAM_ERRORS` if no response has begun."""
        request, upstream, headers = self._request, self._upstream, self._headers
        get_headers = partial(encode_headers, headers)
        resolved = call_safely(
            admission.resolve_route, upstream, request.method, upstream.host, upstream.port, self._target, get_headers
        )
        if resolved is None:  # a free endpoint, such as a file upload, whose body may be too large to buffer
            return await self._send_unmetered(request.content if request.body_exists else None)
        body = content = await request_bodies.read_body(request)
        if content_encoding := headers.get(hdrs.CONTENT_ENCODING):
            content = request_bodies.decompress_body(body, content_encoding)
        failure = failures.pop_failure(self._url, headers, body)
        is_subscription = upstream.provider == "anthropic" and is_claude_subscription(headers)
        biller = resolved[0].provider + SUBSCRIPTION_SUFFIX if is_subscription else None
        admit_request = partial(admission.admit_request, *resolved, get_headers, content, None, failure, biller=biller)
        attempt = await start_safely_async(admit_request)
        if attempt is None:
            return await self._send_unmetered(body or None)
        try:
            return await self._send_metered(attempt, body)
        except Exception as error:
            if request.transport and not request.transport.is_closing():  # else a write to the client has failed
                call_safely(attempt.fail, error)
            raise
        finally:
            call_safely(attempt.finish, CLOSED)
            if attempt.event and attempt.event.get("status") != "ok":
                failures.add_failure(attempt, self._url, headers, body)

    async def _send_unmetered(self, data: bytes | aiohttp.StreamReader | None) -> web.StreamResponse:
        async with self._send(headers=self._headers, data=data) as response:
            return await ResponseRelay(response).send_response(self._request)

    async def _send_metered(self, attempt: Attempt, body: bytes) -> web.StreamResponse:
        """Leaving a response's block closes the upstream connection, unless the body was read to its end."""
        if attempt.needs_include_usage:
            headers = self._headers.copy()
            for name in FRAMING_HEADERS:
                headers.popall(name, None)
            if option := call_safely(create_usage_option, attempt, lambda: encode_headers(headers)):
                async with self._send(headers=headers, data=option.body) as response:
                    option.body = b""  # a second copy of the prompt, which would last as long as the stream
                    error_body = await response.content.read() if response.status in REJECTION_STATUSES else b""
                    if error_body:
                        call_safely(_check_rejection, option, response, error_body)
                    if not option.is_rejected:
                        relay = ResponseRelay(response, attempt, hides_usage=True)
                        return await relay.send_response(self._request, error_body)
        async with self._send(headers=self._headers, data=body or None) as response:
            return await ResponseRelay(response, attempt).send_response(self._request)


def _check_rejection(option: UsageOption, response: aiohttp.ClientResponse, error_body: bytes) -> None:
    decompress = create_decompressor(response.headers.get(hdrs.CONTENT_ENCODING, "").encode())
    option.check_rejection(decompress(error_body) if decompress else error_body)
