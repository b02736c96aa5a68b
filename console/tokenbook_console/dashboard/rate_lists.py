"""The lists of the rates pages, and the CSV of the charged rates."""

from operator import itemgetter
from typing import Any, get_args

from tokenbook_console.dashboard.listing import MemoryList
from tokenbook_ledger.rates.model_rates import ChargedRates, RateLine
from tokenbook_ledger.rates.results import CardSection

_SECTIONS = get_args(CardSection.__value__)

MODELS = MemoryList(
    "models",
    "model",
    sort_keys={
        "unpriced": "unpriced_calls",
        "model": itemgetter("model"),
        "provider": itemgetter("provider"),
        "cost": "billed_cost_usd",
        "calls": "calls",
    },
    default_sort="-unpriced",
    search_hint="model or provider",
    search_fields=[itemgetter("provider"), itemgetter("model")],
)
DIFFERENCES = MemoryList(
    "changes",
    "value",
    sort_keys={"section": lambda row: _SECTIONS.index(row.section), "entry": "subject", "key": "key"},
    default_sort="section",
    search_hint="entry or key",
    search_fields=["section", "subject", "key"],
)

_MODEL_COLUMNS = ("calls", "unpriced_calls", "billed_cost_usd", "cost_is_partial")
_LINE_COLUMNS = ("source", "discount_percent", "applies_to", "calls_at_these_rates", "first_call", "last_call")


def build_rates_table(report: ChargedRates) -> tuple[list[str], list[dict[str, Any]]]:
    """Return one row for each set of rates. Only a model's first row has its sums, so that a column sums correctly."""
    rows = []
    for model in report.models:
        names = {"provider": model.usage["provider"], "model": model.usage["model"], "is_sampled": report.is_sampled}
        first_line, *other_lines = [_describe_line(line) for line in model.lines] or [{}]
        rows.append(names | {name: getattr(model.usage, name) for name in _MODEL_COLUMNS} | first_line)
        rows += [names | line for line in other_lines]
    columns = ["provider", "model", *_MODEL_COLUMNS, *_LINE_COLUMNS, "is_sampled"]
    columns += sorted({name for row in rows for name in row}.difference(columns))
    return columns, [dict.fromkeys(columns) | row for row in rows]


def _describe_line(line: RateLine) -> dict[str, Any]:
    conditions = ["new calls"] * line.is_for_new_calls + ["long prompts"] * line.is_long_context
    for name, values in line.selectors.items():
        conditions.append(f"{name} {' or '.join(value or '(none)' for value in sorted(values))}")
    source, discount_percent = line.rates.source.name.lower(), line.rates.discount_percent
    cells = (source, discount_percent, "; ".join(conditions), line.calls, line.first_ts, line.last_ts)
    rates = {f"usd_per_million_{unit}": usd for unit, usd in line.rates.usd_per_million.items()}
    return dict(zip(_LINE_COLUMNS, cells, strict=True)) | rates
