import random
from decimal import Decimal

import pytest

from tests.ledger.pricing.cards import build_card, compute_prices
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event
from tokenbook.budgets.rates import RateCache, compute_cost, format_rate_key
from tokenbook_ledger.budgets.enforcement.rate_bounds import RateBounds
from tokenbook_ledger.budgets.enforcement.results import RateKey
from tokenbook_ledger.pricing.card import to_epoch_us

OWN_CARD = """
[[discount]]
provider = "anthropic"
percent = 17

[[rate]]
provider = "openai"
model = "gpt-4o"
input_mtok = 3.1234
output_mtok = 1
"""
CALLS = [
    {"provider": "openai", "model": "gpt-4o"},
    {"provider": "openai", "model": "gpt-5", "service_tier": "priority"},
    {"provider": "anthropic", "model": "claude-sonnet-4-5", "billed_units": {"web_searches": 2}},
    {"provider": "google", "model": "gemini-2.5-pro"},
]


def generate_event(generator):
    input_tokens, output_tokens = generator.choice([900, 150_000, 210_000]), generator.randint(1, 5000)
    return generator.choice(CALLS) | {
        "status": "ok",
        "billed_input_tokens": input_tokens,
        "billed_cache_read_tokens": generator.randint(0, input_tokens // 2),
        "billed_cache_write_tokens": generator.choice([0, input_tokens // 3]),
        "billed_output_tokens": output_tokens,
        "billed_reasoning_tokens": generator.randint(0, output_tokens),
    }


@pytest.mark.parametrize("card_text", ["", OWN_CARD], ids=["list", "own"])
def test_a_process_never_prices_a_call_below_the_ledger(card_text):
    generator, bounds = random.Random(0), RateBounds(build_card(card_text))
    events = [generate_event(generator) for _ in range(100)]
    prices = compute_prices([make_usage_event(**event) for event in events], card_text)
    for event, (billed_usd, _) in zip(events, prices, strict=True):
        cache = RateCache()
        cache.find_rates(event, 0)
        key = RateKey(**format_rate_key(*cache.list_requested_keys()))
        cost, is_unpriced = compute_cost(event, bounds.compute_rates(key, to_epoch_us(DEFAULT_TIMESTAMP)))
        assert billed_usd <= Decimal(cost) / 10**9, event
        assert not is_unpriced
        if not card_text and event["billed_input_tokens"] < 1000:
            assert Decimal(cost) / 10**9 <= billed_usd * Decimal("1.1"), event


def test_rates_hide_discounts_and_round_own_rates_up():
    def compute_token_rates(provider, model, tenant=None):
        key = RateKey(provider=provider, model=model)
        rates = RateBounds(build_card(OWN_CARD)).compute_rates(key, to_epoch_us(DEFAULT_TIMESTAMP), tenant)
        return rates.get("input_tokens"), rates.get("output_tokens")

    assert compute_token_rates("anthropic", "claude-sonnet-4-5") == (3000, 15_000)
    assert compute_token_rates("openai", "gpt-4o") == (3200, 10_000)
    assert compute_token_rates("openai", "gpt-4o", tenant="acme") == (4096, 10_000)
    assert compute_token_rates("private", "own") == (None, None)
