"""Estimates the cost of one call from the token counts of its prompt segments."""

from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import TypedDict

from tokenbook_console.estimate import rates
from tokenbook_console.estimate.prompt_file import PromptTokenCounts, count_prompt_file
from tokenbook_ledger.config_files import FilePath
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing import basis
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.card_file import load_card
from tokenbook_ledger.pricing.quote import quote_call
from tokenbook_ledger.rag import settings
from tokenbook_schemas.limits import MAX_LABEL_CHARS
from tokenbook_schemas.rag_settings import RagSettings
from tokenbook_schemas.segments import SEGMENTS

MAX_TOKENS = 10**9
_UNIT_BY_RATE_NAME = frozendict(input="input_tokens", cached="cache_read_tokens", output="output_tokens")

type Dollars = Decimal | float | str


class EstimateLine(TypedDict):
    unit: str
    quantity: Decimal
    estimated_cost_usd: Decimal | None


@dataclass(frozen=True)
class Estimate:
    k: int
    segments: dict[str, int]
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated_cost_usd: Decimal
    estimated_cost_per_1000_usd: Decimal
    lines: list[EstimateLine]
    context_window: int | None
    estimated_to_fit: bool | None
    provider: str | None
    model: str | None
    price_basis: str
    rate_card: str | None
    notes: list[str]
    covers: tuple[str, ...] = ("model",)


def estimate(
    *,
    prompt: FilePath | PromptTokenCounts | None = None,
    system: int = 0,
    tools: int = 0,
    history: int = 0,
    chunk_tokens: int = 0,
    k: int = 0,
    question: int = 0,
    output: int = 0,
    cached_prefix: bool = False,
    model: str | None = None,
    provider: str | None = None,
    tier: str = "",
    input_rate: Dollars | None = None,
    cached_rate: Dollars | None = None,
    output_rate: Dollars | None = None,
    card: FilePath | Card | None = None,
    ledger: rates.TariffLookup | None = None,
) -> Estimate:
    """The arguments are the options of `tokenbook estimate`. Raise `UserError` if no estimate can be made."""
    sizes = {"system": system, "tools": tools, "history": history, "question": question}
    _validate_sizes(sizes | {"chunk_tokens": chunk_tokens, "k": k, "output": output})
    if not isinstance(prompt, PromptTokenCounts):
        prompt = PromptTokenCounts(Counter()) if prompt is None else count_prompt_file(prompt, model)
    segments, model = prompt.segments.copy(), model or prompt.model
    segments.update(sizes, chunk=chunk_tokens * k)
    input_tokens = segments.total()
    if not 0 < input_tokens <= MAX_TOKENS:
        raise UserError(f"A design needs from 1 to {MAX_TOKENS:,} input tokens. Pass its sizes, or a prompt file.")
    if max(map(len, (model or "", provider or "", tier))) > MAX_LABEL_CHARS:
        raise UserError(f"A model, provider or tier may have at most {MAX_LABEL_CHARS} characters.")

    card = card if isinstance(card, Card) else load_card(card)
    provider, model = rates.resolve_provider_and_model(card, provider, model) if model else ("", "")
    prefix_tokens = segments["system"] + segments["tools"] + segments["history"] if cached_prefix else 0
    cached_tokens, notes = _estimate_cached_tokens(prefix_tokens, provider, model)
    explicit_rates = {"input": input_rate, "cached": cached_rate, "output": output_rate}
    explicit_card = _build_explicit_card(explicit_rates, cached_tokens, output, tier)
    if not (explicit_card or provider):
        if model:
            raise rates.build_unpriced_error(card, "", model)
        raise UserError("Pass a model, or input and output rates.")

    counts = {
        "billed_input_tokens": input_tokens,
        "billed_cache_read_tokens": cached_tokens,
        "billed_output_tokens": output,
    }
    # `card` supplies the context window even if explicit rates or the ledger supply the prices.
    quote = quote_call(card, provider, model, service_tier=tier or None, **counts) if provider else None
    context_window = quote.tariff.context_window if quote else None
    tariff = ledger(provider, model, tier, input_tokens) if ledger and not explicit_card else None
    if override_card := rates.build_card_from_tariff(tariff) if tariff else explicit_card:
        quote = quote_call(override_card, rates.EXPLICIT_RATES_ID, rates.EXPLICIT_RATES_ID, **counts)
    if quote is None or quote.billed_cost_usd is None or basis.UNPRICED in quote.price_basis:
        raise rates.build_unpriced_error(card, provider, model)
    price_basis = rates.EXPLICIT_RATES_ID if explicit_card else (tariff or quote).price_basis
    pricing_card_id = tariff.card if tariff else card.id
    return Estimate(
        k=k,
        segments={segment: segments[segment] for segment in SEGMENTS},
        input_tokens=input_tokens,
        cached_tokens=cached_tokens,
        output_tokens=output,
        estimated_cost_usd=quote.billed_cost_usd,
        estimated_cost_per_1000_usd=quote.billed_cost_usd * 1000,
        lines=[
            {"unit": line.unit, "quantity": line.quantity, "estimated_cost_usd": line.cost_usd} for line in quote.lines
        ],
        context_window=context_window,
        estimated_to_fit=input_tokens + output <= context_window if context_window else None,
        provider=provider or None,
        model=model or None,
        price_basis=price_basis,
        rate_card=None if explicit_card else pricing_card_id,
        notes=[*notes, *basis.describe_basis(price_basis)[1:], *([] if output else ["No output tokens are counted."])],
    )


def _validate_sizes(sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if type(size) is not int or not 0 <= size <= MAX_TOKENS:
            raise UserError(f"{name} must be an integer from 0 to {MAX_TOKENS:,}, not {size!r}.")
    if sizes["k"] and not sizes["chunk_tokens"]:
        raise UserError("k needs the size of a chunk in tokens.")


def _estimate_cached_tokens(prefix_tokens: int, provider: str, model: str) -> tuple[int, list[str]]:
    """Return the cached token count, and notes on the assumptions."""
    policy = settings.resolve_cache_policy(RagSettings(), provider, model) if prefix_tokens and model else None
    if policy and prefix_tokens < policy.minimum_tokens:
        return 0, [f"Nothing is cached: the prefix is under the model's minimum of {policy.minimum_tokens:,} tokens."]
    notes = ["Every call is assumed to hit the cache. Misses and cache writes cost more."] if prefix_tokens else []
    return policy.compute_readable_tokens(prefix_tokens) if policy else prefix_tokens, notes


def _build_explicit_card(usd_by_name: dict[str, Dollars | None], cached: int, output: int, tier: str) -> Card | None:
    """`cached` and `output` are token counts. Return None if no rate is set."""
    prices = {name: str(usd).strip().removeprefix("$") for name, usd in usd_by_name.items() if usd is not None}
    if not prices:
        return None
    for name, is_required in {"input": True, "cached": cached > 0, "output": output > 0}.items():
        if is_required and name not in prices:
            raise UserError(f"Explicit rates replace all of a model's rates, so the {name} rate is required too.")
    if tier:
        raise UserError("A tier selects among a model's rates, so it cannot be combined with explicit rates.")
    return rates.build_card_from_units({_UNIT_BY_RATE_NAME[name]: (usd, 10**6) for name, usd in prices.items()})
