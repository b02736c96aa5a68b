"""Lists the models in use, with the rates that their stored calls were charged."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.basis import PriceSource
from tokenbook_ledger.pricing.breakpoints import EPOCH_TIME_OF_WEEK_US, WEEK_US
from tokenbook_ledger.pricing.card import to_epoch_us
from tokenbook_ledger.pricing.tariff import Tariff, TariffKey
from tokenbook_ledger.pricing.timeline import Timeline
from tokenbook_ledger.pricing.units import COUNTERS, REQUESTS
from tokenbook_ledger.rates.repricing import IS_UNPRICED
from tokenbook_ledger.rates.sampling import EventSample, plan_event_sample
from tokenbook_ledger.reporting.dimensions import Filters, QueryBinder
from tokenbook_ledger.reporting.filters import MAX_FILTER_VALUES
from tokenbook_ledger.reporting.results import UsageRow
from tokenbook_ledger.reporting.usage import QUERY_LIMITS
from tokenbook_ledger.storage.database import Database

_SELECTOR_FIELDS = ("account", "requested_model", "service_tier", "speed", "region", "price_context")
# The dimensions of `Breakpoints.starts`, in its order.
_BREAKPOINT_EXPRESSIONS = (
    "toUnixTimestamp64Micro(ts)",
    f"(toUnixTimestamp64Micro(ts) + {EPOCH_TIME_OF_WEEK_US}) % {WEEK_US}",
    "toInt64(ifNull(billed_input_tokens, 0))",
)

type _CallGroup = Mapping[str, Any]
"""Stored calls that have the same tariff."""


class NetRates(NamedTuple):
    source: PriceSource
    usd_per_million: frozendict[str, Decimal] = frozendict()
    """By unit, after the discount."""
    discount_percent: Decimal = Decimal(0)

    @classmethod
    def from_tariff(cls, tariff: Tariff, units: Container[str]) -> NetRates:
        """Omit the list rates of units that are not in `units`, such as the fees of tools that no call used."""
        fractions = {rate.unit: rate.usd_per_unit * 10**6 for rate in tariff.rates if rate.own or rate.unit in units}
        usd_per_million = {unit: Decimal(usd.numerator) / usd.denominator for unit, usd in fractions.items()}
        discount_percent = tariff.rates[0].discount_percent if tariff.rates else Decimal(0)
        return cls(tariff.source, frozendict(usd_per_million), discount_percent)


@dataclass
class RateLine:
    """The calls of one model that have the same rates."""

    rates: NetRates
    is_for_new_calls: bool
    """The current card has these rates, and the latest stored calls had others."""
    calls: int = 0
    first_ts: datetime | None = None
    last_ts: datetime | None = None
    selectors: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The calls' values of each field that distinguishes them from the model's other calls."""
    is_long_context: bool = True
    """Each call's rates depend on its input token count."""


@dataclass(frozen=True)
class ModelRates:
    usage: UsageRow
    lines: list[RateLine]
    """In time order. They exclude the calls whose raw events have expired, or are not in the sample."""


class ChargedRates(NamedTuple):
    models: list[ModelRates]
    is_sampled: bool
    """Whether each model's `lines` are from a sample of its calls."""


def query_model_rates(db: Database, timeline: Timeline, period: Period, rows: Sequence[UsageRow]) -> ChargedRates:
    """`rows` are the usage of `period`, grouped by provider and model. The result has their order."""
    filters = {name: sorted({row[name] for row in rows}) for name in ("provider", "model")}
    filters = {name: values for name, values in filters.items() if len(values) <= MAX_FILTER_VALUES}
    sample = plan_event_sample(db, period, filters, "calls") if rows else EventSample([], is_complete=True)
    groups = _query_call_groups(db, timeline, sample, filters) if rows else {}
    models = [ModelRates(row, _build_lines(timeline, groups.get(_get_name(row), []))) for row in rows]
    return ChargedRates(models, not sample.is_complete)


def query_unpriced_units(db: Database, period: Period, provider: str, model: str) -> list[str]:
    """Return the keys of `billed_units` in a sample of the model's calls that lack all or part of their price."""
    binder, filters = QueryBinder(db), {"provider": [provider], "model": [model]}
    sample, condition = plan_event_sample(db, period, filters, "unpriced_calls"), binder.build_filter_condition(filters)
    sql = (
        f"SELECT arraySort(groupUniqArrayArray(mapKeys(billed_units))) FROM usage_events WHERE {condition}"
        f" AND {IS_UNPRICED} AND {sample.build_condition(binder)}"
    )
    return list(db.query_value(sql, binder.params))


