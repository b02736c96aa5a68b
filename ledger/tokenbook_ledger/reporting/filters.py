"""The keys and values of filters. The CLI imports this module at start-up, so it loads no database client."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenbook_ledger.errors import UserError
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.rules import FIELD_VALUES

type Filters = Mapping[str, Sequence[str]]
"""The accepted values under the key `NAME`, and the excluded values under `NAME!`.

The empty string stands for "no value", so `{"user_id!": [""]}` selects the events that have a user.
"""

MAX_FILTER_VALUES = 1000
NEGATION_SUFFIX = "!"
COST_GAP = "cost_gap"
COST_GAP_MEASURES = frozendict(
    unpriced="unpriced_calls",
    missing_usage="missing_usage_calls",
    partial_usage="partial_usage_calls",
    approximate="approximate_calls",
)
"""Each value of `cost_gap`, and the measure that counts the events that it selects."""
ENUMERATED_VALUES = frozendict(FIELD_VALUES, streamed=("true", "false"), cost_gap=tuple(COST_GAP_MEASURES))
PRICE_STATE_FIELDS = ("status", "usage_state", "price_basis", "rate_card")
"""Fields in which users look for a value of `cost_gap`."""
_TIME_EXAMPLES = frozendict(
    month="2027-01", week="2027-01-04", day="2027-01-31", hour="2027-01-31T09:00:00Z", minute="2027-01-31T09:30:00Z"
)
_TAG_PATTERN = re.compile(r"tags?(?:[.:](.+)|\[(.+)\])", re.DOTALL)


class FilterKey(NamedTuple):
    name: str
    is_negated: bool


def parse_filter_key(key: str) -> FilterKey:
    return FilterKey(key.removesuffix(NEGATION_SUFFIX), key.endswith(NEGATION_SUFFIX))


def build_filter_key(name: str, *, is_negated: bool = False) -> str:
    """A tag whose key ends in `!` is written as `tags[KEY]`, which cannot be mistaken for a negation."""
    if name.endswith(NEGATION_SUFFIX):
        name = f"tags[{parse_tag_key(name) or name}]"
    return name + NEGATION_SUFFIX * is_negated


def parse_tag_key(name: str) -> str | None:
    """Return KEY if `name` is `tags.KEY` or `tags[KEY]`."""
    return match[1] or match[2] if (match := _TAG_PATTERN.fullmatch(name)) else None


def check_filter_value(name: str, value: str) -> None:
    """Reject a value that no event can have, which would otherwise return a misleading total of zero."""
    if not value:
        return
    # An event without a price has a `price_basis` such as `unpriced:unknown_model`, never only `unpriced`.
    if name in PRICE_STATE_FIELDS and value in COST_GAP_MEASURES:
        raise UserError(f"The filter is not a valid {name}. Use `{COST_GAP}={value}`.")
    if name in ENUMERATED_VALUES and value not in ENUMERATED_VALUES[name]:
        raise UserError(f"The filter is not a valid {name}. {format_choices_hint(value, ENUMERATED_VALUES[name])}")
    if (example := _TIME_EXAMPLES.get(name)) and not re.fullmatch(re.sub(r"\d", "[0-9]", example), value):
        raise UserError(f"The filter is not a valid {name}. Write it as {example}, or use `from` and `to`.")
