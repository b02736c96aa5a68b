"""Estimates a request's tokens and cost before it is sent."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from pydantic_core import to_json

from tokenbook import faults
from tokenbook.dialects import token_heuristics
from tokenbook.dialects.request import add_completion_window
from tokenbook.dialects.values import as_dict, parse_json, to_count
from tokenbook.prompts import sampling
from tokenbook.prompts.profile import count_framing_tokens
from tokenbook.prompts.splitter import Block, split_prompt


class Price(NamedTuple):
    cost_usd: Decimal | None = None
    context_window: int | None = None


type Pricer = Callable[[Mapping[str, Any]], Price]
"""Takes an event's fields, with the tokens to price in its `billed_*` counters. It must not wait on the network."""


class RequestEstimate(NamedTuple):
    estimated_input_tokens: int
    output_cap: int | None
    context_window: int | None
    estimated_cost_usd: Decimal | None
    """Assumes no cache hits and `output_cap` tokens per completion. Without a cap, covers only the input."""

    @property
    def estimated_context_tokens(self) -> int:
        return self.estimated_input_tokens + (self.output_cap or 0)

    @property
    def estimated_to_fit(self) -> bool | None:
        """None if `context_window` is unknown."""
        return None if self.context_window is None else self.estimated_context_tokens <= self.context_window


class RequestSize(NamedTuple):
    input_tokens: int
    output_cap: int | None = None
    completion_count: int = 1
    pricing_options: Mapping[str, str] = frozendict()
    """The requested `service_tier`, `speed`, `region` and `price_context`."""
    is_single_prompt: bool = False
    """False if the request holds independent inputs, such as texts to embed, each with its own context window."""


def estimate_request(
    request: Mapping[str, Any],
    *,
    provider: str = "",
    region: str = "",
    pricer: Pricer | None = None,
    context_window: int | None = None,
) -> RequestEstimate:
    """Estimate `request`, a chat call's arguments in the OpenAI, Anthropic, Gemini or Bedrock format. Sends nothing."""
    if pricer and not provider:
        raise ValueError('a pricer needs a provider, as in provider="openai"')
    call_fields = {"provider": provider, "model": str(request.get("model") or request.get("modelId") or "")}
    if region:
        call_fields["region"] = region
    body = to_json(dict(request), exclude_none=True, serialize_unknown=True, bytes_mode="base64")
    return estimate_cost(measure_request(body, call_fields["model"]), call_fields, pricer, context_window)


def measure_request(body: bytes, model: str, *, is_single_prompt: bool = True) -> RequestSize:
    request = as_dict(parse_json(body))
    prompt = split_prompt(request) if is_single_prompt else None
    if not (prompt and prompt.blocks):
        return RequestSize(token_heuristics.estimate_input_tokens(body))
    input_tokens = sum(map(count_block_tokens, prompt.blocks)) + count_framing_tokens(prompt, model)
    options = {name: value for name in ("service_tier", "speed") if type(value := request.get(name)) is str}
    if type(region := request.get("inference_geo")) is str:
        options["region"] = region
    add_completion_window(options, request)
    return RequestSize(input_tokens, prompt.output_cap, to_count(request.get("n")) or 1, options, is_single_prompt=True)


def count_block_tokens(block: Block) -> int:
    if block.opaque:  # context that the provider stores has no text here, and counts as 0 tokens
        return token_heuristics.TOKENS_PER_ATTACHMENT if block.text else 0
    return sampling.count_text_tokens(block.text)


def estimate_cost(
    size: RequestSize, call_fields: Mapping[str, Any], pricer: Pricer | None, context_window: int | None = None
) -> RequestEstimate:
    max_output_tokens = (size.output_cap or 0) * size.completion_count
    max_usage = {"billed_input_tokens": size.input_tokens, "billed_output_tokens": max_output_tokens}
    price = compute_price({**call_fields, **size.pricing_options, **max_usage}, pricer)
    window = (context_window or price.context_window) if size.is_single_prompt else None
    return RequestEstimate(size.input_tokens, size.output_cap, window, price.cost_usd)


def compute_price(fields: Mapping[str, Any], pricer: Pricer | None) -> Price:
    try:
        return Price(*pricer(fields)) if pricer else Price()
    except Exception:
        faults.report_exception("a pricer")
        return Price()


def parse_usd(name: str, value: object) -> Decimal:
    with suppress(InvalidOperation):
        if (amount := Decimal(str(value))).is_finite() and amount >= 0:
            return amount
    raise ValueError(f'{name} must be an amount of dollars, such as "0.05", not {value!r}')


def validate_pricer(pricer: object) -> None:
    if pricer is not None and (not callable(pricer) or isinstance(pricer, type)):
        raise ValueError("pricer must be a callable instance, such as tokenbook_console.estimate.Pricer()")
