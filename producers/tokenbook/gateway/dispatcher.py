"""Admits a request: finds its upstream, checks its token and reads its labels. Then a relay forwards it."""

import re
from collections.abc import Mapping
from functools import partial

import aiohttp
from aiohttp import hdrs, web

from tokenbook import attribution, faults
from tokenbook.budgets import BudgetExceeded
from tokenbook.gateway.access import TokenChecker
from tokenbook.gateway.connector import create_connector
from tokenbook.gateway.errors import GatewayError, build_error_response
from tokenbook.gateway.failures import FailureIndex
from tokenbook.gateway.headers import TOKEN_HEADER, copy_end_to_end_headers, pop_labels, read_default_labels
from tokenbook.gateway.http_relay import HttpRelay
from tokenbook.gateway.responses import UPSTREAM_ERRORS
from tokenbook.gateway.upstreams import Upstream, has_parent_segment, split_target
from tokenbook.gateway.websocket_relay import WebSocketRelay
from tokenbook_schemas.hints import suggest_close_match

MAX_HEADER_BYTES = 64 << 10
READ_BUFFER_BYTES = 32 << 10
_CONNECT_TIMEOUT_SECONDS = 10.0
_BUDGET_STATUS = 402
"""SDKs retry a 429, and not all of them read `x-should-retry`."""
_REMOTE_ORIGIN = re.compile(r"null$|https?://(?!(?:localhost|127\.0\.0\.1|\[::1\])(?::\d+)?$)")


class Dispatcher:
    def __init__(self, upstreams: Mapping[str, Upstream], tokens: TokenChecker | None, *, requires_token: bool) -> None:
        """Call in the event loop. `tokens` is None if tokens cannot be checked."""
        self._upstreams, self._tokens, self._requires_token = upstreams, tokens, requires_token
        self._failures = FailureIndex()
        self._connector = create_connector()
        self._create_session = partial(
            aiohttp.ClientSession,
            connector=self._connector,
            connector_owner=False,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=(hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT),
            timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_TIMEOUT_SECONDS),  # the client has its own
            read_bufsize=READ_BUFFER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._session = self._create_session()

    async def close(self) -> None:
        await self._session.close()
        await self._connector.close()

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        name, target = split_target(request.raw_path)
        upstream, tenant = self._upstreams.get(name), None
        try:
            tenant = await self._check_access(request)
            if upstream is None:
                raise self._build_unknown_upstream_error(name)
            return await self._forward_request(request, upstream, target, tenant)
        except GatewayError as raised:
            error = raised
        except BudgetExceeded as refusal:
            error = _build_budget_error(refusal, hides_spend=bool(tenant))
        except UPSTREAM_ERRORS as failure:  # its message has the URL, which may contain a key
            status = 504 if isinstance(failure, TimeoutError) else 502
            error = GatewayError(status, f"no response from the upstream {name}: {type(failure).__name__}.")
        return build_error_response(error, upstream.provider if upstream else "", target)

    async def _check_access(self, request: web.BaseRequest) -> str | None:
        """Return the tenant that the request's token is restricted to, if any."""
        token = request.headers.get(TOKEN_HEADER)
        if self._tokens and (token or self._requires_token):
            return await self._tokens.check_token(token)
        if (origin := request.headers.get(hdrs.ORIGIN)) and _REMOTE_ORIGIN.match(origin):
            raise GatewayError(403, f"a request from a web page on another host needs {TOKEN_HEADER}.")
        if token:
            faults.log_warning("gateway token", "%s is ignored, because TOKENBOOK_URL is not set", TOKEN_HEADER)
        return None

    async def _forward_request(
        self, request: web.BaseRequest, upstream: Upstream, target: str, tenant: str | None
    ) -> web.StreamResponse:
        if has_parent_segment(target):
            raise GatewayError(400, "the path may not have a `..` segment.")
        target = upstream.base_path + target
        target = target if target.startswith("/") else f"/{target}"
        headers = copy_end_to_end_headers(request.headers)
        labels = pop_labels(headers)
        if tenant:
            labels["tenant"] = tenant
        # Each request has its own task, so these variables end with it.
        attribution.fixed_labels.set(frozenset(labels))
        attribution.scope.set(attribution.ROOT_SCOPE.create_child(read_default_labels(headers)).create_child(labels))
        if request.headers.get(hdrs.UPGRADE, "").lower() == "websocket":
            return await WebSocketRelay(request, upstream, target, headers).forward_connection(self._create_session)
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return await HttpRelay(self._session, request, upstream, target, headers).forward_request(self._failures)

    def _build_unknown_upstream_error(self, name: str) -> GatewayError:
        hint = suggest_close_match(name[:64], self._upstreams)
        names = ", ".join(sorted(self._upstreams))
        example = "The base URL must start with an upstream's name, as in /openai/v1."
        return GatewayError(404, f"no upstream is named {name[:64]!r}.{hint} {example} The upstreams are: {names}.")


def _build_budget_error(refusal: BudgetExceeded, *, hides_spend: bool) -> GatewayError:
    """A budget may cover other tenants, whose spend a tenant's own token must not reveal."""
    if refusal.reason != "spent":
        return GatewayError(503, "the budget's remainder could not be confirmed in time. Try again later.")
    reset_notice = f"the budget is spent. It resets at {refusal.status.resets_at:%Y-%m-%d %H:%M} UTC."
    return GatewayError(_BUDGET_STATUS, reset_notice if hides_spend else str(refusal))
