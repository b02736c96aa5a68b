"""Computes an upper bound of an event's cost, from rates that the console sends for the models in use."""

from collections.abc import Mapping
from decimal import Decimal
from itertools import islice
from math import ceil
from typing import Any

from tokenbook.dialects.values import to_label
from tokenbook_schemas.budget_protocol import MAX_RATES_PER_REQUEST, NANOUSD_PER_USD, RATE_KEY_FIELDS
from tokenbook_schemas.limits import ERROR_NOT_SENT

type Event = Mapping[str, Any]
type Rates = Mapping[str, float]
"""10^-9 dollars for one of each unit. Empty for an unpriced model."""
type RateKey = tuple[Any, ...]
"""The values of `RATE_KEY_FIELDS`, and the bit length of the input token count, which selects the context tier."""

MAX_CACHED_RATES = 1000
RATES_TTL_SECONDS = 60.0
_CEILING_UNIT_COST = NANOUSD_PER_USD  # for a call with units other than tokens
_BILLABLE_ERROR_STATUSES = (408, 499, 502, 504, 524)
_CEILING_RATES: Rates = frozendict(input_tokens=150_000, output_tokens=600_000)  # $150 and $600 per million
_MIN_SIZE_BITS = 14


class RateCache:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._entries: dict[RateKey, tuple[Rates, float]] = {}
        self.missing_keys: dict[RateKey, None] = {}

    def find_rates(self, event: Event, now: float) -> Rates | None:
        """Return None if the console has not sent the rates yet. Expired rates are used until it sends new ones."""
        get = event.get
        input_tokens = (get("billed_input_tokens") or 0) + (get("estimated_input_tokens") or 0)
        key = (*map(get, RATE_KEY_FIELDS), max(input_tokens.bit_length(), _MIN_SIZE_BITS))
        entry = self._entries.get(key)
        if (entry is None or now >= entry[1]) and len(self.missing_keys) < MAX_CACHED_RATES:
            self.missing_keys[key] = None
        return entry[0] if entry else None

    def list_requested_keys(self) -> list[RateKey]:
        return list(islice(self.missing_keys, MAX_RATES_PER_REQUEST))

    def store_rates(self, key: RateKey, rates: Rates, now: float) -> None:
        self.missing_keys.pop(key, None)
        self._entries.pop(key, None)
        self._entries[key] = rates, now + RATES_TTL_SECONDS
        if len(self._entries) > MAX_CACHED_RATES:
            del self._entries[next(iter(self._entries))]


def format_rate_key(key: RateKey) -> dict[str, Any]:
    labels = {name: text for name, value in zip(RATE_KEY_FIELDS, key, strict=False) if (text := to_label(value))}
    return labels | {"input_tokens": 2 ** key[-1] - 1}


def compute_provisional_cost(event: Event) -> int:
    """Return the cost of an event whose rates have not arrived."""
    cost, is_unpriced = compute_cost(event, _CEILING_RATES)
    return cost + _CEILING_UNIT_COST if is_unpriced and event.get("billed_units") else cost


def compute_cost(event: Event, rates: Rates) -> tuple[int, bool]:
    """Return the billed and estimated cost in 10^-9 dollars, and whether it counts as an unpriced call."""
    get, get_rate = event.get, rates.get
    input_rate, output_rate = get_rate("input_tokens", 0), get_rate("output_tokens", 0)
    input_tokens = (get("billed_input_tokens") or 0) + (get("estimated_input_tokens") or 0)
    output_tokens = (get("billed_output_tokens") or 0) + (get("estimated_output_tokens") or 0)
    cost = input_tokens * input_rate + output_tokens * output_rate
    if count := get("billed_cache_read_tokens"):
        cost += min(count, input_tokens) * (get_rate("cache_read_tokens", input_rate) - input_rate)
    if count := get("billed_cache_write_tokens"):
        cost += count * max(get_rate("cache_write_tokens", 0) - input_rate, 0)
    if count := get("billed_reasoning_tokens"):
        cost += count * max(get_rate("output_reasoning_tokens", 0) - output_rate, 0)
    is_unpriced = bool(
        (input_tokens and "input_tokens" not in rates) or (output_tokens and "output_tokens" not in rates)
    )
    if units := get("billed_units"):
        for unit, count in units.items():
            cost += count * get_rate(unit, 0)
            if count and unit not in rates and not unit.endswith("_tokens"):  # other tokens are part of the totals
                is_unpriced = True
    if get("status") == "ok":
        cost += get_rate("requests", 0)
    if (reported_usd := get("reported_cost_usd")) is not None:
        return max(ceil(cost), ceil(Decimal(reported_usd) * NANOUSD_PER_USD)), False
    if not cost and get("usage_state") == "missing":
        http_status = get("http_status") or 0
        is_rejected = http_status >= 400 and http_status not in _BILLABLE_ERROR_STATUSES
        is_unpriced = not is_rejected and get("error_type") != ERROR_NOT_SENT
    return ceil(cost), is_unpriced
