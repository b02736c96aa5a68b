"""Reads what a gateway adds to any API's response: its cache status, its cost, and its upstream's region."""

from contextlib import suppress
from urllib.parse import urlsplit
lazy from hashlib import sha256

from tokenbook.dialects import hosts
from tokenbook.dialects.base import Headers, ResponseState
from tokenbook.dialects.usage import add_price_context, build_token_fields
from tokenbook.dialects.values import EventFields, Json, as_dict, sum_usd, to_label
from tokenbook_schemas.limits import CONTEXT_COST_SOURCE

_CLOUDFLARE_CACHE = b"cf-aig-cache-status"
_OPENROUTER_CACHE = b"x-openrouter-cache-status"
_CACHE_STATUS_HEADERS = (_CLOUDFLARE_CACHE, _OPENROUTER_CACHE, b"x-portkey-cache-status", b"helicone-cache")
_LITELLM_CACHE_KEY = b"x-litellm-cache-key"  # sent only for a hit
_LITELLM_COST = b"x-litellm-response-cost"
_LITELLM_CALL_ID = b"x-litellm-call-id"
_LITELLM_UPSTREAM = b"x-litellm-model-api-base"
_LITELLM_KEY_DIGEST_CHARS = 16
_ALL_HEADERS = frozenset(
    (*_CACHE_STATUS_HEADERS, _LITELLM_CACHE_KEY, _LITELLM_COST, _LITELLM_CALL_ID, _LITELLM_UPSTREAM)
)
_OWN_HEADERS = frozendict(cloudflare=frozenset((_CLOUDFLARE_CACHE,)), openrouter=frozenset((_OPENROUTER_CACHE,)))


def select_header_names(host: str, host_provider: str | None) -> frozenset[bytes]:
    """Return the gateway headers that apply at `host`. A provider bills a call whatever its internal gateways say."""
    if host_provider is None or hosts.is_forwarding_gateway(host):
        return _ALL_HEADERS
    return _OWN_HEADERS.get(host_provider, frozenset())


def read_body_cost(state: ResponseState, response: Json, raw_usage: Json) -> None:
    """Read the cost that LiteLLM adds to a stream's usage, or Vercel's where the usage object has none."""
    if "cost" in raw_usage:
        state.unverified_cost = raw_usage["cost"]
    metadata = response.get("provider_metadata") or response.get("providerMetadata")
    if metadata and state.usage:
        cost = as_dict(as_dict(metadata).get("gateway")).get("cost")
        add_cost(state.usage, cost, is_biller=state.provider == hosts.VERCEL)


def apply_headers(state: ResponseState, event: EventFields, headers: Headers) -> None:
    """`headers` are the gateway headers of a successful response."""
    if _is_cache_hit(headers):
        state.is_gateway_cache_hit = True
        return
    if upstream := headers.get(_LITELLM_UPSTREAM):
        state.region = state.region or _find_upstream_region(upstream, state.provider)
    # The gateway's cost includes the parts, and a later fetch of a job would replace it.
    if state.usage and state.usage_is_final and not (state.parts or state.job_id):
        if "streamed" not in event:  # a stream's headers are sent before its usage exists
            add_cost(state.usage, headers.get(_LITELLM_COST), is_biller=False)
        if _LITELLM_CALL_ID in headers:
            add_cost(state.usage, state.unverified_cost, is_biller=False)


def mark_cache_hit(event: EventFields) -> EventFields:
    """The body repeats an earlier response, whose id and usage do not belong to this call."""
    for name in ("response_id", "usage_flag"):
        event.pop(name, None)
    event.update(build_token_fields({}, 0, 0), usage_state="complete")
    add_price_context(event, "gateway_cache", "hit")
    return event


def _is_cache_hit(headers: Headers) -> bool:
    # A gateway may append its status to that of the stored response.
    statuses = (headers[name].rpartition(b",")[2].strip().upper() for name in _CACHE_STATUS_HEADERS if name in headers)
    has_cache_key = headers.get(_LITELLM_CACHE_KEY, b"") not in (b"", b"None")
    return has_cache_key or any(status in (b"HIT", b"SEMANTIC HIT") for status in statuses)


def _find_upstream_region(url: bytes, provider: str) -> str | None:
    with suppress(ValueError):
        parts = urlsplit(url.decode("latin-1"))
        if hosts.find_provider(host := parts.hostname or "", parts.path) == provider:
            return to_label(hosts.find_region(host, parts.path))
    return None


def add_cost(usage: EventFields, value: object, *, is_biller: bool) -> None:
    """A cost of 0 is ignored: a gateway also reports it for a model without a price, and for the user's own key."""
    if "reported_cost_usd" in usage or isinstance(value, bool) or not isinstance(value, bytes | str | float | int):
        return
    with suppress(ValueError, OverflowError):
        if (amount := float(value)) and (cost := sum_usd(amount)):
            usage["reported_cost_usd"] = cost
            if not is_biller:
                add_price_context(usage, CONTEXT_COST_SOURCE, "gateway")


def hash_litellm_key(api_key: str) -> str:
    """Return the tag `key` of a key without an alias. LiteLLM hashes only a JWT or a key that starts with `sk-`."""
    return sha256(api_key.encode()).hexdigest()[:_LITELLM_KEY_DIGEST_CHARS]
