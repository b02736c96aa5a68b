"""Compares every model's price, without the supplement, with genai-prices' `calc_price`, which is the test oracle."""

import random
from collections import Counter
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from functools import partial

import pytest
from genai_prices import Usage, calc_price, types
from genai_prices.data import providers
from genai_prices.data_units import unit_data

from tests.ledger.pricing.cards import compute_prices, load_plain_list
from tests.support.ledger import make_usage_event
from tokenbook_ledger.pricing.units import COUNTERS

CALLS_PER_PRICE = 5
UNIT_BY_PRICE_KEY = {unit.get("price_key", name): name for name, unit in unit_data.items()}
DIMENSIONS = {name: unit["dimensions"].items() for name, unit in unit_data.items()}
CONTEXTS = [
    ({}, {}),
    ({"service_tier": "default"}, {}),
    ({"service_tier": "batch"}, {"processing": "batch"}),
    ({"service_tier": "flex"}, {"service_tier": "flex"}),
    ({"service_tier": "ON_DEMAND_PRIORITY"}, {"service_tier": "priority"}),
    ({"service_tier": "fast"}, {"service_tier": "fast"}),
    ({"service_tier": "ultrafast"}, {"service_tier": "ultrafast"}),
    ({"speed": "fast"}, {"speed": "fast"}),
]


def list_literal_names(clause):
    if isinstance(clause, types.ClauseOr):
        return [name for part in clause.or_ for name in list_literal_names(part)]
    return [] if isinstance(clause, types.ClauseRegex | types.ClauseAnd) else list(vars(clause).values())


def list_prices(model):
    prices = model.prices if isinstance(model.prices, list) else [types.ConditionalPrice(prices=model.prices)]
    return [*prices, *(model.price_variants or ())]


def generate_timestamp(rng, model):
    """Return a random timestamp, often on or just before a change in the model's price."""
    timestamp = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=rng.uniform(0, 4 * 365 * 86_400))
    match rng.choice([None, *(price.constraint for price in list_prices(model))]):
        case types.StartDateConstraint(start_date=day):
            timestamp = datetime.combine(day, time(), UTC)
        case types.TimeOfDateConstraint(start_time=start, end_time=end):
            timestamp = datetime.combine(timestamp, rng.choice([start, end]))
    return timestamp - rng.choice([timedelta(0), timedelta.resolution])


def generate_counts(rng, model):
    """Return consistent inclusive counts, often on the threshold of a context tier."""
    prices = [item for price in list_prices(model) for item in vars(price.prices).items()]
    units = {UNIT_BY_PRICE_KEY[key] for key, _ in prices} - {"requests"} or {"input_tokens"}
    if "output_tokens" in units:
        units.add("output_reasoning_tokens")
    leaves = {
        unit: Decimal(rng.randint(1, 30_000)) / 1000 if "seconds" in unit else rng.randint(1, 10 ** rng.randint(1, 6))
        for unit in sorted(units)
    }
    counts = {
        unit: sum(count for part, count in leaves.items() if DIMENSIONS[unit] <= DIMENSIONS[part]) for unit in leaves
    }
    starts = [tier.start for _, price in prices for tier in getattr(price, "tiers", ())]
    if starts and rng.random() < 0.7:
        counts["input_tokens"] = max(counts["input_tokens"], rng.choice(starts) + rng.randint(0, 1))
    return counts


def build_event(provider, name, timestamp, counts, fields):
    counters = {field: counts.get(unit) for field, unit in COUNTERS.items()}
    units = {unit: float(count) for unit, count in counts.items() if unit not in COUNTERS.values()}
    return make_usage_event(provider=provider, model=name, ts=timestamp, billed_units=units, **counters, **fields)


def has_tier_rates(result, timestamp, context):
    return any(result.model is model for model in result.provider.models) and any(
        variant.when == context and (variant.constraint is None or variant.constraint.active(timestamp))
        for variant in result.model.price_variants or ()
    )


def find_tier_timestamp(result, timestamp, context):
    """A tier that is listed only from a later day is priced as on that day, if the standard price is the same."""
    days = {
        getattr(variant.constraint, "start_date", timestamp.date()) for variant in result.model.price_variants or ()
    }
    later = (datetime.combine(day, timestamp.timetz()) for day in sorted(days) if day >= timestamp.date())
    get_standard_prices = result.model.get_prices
    for candidate in (timestamp, *later):
        if has_tier_rates(result, candidate, context) and get_standard_prices(candidate) == get_standard_prices(
            timestamp
        ):
            return candidate
    return timestamp


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_every_listed_model_matches_calc_price_and_fallbacks_are_flagged():
    rng = random.Random(5)
    by_id = {provider.id: provider for provider in providers}
    events, expected, tested_models = [], [], set()
    for provider in providers:
        fallback_models = [model for name in provider.fallback_model_providers or () for model in by_id[name].models]
        for model in [*provider.models, *fallback_models]:
            names = [name for name in [model.id, *list_literal_names(model.match)] if model.is_match(name)]
            for _ in range(CALLS_PER_PRICE * len(list_prices(model))):
                name = rng.choice(names)
                matched_model = provider.find_model(name, all_providers=providers)
                timestamp, counts = generate_timestamp(rng, matched_model), generate_counts(rng, matched_model)
                fields, context = rng.choice(CONTEXTS)
                oracle = partial(calc_price, Usage(**counts), name, provider_id=provider.id, price_context=context)
                tier_start = find_tier_timestamp(oracle(genai_request_timestamp=timestamp), timestamp, context)
                result = oracle(genai_request_timestamp=tier_start)
                rated = {UNIT_BY_PRICE_KEY[key] for key, rate in vars(result.model_price).items() if rate is not None}
                is_fully_priced = all(any(DIMENSIONS[other] <= DIMENSIONS[unit] for other in rated) for unit in counts)
                flags = {"tier_fallback"} if context and not has_tier_rates(result, timestamp, context) else set()
                flags = flags | (set() if is_fully_priced else {"unpriced_unit"}) if rated else {"empty_price"}
                cost = result.total_price.quantize(Decimal("1e-12")) if rated else None
                events.append(build_event(provider.id, name, timestamp, counts, fields))
                # Another model's pattern can match this name. Only then is `loose_match` allowed.
                allowed = {"parent_rate"} if matched_model is model else {"parent_rate", "loose_match"}
                expected.append((cost, flags, allowed, name))
                tested_models.add(id(result.model))

    basis_counts, prices = Counter(), compute_prices(events, list_prices=load_plain_list())
    for (cost, basis), (expected_cost, expected_flags, allowed, name) in zip(prices, expected, strict=True):
        flags = set(filter(None, basis.partition(":")[2].split(",")))
        assert (cost, flags - allowed) == (expected_cost, expected_flags), name
        basis_counts[basis] += 1
    assert tested_models == {id(model) for provider in providers for model in provider.models}
    assert min(basis_counts[basis] for basis in ("list", "list:tier_fallback", "unpriced:empty_price")) > 100
