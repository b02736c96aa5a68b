"""Maps the provider names in bills and spans to genai-prices' ids, and normalizes the names of provider accounts.

Pricing does not use this table. It reads the aliases stored in each rate card, so that past prices never change.
"""

import re

# Regular expressions for a provider's lower-case names.
_NAME_PATTERNS = frozendict(
    {
        "anthropic": r"anthropic",
        "arcee": r"arcee",
        "aws": r"aws|amazon|bedrock",
        "azure": r"microsoft|azure",
        "cohere": r"cohere",
        "deepseek": r"deepseek",
        "fireworks": r"fireworks",
        "github-copilot": r"(github[ _-])?copilot",
        "google": r"google|gcp|vertex|gemini",
        "groq": r"groq",
        "mistral": r"mistral",
        "moonshotai": r"moonshot",
        "novita": r"novita",
        "openai": r"open ?ai",
        "openrouter": r"open ?router",
        "perplexity": r"perplexity",
        "together": r"together",
        "voyageai": r"voyage",
        "x-ai": r"x[ ._-]?ai$",
        "zai": r"z[ ._-]?ai$",
        "zhipuai": r"zhipu",
    }
)
_AI_SUFFIX = r"([ ._-]?ai)?"
# Instrumentations append a product to these names in any form, as in `azure_openai` and `googlegenai`.
_SPAN_PREFIXES = frozendict(
    {name: _NAME_PATTERNS[name] for name in ("aws", "google", "mistral", "moonshotai", "together")}
    | {"azure": r"az\.|azure", "x-ai": r"x[_-]?ai"}
)


def _find_provider(name: str, end_pattern: str) -> str | None:
    """Return the id of the provider whose name starts `name` and is followed by `end_pattern`."""
    for provider, pattern in _NAME_PATTERNS.items():
        if re.match(f"({pattern}){_AI_SUFFIX}{end_pattern}", name):
            return provider
    return None


def is_known_provider(provider: str) -> bool:
    return provider in _NAME_PATTERNS


def normalize_provider_name(name: str) -> str:
    """Resolve a name in a bill: `Amazon Web Services, Inc.` is `aws`. A host name or unknown id is lower-cased."""
    name = " ".join(name.lower().split())
    return _find_provider(name, r"\b(?![-.:]\w)") or name


def normalize_span_provider(name: str) -> str:
    """Resolve a name in a span: `gcp.vertex_ai` is `google`. An unknown name is cut at its first dot."""
    name = name.lower()
    prefixed = (provider for provider, prefix in _SPAN_PREFIXES.items() if re.match(prefix, name))
    return _find_provider(name, r"(\.|$)") or next(prefixed, name.partition(".")[0])


def normalize_account(account: str) -> str:
    """Return the key by which accounts are compared. The views compute it as `lowerUTF8(trimBoth(account))`."""
    return account.strip(" ").lower()
