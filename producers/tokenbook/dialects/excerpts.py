"""Removes the generated content from a chat completion, so that the rest can be journaled and parsed later.

A response qualifies only if its excerpt parses to the same usage, and has no text but identifiers. That excludes an
error, an unknown string or array outside `choices`, and a response without input tokens, whose event needs the request
for an estimate.
"""

import re

from tokenbook.dialects.base import ResponseState
from tokenbook.dialects.call_events import build_call_events
from tokenbook.dialects.documents import parse_complete_body
from tokenbook.dialects.providers.openai import CHAT
from tokenbook.dialects.routes import Route
from tokenbook.dialects.skipping import ARRAY_REGEX, MAX_SKIPPED_BYTES
from tokenbook.dialects.values import EventFields

# Explicit character sets are several times faster than `\w` and `\d`.
_IDENTIFIER = r'(?:id|object|model|service_tier|system_fingerprint)": ?"[!#-\[\]-~]{0,128}+"'
_KEY = r'[a-zA-Z0-9_]{1,64}+":'
_SCALAR_MEMBER = rf'(?:{_KEY} ?[0-9nul]++|{_IDENTIFIER}),[ \n]*+"'
_LITERALS = r"[ \n{},0-9.eE+nultrfas-]*+"
_COMPLETION = re.compile(
    (
        rf'(\{{[ \n]*+"(?:{_SCALAR_MEMBER})*+choices": ?){ARRAY_REGEX}(,[ \n]*+"(?:{_SCALAR_MEMBER})*?'
        rf'usage": ?\{{[ \n]*+"(?:{_SCALAR_MEMBER})*?prompt_tokens": ?[1-9][0-9]{{0,8}}+,{_LITERALS}'
        rf'(?:"(?:{_KEY}(?! ?")|{_IDENTIFIER}){_LITERALS})*+)'
    ).encode()
)


def supports_excerpts(route: Route) -> bool:
    return route.dialect is CHAT and route.role == "call" and route.job_id is None and route.is_model_server


def extract_excerpt(body: bytes) -> bytes | None:
    """Return `body` with empty `choices` and without whitespace, or None if it must be parsed in full."""
    match = _COMPLETION.fullmatch(body) if len(body) < MAX_SKIPPED_BYTES and b'"error"' not in body else None
    return match and b"[]".join(match.groups()).translate(None, b" \n")


def build_excerpt_events(event: EventFields, excerpt: bytes) -> list[EventFields]:
    """`event` has the fields of a successful call that do not come from the response body."""
    state = ResponseState(event["provider"], {})
    parse_complete_body(CHAT, state, excerpt)
    return build_call_events(event, CHAT, "call", state, None, b"")
