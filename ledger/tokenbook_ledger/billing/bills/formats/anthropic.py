"""Anthropic's Console CSVs, in dollars rounded per row, and its admin APIs' JSON, in cents."""

from collections.abc import Iterator
from decimal import Decimal

from tokenbook_ledger.billing.bills import lines
from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.formats.layout import HALF_CENT_USD, Layout, build_line, build_token_lines
from tokenbook_ledger.billing.bills.formats.meters import SERVICE_TIERS
from tokenbook_ledger.billing.bills.lines import CACHE_READ, CACHE_WRITE, INPUT, OUTPUT, ZERO, BillLine

_CLASS_BY_KEYWORD = frozendict(write=CACHE_WRITE, creation=CACHE_WRITE, read=CACHE_READ, input=INPUT, output=OUTPUT)
_OTHER_CLASSES = frozendict(
    web_search=lines.WEB_SEARCH, code_execution=lines.CODE_EXECUTION, session_usage=lines.AGENT_RUNTIME
)
_LABELS = frozendict(
    end="ending_at",
    model="model model_version group.model",
    tier="usage_type service_tier group.service_tier",
    project="workspace workspace_id group.workspace_id",
    key="api_key api_key_id group.api_key_id",
)
_COST_LABELS = _LABELS | {
    "token_type": "token_type group.token_type",
    "cost_type": "cost_type group.cost_type",
    "currency": "currency cost.currency",
}


def _parse_tier(row: Row) -> str:
    return next((tier for tier in SERVICE_TIERS if tier in row["tier"].lower()), "")


def _parse_cost_row(row: Row, usd_per_unit: Decimal, rounding_usd: Decimal) -> Iterator[BillLine]:
    if row["cost"] is None:
        return
    other_class = _OTHER_CLASSES.get(row["cost_type"].lower().replace(" ", "_"))
    token_classes = (name for keyword, name in _CLASS_BY_KEYWORD.items() if keyword in row["token_type"].lower())
    labels = {"model": "", "token_class": other_class} if other_class else {"token_class": next(token_classes, "")}
    cost_usd, rounding_usd = row["cost"] * usd_per_unit, rounding_usd * row["row_count"]
    yield build_line("anthropic", row, tier=_parse_tier(row), cost_usd=cost_usd, rounding_usd=rounding_usd, **labels)


def _parse_token_row(row: Row) -> list[BillLine]:
    cache_write = (row["write_5m"] or ZERO) + (row["write_1h"] or ZERO)
    base = build_line("anthropic", row, feed=lines.TOKENS_FEED, tier=_parse_tier(row))
    return build_token_lines(base, (row["input"], row["read"], cache_write, row["output"]), row["requests"])


def _list_aliases(console: str, api: str) -> str:
    return f"{console} {api} usage.{api}"


CONSOLE_COST = Layout(
    "Anthropic cost export",
    ColumnSpec("time cost", "usage_date_utc", _COST_LABELS, amounts={"cost": "cost_usd"}),
    lambda row: _parse_cost_row(row, Decimal(1), HALF_CENT_USD),
    "anthropic",
)
API_COST = Layout(
    "Anthropic cost report",
    ColumnSpec("time cost", "starting_at", _COST_LABELS, amounts={"cost": "cost.amount amount"}),
    lambda row: _parse_cost_row(row, Decimal("0.01"), ZERO),
    "anthropic",
    cost_in_cents=True,
)
_TOKEN_COLUMNS = ColumnSpec(
    "time input output",
    "usage_date_utc starting_at",
    _LABELS,
    counts={
        "input": _list_aliases("usage_input_tokens_no_cache", "uncached_input_tokens"),
        "read": _list_aliases("usage_input_tokens_cache_read", "cache_read_input_tokens"),
        "write_5m": _list_aliases(
            "usage_input_tokens_cache_write_5m usage_input_tokens_cache_write",
            "cache_creation.ephemeral_5m_input_tokens",
        ),
        "write_1h": _list_aliases("usage_input_tokens_cache_write_1h", "cache_creation.ephemeral_1h_input_tokens"),
        "output": _list_aliases("usage_output_tokens", "output_tokens"),
        "requests": "requests usage.requests",
    },
)
TOKENS = Layout("Anthropic token export", _TOKEN_COLUMNS, _parse_token_row, "anthropic", lines.TOKENS_FEED)
LAYOUTS = (CONSOLE_COST, API_COST, TOKENS)
