"""Identifies the provider that bills a call."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from tokenbook.dialects import hosts, routes
from tokenbook.dialects.values import EventFields
from tokenbook_console.otlp.attributes import get_int, get_string
from tokenbook_console.otlp.wire import Attributes

PROVIDER_NAMES = ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system", "ai.model.provider")
_ADDRESS_NAMES = ("server.address", "gen_ai.openai.api_base", "openai.api_base")


def resolve_biller(attributes: Attributes, vendor: str) -> EventFields:
    """Return the provider of the host, else `vendor`, and the region. As in the tap, an unknown host is its own id."""
    host, port, path = "", None, ""
    if address := get_string(attributes, *_ADDRESS_NAMES):
        with suppress(ValueError):
            if address.count(":") > 1 and not re.search(r"[/\[]", address):
                address = f"[{address}]"  # a bare IPv6 address
            url = urlsplit(address if "//" in address else f"//{address}")
            host, port, path = url.hostname or "", url.port or get_int(attributes, "server.port"), url.path
    host_provider = host and (hosts.find_provider(host, path) or routes.format_address(host, port))
    region = hosts.find_region(host, path)
    # Vertex and the Gemini API share a provider id, so pricing distinguishes them by the presence of a region.
    if not host and "vertex" in (get_string(attributes, *PROVIDER_NAMES) or "").lower():
        region = "global"
    return {"provider": get_declared_provider(attributes) or host_provider or vendor, "region": region}


def get_declared_provider(attributes: Attributes) -> str:
    return (get_string(attributes, "tokenbook.provider") or "").strip().lower()
