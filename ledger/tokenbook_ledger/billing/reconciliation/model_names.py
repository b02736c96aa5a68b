"""Normalizes model names, so that a bill's names match the ledger's."""

import re
from collections.abc import Collection, Sequence
from functools import cache, lru_cache

from genai_prices.data import providers as listed_providers

from tokenbook_ledger.billing.bills.lines import CLOUD_PROVIDERS, FEE, TOOL_CLASSES, BillLine
from tokenbook_ledger.pricing import names

_IGNORED_WORDS = frozenset({"latest", "preview", "instruct", "maas"})
_KEY_ALIASES = frozendict(
    whisper1="whisper",
    gpt35turbo="gpt3.5turbo",
    embeddingada="textembeddingada",
    titanembedding="titanembedtext",
    ada="textembeddingada",
)


@lru_cache(maxsize=16_384)
def build_model_key(name: str) -> str:
    """Return one key for `Claude Haiku 3.5`, `claude-3-5-haiku-20241022` and `us.anthropic.claude-3-5-haiku-v1:0`."""
    name = re.sub(r"[\s_]+", "-", re.sub(r"\(.*\)|:(free|nitro|floor|online|thinking)$", "", name.lower()).strip())
    base_name = names.get_base_model_name(re.sub(r"(?<=\db)-\d:\d$", "", name))  # as in `openai.gpt-oss-120b-1:0`
    words = [word for word in re.findall(r"[^\W\d]+|\d+", base_name) if word not in _IGNORED_WORDS]
    if words[:1] == ["claude"]:
        words.sort(key=str.isdigit)
    key = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words)).replace(" ", ".")
    key = re.sub(r"(?<=\d)\.0(?!\d)", "", key)
    return _KEY_ALIASES.get(key, key)


def build_display_names(provider: str, lines: Sequence[BillLine], ledger_models: set[str]) -> dict[str, str]:
    """Map each model name to its display name, which is the ledger's name if the ledger has the model."""
    bill_models = {line.model for line in lines if line.token_class not in (FEE, *TOOL_CLASSES)}
    is_cloud = provider in CLOUD_PROVIDERS
    ledger_names = {build_model_key(model): model for model in sorted(ledger_models, reverse=True)}
    keys = {name: _match_meter_key(name, ledger_names) for name in bill_models if is_cloud}
    keys = {name: build_model_key(name) for name in ledger_models | {line.model for line in lines}} | keys
    bill_names = {keys[model]: model for model in sorted(bill_models)}
    by_key = bill_names | ledger_names
    # Cloud meter names follow no fixed format, so if both sides have unmatched models, those are compared as one.
    if is_cloud and ledger_names.keys() - bill_names - {""} and bill_names.keys() - ledger_names:
        by_key |= dict.fromkeys(ledger_names.keys() ^ bill_names.keys(), "")
    return {name: by_key.get(key, name) for name, key in keys.items()}


def _match_meter_key(model: str, ledger_keys: Collection[str]) -> str:
    """Ignore the trailing words of `model` that no listed model has, if the rest is a model of the ledger.

    Clouds add such words for new endpoints and price bands. A word such as `mini` distinguishes models, and is kept.
    """
    words = model.split("-")
    while (key := build_model_key("-".join(words))) not in ledger_keys:
        if len(words) == 1 or not words[-1].isalpha() or words.pop().lower() in _load_listed_model_words():
            return build_model_key(model)
    return key


@cache
def _load_listed_model_words() -> frozenset[str]:
    model_ids = " ".join(model.id for provider in listed_providers for model in provider.models)
    return frozenset(re.findall(r"[a-z]+", model_ids.lower())) | {"ft"}
