"""Queries metered usage by hour, and splits its cost by token class as a bill does."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from tokenbook_ledger.billing.billers import build_biller_join
from tokenbook_ledger.billing.bills import lines
from tokenbook_ledger.billing.bills.lines import TOKEN_CLASSES, ZERO
from tokenbook_ledger.frames import to_money
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.pricing import names, timeline
from tokenbook_ledger.pricing.card import Card, to_epoch_us
from tokenbook_ledger.pricing.tariff import TariffKey
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.refusals import HAS_USAGE_SQL
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import has_written_events
from tokenbook_ledger.storage.sources import retry_stale_reads

_TOOL_CLASS_BY_UNIT_PREFIX = frozendict(
    web_searches=lines.WEB_SEARCH,
    maps_searches=lines.MAPS_SEARCH,
    storage_searches=lines.FILE_SEARCH,
    retrieval_calls=lines.FILE_SEARCH,
    code_executions=lines.CODE_EXECUTION,
    container_=lines.CODE_EXECUTION,
    guardrail_=lines.GUARDRAILS,
    agent_active_seconds=lines.AGENT_RUNTIME,
)
_AGGREGATES_SQL = """sum(calls) AS call_count, sum(missing_usage_calls + partial_usage_calls) AS unreported_count,
    sum(billed_input_tokens) AS input, sum(billed_cache_read_tokens) AS cache_read,
    sum(billed_cache_write_tokens) AS cache_write, sum(billed_output_tokens) AS output, sum(billed_cost_usd) AS cost,
    sum(estimated_cost_usd) AS estimate_usd, sum(estimated_input_tokens + estimated_output_tokens) AS estimate_tokens"""
_TARIFF_COLUMNS_SQL = f"""
    toStartOfDay(hour) + toIntervalHour(if({{by_hour:Bool}}, toHour(hour), 0)) AS hour_start,
    provider, category, account, model, requested_model, service_tier, speed, region, price_context, rate_card,
    roundDown(min_input_tokens, {{sizes:Array(Int64)}}) AS size, startsWith(price_basis, 'unpriced') AS unpriced,
    position(price_basis, 'unpriced') > 1 AS partly_unpriced, price_basis, at_day_boundary, max(last_ts) AS latest,
    sum(retried_calls) AS retries, sumMap(units) AS unit_counts, sum(free_calls) AS free_count, {_AGGREGATES_SQL},
    groupUniqArrayIf(toUInt32(hour), roundDown(max_input_tokens, {{sizes:Array(Int64)}}) != size) AS mixed_hours"""
# Used for hours whose raw events have expired. Hourly totals cannot be split by class.
_EXPIRED_COLUMNS_SQL = f"""
    hour AS hour_start, provider, category, account, model, unpriced_calls > 0 AS partly_unpriced,
    partly_unpriced AND billed_cost_usd = 0 AS unpriced, sum(error_calls) AS free_count, {_AGGREGATES_SQL}"""


@dataclass(frozen=True, slots=True)
class MeteredGroup:
    """Calls in one hour that were priced with the same tariff."""

    provider: str
    account: str
    day: date
    hour: int
    model: str
    tier: str
    cost_usd: Decimal
    costs: Mapping[str, Decimal]
    """By token or tool class, summing to `cost_usd`. The empty class has the cost that cannot be split."""
    tokens: Mapping[str, int]
    calls: int
    """Excludes calls that are known to be free."""
    retries: int
    unreported_calls: int
    estimated_usd: Decimal
    estimated_tokens: int
    unpriced: bool
    partly_unpriced: bool
    unpriced_tools: frozenset[str]
    """The tool classes that the calls used without a price."""
    at_day_boundary: bool
    """Whether the calls may be billed on the next day."""
    fallbacks: tuple[str, ...]
    """The flags of its `price_basis`."""


@retry_stale_reads
def query_metered_groups(db: Database, providers: set[str], days: DateRange, *, by_hour: bool) -> list[MeteredGroup]:
    if not has_written_events(db):  # a new ledger may have no rate card
        return []
    period, cards = days.to_period(), timeline.load_timeline(db).cards
    cutoff = min(max(retention.load_retention_cutoff(db), period.start), period.end)
    sizes = sorted({0, *(size for card in cards.values() for size in card.breakpoints.input_tokens)})
    binder = QueryBinder(db, params={"sizes": sizes, "by_hour": by_hour})

    def query_groups(columns_sql: str, usage_sql: str) -> list[dict[str, Any]]:
        sql = f"SELECT biller, {columns_sql} FROM {build_biller_join(binder, usage_sql, period, 'hour')}"
        is_requested = binder.build_in_condition("biller", sorted(providers))
        return db.query_rows(f"{sql} WHERE {is_requested} GROUP BY ALL", binder.params)

    rollup_sql = f"SELECT * FROM usage_tariff_hours WHERE {binder.build_period_condition('hour', cutoff, period.end)}"
    rows = query_groups(_TARIFF_COLUMNS_SQL, rollup_sql)
    # In these hours, a row of the rollup has calls on both sides of one of `sizes`.
    if mixed_hours := {hour for row in rows for hour in row["mixed_hours"]}:
        is_mixed = f"hour IN {binder.bind_value(sorted(mixed_hours), 'Array(UInt32)')}"
        calls_sql = f"SELECT * FROM tariff_calls WHERE {is_mixed}"
        rows = query_groups(_TARIFF_COLUMNS_SQL, f"{rollup_sql} AND NOT ({is_mixed}) UNION ALL {calls_sql}")
    if period.start < cutoff:
        is_expired = binder.build_period_condition("hour", period.start, cutoff)
        rows += query_groups(_EXPIRED_COLUMNS_SQL, f"SELECT * FROM usage_hourly WHERE {is_expired} AND {HAS_USAGE_SQL}")
    return [_build_metered_group(row, cards.get(row.get("rate_card", ""))) for row in rows]


def _build_metered_group(row: dict[str, Any], card: Card | None) -> MeteredGroup:
    tokens = {name: row[name] for name in TOKEN_CLASSES}
    tokens[lines.INPUT] = max(row["input"] - row["cache_read"] - row["cache_write"], 0)
    class_costs = _compute_class_costs(row, tokens, card) if card and row["cost"] else {}
    tools = {tool for unit, count in row.get("unit_counts", {}).items() if count and (tool := _find_tool_class(unit))}
    has_unpriced_part = row["unpriced"] or row["partly_unpriced"]
    return MeteredGroup(
        provider=row["biller"],
        account=row["account"] or lines.NO_ACCOUNT,
        day=row["hour_start"].date(),
        hour=row["hour_start"].hour,
        model=row["model"],
        tier=names.normalize_tier(row.get("service_tier")),
        cost_usd=row["cost"],
        costs=_split_cost_by_class(row["cost"], class_costs),
        tokens=tokens,
        calls=row["call_count"] - row["free_count"],
        retries=row.get("retries", 0),
        unreported_calls=row["unreported_count"],
        estimated_usd=row["estimate_usd"],
        estimated_tokens=row["estimate_tokens"],
        unpriced=bool(row["unpriced"]),
        partly_unpriced=bool(row["partly_unpriced"]),
        unpriced_tools=frozenset(tools - class_costs.keys() if has_unpriced_part else ()),
        at_day_boundary=bool(row.get("at_day_boundary")),
        fallbacks=tuple(filter(None, row.get("price_basis", "").partition(":")[2].split(","))),
    )


def _compute_class_costs(row: dict[str, Any], tokens: dict[str, int], card: Card) -> dict[str, Decimal]:
    """Price each class with the card that priced these calls."""
    tariff_key = TariffKey(*(row[name] for name in TariffKey._fields))
    tariff = card.resolve_tariff_at(tariff_key, to_epoch_us(row["latest"]), row["size"])
    rates = {rate.unit: Decimal(rate.usd_per_unit.numerator) / rate.usd_per_unit.denominator for rate in tariff.rates}
    rate_by_class = {name: rates.get(f"{name}_tokens", rates.get("input_tokens", ZERO)) for name in TOKEN_CLASSES}
    parts = defaultdict(Decimal, {name: rate_by_class[name] * count for name, count in tokens.items()})
    for unit, count in row["unit_counts"].items():
        if unit in rates and (tool_class := _find_tool_class(unit)):
            parts[tool_class] += rates[unit] * count
        elif unit == "cache_write_1h_tokens" and unit in rates:
            parts[lines.CACHE_WRITE] += (rates[unit] - rate_by_class[lines.CACHE_WRITE]) * count
    if "requests" in rates and "search" in row["model"]:  # OpenAI bills a search model's fee as a web search
        parts[lines.WEB_SEARCH] += rates["requests"] * (row["call_count"] - row["free_count"])
    return parts


def _find_tool_class(unit: str) -> str | None:
    return next((name for prefix, name in _TOOL_CLASS_BY_UNIT_PREFIX.items() if unit.startswith(prefix)), None)


def _split_cost_by_class(cost: Decimal, parts: dict[str, Decimal]) -> dict[str, Decimal]:
    """Use `parts` only if they sum to `cost`. They may not for audio tokens or a provider-reported cost."""
    parts = {name: to_money(part) for name, part in parts.items() if part}
    if abs(sum(parts.values()) - cost) > cost / 10**6:
        parts = {name: usd for name, usd in parts.items() if name in lines.TOOL_CLASSES and usd <= cost} | {"": ZERO}
    if parts:
        remainder_class = "" if "" in parts else max(parts, key=parts.__getitem__)
        parts[remainder_class] += cost - sum(parts.values())
    return parts
