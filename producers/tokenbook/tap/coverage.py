"""Which clients are metered, and the providers and accounts that the user has configured for them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from tokenbook.settings import has_address
lazy from tokenbook.dialects.routes import Route

OWNERS_ATTRIBUTE = "_tokenbook_owners"
"""The attribute of a wrapped HTTP client that holds its `Owners`."""

all_clients_metered = False
deferrable_routes: dict[object, Route] = {}
"""By URL, the routes of clients that are not wrapped for `httpx_deferral`. They depend on `_gateways`."""
_gateways: dict[tuple[str, int | None], str] = {}


class Owner(NamedTuple):
    provider: str | None = None
    account: str | None = None


type Owners = dict[str | None, dict[int | None, Owner]]
"""Keyed by host, then by the hash of the API key: SDK clients with different accounts can share one HTTP client."""


def configure_gateways(hosts: Mapping[str, str]) -> None:
    """Replace the mapping of private gateways to billing providers with `hosts`: `{"host[:port]": "provider"}`."""
    global _gateways, deferrable_routes
    gateways = {}
    for address, provider in hosts.items():
        url = urlsplit(address.strip() if "//" in address else f"//{address.strip()}")
        if not (has_address(url) and isinstance(provider, str) and provider.strip()):
            raise ValueError('hosts maps one "host" or "host:port" to a provider: {"llm.internal:8443": "openai"}')
        gateways[url.hostname or "", None if url.port in (80, 443) else url.port] = provider.strip().lower()
    _gateways = gateways
    deferrable_routes = {}  # replaced last, so that a route from the previous gateways cannot enter it


def get_gateway_provider(host: str, port: int | None) -> str | None:
    return (_gateways.get((host, port)) or _gateways.get((host, None))) if _gateways else None


def is_dedicated_address(owners: Owners | None, host: str, port: int | None) -> bool:
    """False if the provider was set for every host of a wrapped client, or for every port of the local machine."""
    if host in (owners or ()) or (host, None if port in (80, 443) else port) in _gateways:
        return True
    return (host, None) in _gateways and host not in ("localhost", "127.0.0.1", "::1")


def find_owner(owners: Owners, host: str, get_headers: Callable[[], Mapping[bytes, bytes]]) -> Owner:
    by_key = owners.get(host) or owners.get(None)
    if not by_key:
        return Owner()
    if len(by_key) == 1:
        return next(iter(by_key.values()))
    hashes = (hash(value.removeprefix(b"Bearer ")) for value in get_headers().values())
    return next((by_key[key] for key in hashes if key in by_key), None) or by_key.get(None) or Owner()