def _get_name(row: UsageRow | _CallGroup) -> tuple[str, str]:
    return row["provider"], row["model"]


def _query_call_groups(
    db: Database, timeline: Timeline, sample: EventSample, filters: Filters
) -> dict[tuple[str, str], list[_CallGroup]]:
    """Group by every input of the tariff, with the numbers rounded to the breakpoints of all cards."""
    binder = QueryBinder(db)
    starts_by_card = [card.breakpoints.starts for card in timeline.cards.values()]
    intervals = [
        f"roundDown({expression}, {binder.bind_value(sorted(set().union(*starts)), 'Array(Int64)')})"
        for expression, *starts in zip(_BREAKPOINT_EXPRESSIONS, *starts_by_card, strict=True)
    ]
    keys = ", ".join([*TariffKey._fields, "rate_card"])
    sql = (
        f"SELECT {keys}, startsWith(price_basis, 'reported') AS is_reported, countIf(part = 0) AS calls,"
        " min(ts) AS first_ts, max(ts) AS last_ts, min(ifNull(billed_input_tokens, 0)) AS input_tokens,"
        " groupUniqArrayArray(mapKeys(billed_units)) AS units FROM usage_events WHERE status != 'refused'"
        f" AND {binder.build_filter_condition(filters)}"
        f" AND {sample.build_condition(binder)}"
        f" GROUP BY {keys}, is_reported, {', '.join(intervals)} ORDER BY last_ts"
    )
    groups: dict[tuple[str, str], list[_CallGroup]] = defaultdict(list)
    for group in db.query_rows(sql, binder.params, QUERY_LIMITS):
        groups[_get_name(group)].append(group)
    return groups


def _build_lines(timeline: Timeline, groups: Sequence[_CallGroup]) -> list[RateLine]:
    """`groups` must be in ascending order of `last_ts`."""
    lines: dict[tuple[NetRates, bool], RateLine] = {}
    latest_by_key = {}
    units = {REQUESTS, *COUNTERS.values()}.union(*(group["units"] for group in groups))
    for group in groups:
        key = TariffKey._make(group[name] for name in TariffKey._fields)
        card, timestamp_us = timeline.cards[group["rate_card"]], to_epoch_us(group["last_ts"])
        rates = NetRates.from_tariff(card.resolve_tariff_at(key, timestamp_us, group["input_tokens"]), units)
        is_long_context = rates != NetRates.from_tariff(card.resolve_tariff_at(key, timestamp_us), units)
        if group["is_reported"]:
            rates = NetRates(PriceSource.REPORTED)
        line = lines.setdefault((rates, False), RateLine(rates, is_for_new_calls=False))
        line.calls += group["calls"]
        line.first_ts, line.last_ts = min(line.first_ts or group["first_ts"], group["first_ts"]), group["last_ts"]
        _add_selectors(line, group, is_long_context)
        latest_by_key[key, is_long_context] = group, rates

    for (key, is_long_context), (group, charged_rates) in latest_by_key.items():
        rates = NetRates.from_tariff(_resolve_current_tariff(timeline, key, group), units)
        # Only an own rate has precedence over the cost that a biller reports.
        if rates != charged_rates and (not group["is_reported"] or rates.source is PriceSource.OWN):
            line = lines.setdefault((rates, True), RateLine(rates, is_for_new_calls=True))
            _add_selectors(line, group, is_long_context)
    _remove_shared_selectors(lines.values())
    return sorted(lines.values(), key=lambda line: line.first_ts or datetime.max.replace(tzinfo=UTC))


def _resolve_current_tariff(timeline: Timeline, key: TariffKey, group: _CallGroup) -> Tariff:
    """Keep the time of week and the size of `group`, so that only a change of the rates makes a difference."""
    card = timeline.current
    timestamp_us, *_ = card.breakpoints.round_call(to_epoch_us(datetime.now(UTC)), 0)
    _, time_of_week_us, size = card.breakpoints.round_call(to_epoch_us(group["last_ts"]), group["input_tokens"])
    return card.resolve_tariff(key, timestamp_us, time_of_week_us, size)


def _add_selectors(line: RateLine, group: _CallGroup, is_long_context: bool) -> None:
    line.is_long_context &= is_long_context
    for name in _SELECTOR_FIELDS:
        line.selectors[name].add(group[name])


def _remove_shared_selectors(lines: Iterable[RateLine]) -> None:
    """Remove each field that is empty in a line, or has the same values there as in all lines together."""
    selectors = [line.selectors for line in lines]
    for name in _SELECTOR_FIELDS:
        all_values = set().union(*(values[name] for values in selectors))
        for values in selectors:
            if values[name] in (all_values, {""}):
                del values[name]
