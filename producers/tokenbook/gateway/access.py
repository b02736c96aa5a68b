"""Checks the ingest token of a request with the console, which is asked at most once per token and interval."""

import asyncio
import hashlib
from dataclasses import dataclass
from time import monotonic

from tokenbook import faults
from tokenbook.console_api import ConsoleApi, ConsoleApiError
from tokenbook.gateway.errors import GatewayError
from tokenbook.gateway.headers import TOKEN_HEADER

REFRESH_SECONDS = 5.0
_REFRESH_TIMEOUT_SECONDS = 1.0
_MAX_REJECTED_TOKENS = 1000
_MAX_PENDING_LOOKUPS = 1000
_MAX_TOKEN_CHARS = 1024
_INVALID_TOKEN = (401, f"the token in {TOKEN_HEADER} is not valid.")


@dataclass(slots=True)
class _Grant:
    tenant: str | None = None
    rejection: tuple[int, str] | None = None
    """The status and message, if the token may not be used."""
    expires_at: float = 0.0


class TokenChecker:
    """A token that was valid stays valid while the console is unreachable. Only a hash of each token is kept."""

    def __init__(self, console_url: str | None, own_token: str | None) -> None:
        """Without `console_url`, only `own_token` is valid."""
        self._console_url = console_url
        self._accepted: dict[bytes, _Grant] = {}
        self._rejected: dict[bytes, _Grant] = {}
        self._lookups: dict[bytes, asyncio.Task[_Grant]] = {}
        if own_token and not console_url:
            self._accepted[_hash_token(own_token)] = _Grant(expires_at=float("inf"))

    async def check_token(self, token: str | None) -> str | None:
        """Return the tenant that `token` is restricted to, if any. Raises `GatewayError`."""
        if not token:
            raise GatewayError(401, f"send an ingest token in {TOKEN_HEADER}.")
        digest = _hash_token(token)
        grant = self._accepted.get(digest) or self._rejected.get(digest)
        if grant is None or grant.expires_at < monotonic():
            lookup = self._start_lookup(token, digest)
            if grant is None or grant.rejection:
                grant = await asyncio.shield(lookup)
            elif grant.expires_at + REFRESH_SECONDS < monotonic():  # a token in constant use does not wait
                grant = await _wait_for_refresh(grant, lookup)
        if grant.rejection:
            raise GatewayError(*grant.rejection)
        return grant.tenant

    def _start_lookup(self, token: str, digest: bytes) -> asyncio.Task[_Grant]:
        if not (self._console_url and token.isascii() and token.isprintable() and len(token) <= _MAX_TOKEN_CHARS):
            raise GatewayError(*_INVALID_TOKEN)
        if digest not in self._lookups:
            if len(self._lookups) >= _MAX_PENDING_LOOKUPS and digest not in self._accepted:
                raise GatewayError(503, f"{_MAX_PENDING_LOOKUPS:,} other tokens are waiting to be checked.")
            self._lookups[digest] = asyncio.create_task(self._refresh_grant(self._console_url, token, digest))
        return self._lookups[digest]

    async def _refresh_grant(self, console_url: str, token: str, digest: bytes) -> _Grant:
        try:
            grant = await asyncio.to_thread(_fetch_grant, console_url, token)
        except ConsoleApiError as error:
            faults.log_warning("gateway tokens", "tokens cannot be checked (%s); check TOKENBOOK_URL", error)
            if digest not in self._accepted:
                return _Grant(rejection=(503, f"the console cannot check the token: {error}."))
            grant = self._accepted[digest]
        finally:
            del self._lookups[digest]
        grant.expires_at = monotonic() + REFRESH_SECONDS
        self._accepted.pop(digest, None)
        if len(self._rejected) >= _MAX_REJECTED_TOKENS:
            self._rejected.clear()
        (self._rejected if grant.rejection else self._accepted)[digest] = grant
        return grant


async def _wait_for_refresh(grant: _Grant, lookup: asyncio.Task[_Grant]) -> _Grant:
    """Return `grant` if the console is slow, and let later requests use it without waiting."""
    if (await asyncio.wait([lookup], timeout=_REFRESH_TIMEOUT_SECONDS))[0]:
        return lookup.result()
    grant.expires_at = monotonic() + REFRESH_SECONDS
    return grant


def _fetch_grant(console_url: str, token: str) -> _Grant:
    try:
        grant = ConsoleApi(console_url, token).fetch_json("/v1/tokens/current")
    except ConsoleApiError as error:
        if str(error) == "HTTP 401":
            return _Grant(rejection=_INVALID_TOKEN)
        raise
    if grant["scope"] not in ("ingest", "admin"):
        return _Grant(rejection=(403, f"the gateway requires the ingest scope; the token has {grant['scope']}."))
    return _Grant(grant["tenant"])


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
