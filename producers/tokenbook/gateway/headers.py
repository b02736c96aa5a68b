"""Selects the headers that pass through the gateway, and reads the attribution headers that do not."""

import re
from urllib.parse import unquote

from multidict import CIMultiDict, CIMultiDictProxy, istr

from tokenbook import attribution
from tokenbook.gateway.errors import GatewayError
from tokenbook_schemas.hints import suggest_close_match
from tokenbook_schemas.limits import VIA_GATEWAY, VIA_TAG

TOKEN_HEADER = istr("X-Tokenbook-Token")

_PREFIX = "x-tokenbook-"
_TAG_PREFIX = f"{_PREFIX}tag-"
_LABEL_BY_HEADER = frozendict({_PREFIX + name.replace("_", "-"): name for name in sorted(attribution.LABEL_NAMES)})
_CONNECTION = istr("Connection")
_HOP_BY_HOP_HEADERS = frozenset(
    (
        *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
        *("te", "trailer", "transfer-encoding", "upgrade", "host", "expect"),
    )
)
_TRACE_PARENT = re.compile(r"[0-9a-f]{2}-((?!0{32})[0-9a-f]{32})-")
_SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id")  # Claude Code's, and Codex's


def copy_end_to_end_headers(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """Omit the headers that describe one connection, including those that `Connection` lists."""
    copy, lower_names = headers.copy(), set(map(str.lower, headers))
    if len(lower_names) < len(headers):  # aiohttp's client keeps a repeated header only if its names are equal in case
        spellings: dict[str, str] = {}
        copy = CIMultiDict([(spellings.setdefault(name.lower(), name), value) for name, value in headers.items()])
    names = _HOP_BY_HOP_HEADERS & lower_names
    for name in (*names, *",".join(headers.getall(_CONNECTION, ())).replace(",", " ").split()):
        copy.popall(name, None)
    return copy


def pop_labels(headers: CIMultiDict[str]) -> attribution.Labels:
    """Remove every `X-Tokenbook-*` header, and return their labels. Raises `GatewayError`."""
    values: dict[str, str] = {}
    for name in dict.fromkeys(map(str.lower, headers)):
        if name.startswith(_PREFIX):
            header_values = set(headers.popall(name))
            if len(header_values) > 1:
                raise GatewayError(400, f"the header {name} has several values.")
            if name != "x-tokenbook-token" and (value := header_values.pop()):
                values[_get_label_name(name)] = _decode_value(name, value)
    values.pop(VIA_TAG, None)
    return attribution.normalize_labels(values)


def read_default_labels(headers: CIMultiDict[str]) -> attribution.Labels:
    """Return the gateway's own tag, and the labels in the headers that clients send without configuration."""
    trace_parent = _TRACE_PARENT.match(headers.get("traceparent", ""))
    session_id = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    values = {VIA_TAG: VIA_GATEWAY, "trace_id": trace_parent and trace_parent[1], "session_id": session_id}
    return attribution.normalize_labels(values)


def is_claude_subscription(headers: CIMultiDict[str]) -> bool:
    """Whether Claude Code sent the request with the OAuth token of a subscription, and not with an API key."""
    betas = ",".join(headers.getall("anthropic-beta", ()))
    return "oauth-" in betas and headers.get("user-agent", "").startswith("claude-cli/")


def _get_label_name(header: str) -> str:
    """An unknown header is an error: as a tag, a misspelled token header would store the token."""
    if label := _LABEL_BY_HEADER.get(header):
        return label
    if header.startswith(_TAG_PREFIX) and (key := header.removeprefix(_TAG_PREFIX)):
        return key.replace("-", "_")
    names = [known.removeprefix(_PREFIX) for known in (*_LABEL_BY_HEADER, TOKEN_HEADER.lower())]
    name = header.removeprefix(_PREFIX)
    hint = suggest_close_match(name, names).replace("mean ", f"mean {_PREFIX}")
    raise GatewayError(400, f"unknown header {header}.{hint} For a custom tag, send {_TAG_PREFIX}{name or 'KEY'}.")


def _decode_value(header: str, value: str) -> str:
    try:
        value.encode()  # aiohttp represents bytes that are not UTF-8 as surrogates
        return unquote(value, errors="strict")
    except UnicodeError:
        raise GatewayError(400, f"{header} is not UTF-8. Percent-encode it, as in M%C3%BCller.") from None
