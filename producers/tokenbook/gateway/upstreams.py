"""The servers that the gateway forwards to, by the first segment of the request's path."""

import re
import urllib.request
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from yarl import URL

from tokenbook import settings
from tokenbook.tap import coverage

DEFAULT_UPSTREAMS = frozendict(
    {
        "anthropic": "https://api.anthropic.com",
        "cerebras": "https://api.cerebras.ai",
        "cohere": "https://api.cohere.com",
        "deepseek": "https://api.deepseek.com",
        "fireworks": "https://api.fireworks.ai",
        "google": "https://generativelanguage.googleapis.com",
        "groq": "https://api.groq.com",
        "mistral": "https://api.mistral.ai",
        "openai": "https://api.openai.com",
        "openrouter": "https://openrouter.ai",
        "perplexity": "https://api.perplexity.ai",
        "together": "https://api.together.xyz",
        "voyageai": "https://api.voyageai.com",
        "x-ai": "https://api.x.ai",
    }
)
_NAME_PATTERN = re.compile(r"[a-z0-9][\w.-]{0,63}(?:@[\w.-]{1,64})?", re.ASCII | re.IGNORECASE)
_PARENT_SEGMENT = re.compile(r"(?:^|[/\\])\.\.(?:[/\\;]|$)")


class Upstream:
    """To the tap, an upstream is a client that was passed to `wrap` with its provider and account."""

    def __init__(self, name: str, url: URL, proxy: str | None = None) -> None:
        provider, _, account = name.partition("@")
        self.name, self.url, self.proxy = name, url, proxy
        self.provider = provider.lower()
        self.host, self.port = url.raw_host or "", url.explicit_port
        self.base_path = url.raw_path.rstrip("/")
        self.owners: coverage.Owners = {self.host: {None: coverage.Owner(self.provider, account or None)}}
        setattr(self, coverage.OWNERS_ATTRIBUTE, self.owners)
        self._origin = str(url.origin())

    def build_url(self, target: str) -> URL:
        """`target` is a raw path and query, and starts with a slash."""
        return URL(self._origin + target, encoded=True)


def resolve_upstreams(entries: Iterable[str] = ()) -> dict[str, Upstream]:
    """Return the defaults, `TOKENBOOK_GATEWAY_UPSTREAMS` and `entries`, by lower-case name. Raises `ValueError`."""
    upstreams = {name: _create_upstream(name, url) for name, url in DEFAULT_UPSTREAMS.items()}
    for source in ((settings.read_variable("GATEWAY_UPSTREAMS") or "").replace(",", " ").split(), entries):
        configured: dict[str, Upstream] = {}
        for entry in source:
            name, _, url = entry.partition("=")
            upstream = _create_upstream(name.strip(), url.strip())
            if configured.setdefault(upstream.name.lower(), upstream).url != upstream.url:
                raise ValueError(f"the upstream {upstream.name} has two URLs; name one {upstream.provider}@ACCOUNT")
        upstreams |= configured
    return upstreams


def _create_upstream(name: str, url: str) -> Upstream:
    """An error does not quote `url`, which may contain a key."""
    if not (url and _NAME_PATTERN.fullmatch(name)):
        raise ValueError("an upstream must be NAME=URL, as in azure=https://example.openai.azure.com")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not settings.has_address(parts):
        raise ValueError(f"the URL of the upstream {name} must start with https:// or http://, followed by a host")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError(f"the URL of the upstream {name} may hold no user name, password, query or fragment")
    uses_proxy = parts.scheme == "https" and not urllib.request.proxy_bypass(parts.netloc)
    proxy = urllib.request.getproxies().get("https") if uses_proxy else None
    return Upstream(name, URL(url), f"http://{proxy}" if proxy and "://" not in proxy else proxy)


def split_target(request_target: str) -> tuple[str, str]:
    """Split `/NAME/rest?query` into the lower-case name and `/rest?query`."""
    path, separator, query = request_target.partition("?")
    name, slash, rest = path[1:].partition("/")
    return unquote(name).lower(), slash + rest + separator + query


def has_parent_segment(target: str) -> bool:
    """Whether `target` could leave the upstream's base path, or name another endpoint than the one that is metered."""
    return _PARENT_SEGMENT.search(unquote(target.partition("?")[0])) is not None
