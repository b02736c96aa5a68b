"""The definition of a bill format, and helpers that build its lines."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.files.table import Table
from tokenbook_ledger.billing.bills.lines import CLOUD_PROVIDERS, COST_FEED, FEE, TOKEN_CLASSES, ZERO, BillLine
from tokenbook_ledger.frames import to_money

HALF_CENT_USD = Decimal("0.005")


def _list_cost_and_credits(row: Row) -> list[Decimal]:
    return [row.get("cost") or ZERO, row.get("credits") or ZERO]


@dataclass(frozen=True)
class Layout:
    name: str
    columns: ColumnSpec
    parse_row: Callable[[Row], Iterable[BillLine]]
    """Returns no lines for a row of another service. Amounts stay in the row's currency."""
    provider: str = ""
    """Empty if each row names its provider."""
    feed: str = COST_FEED
    cost_in_cents: bool = False
    allows_partial_days: bool = False
    """Whether an export may begin and end within a UTC day, as Google's and OpenRouter's do."""
    list_row_amounts: Callable[[Row], Iterable[Decimal]] = _list_cost_and_credits
    """Returns the amounts that a row adds to the file's total."""
    get_service_name: Callable[[Row], str] = lambda row: row.get("service", "")
    """Returns the name under which the part of a row's amounts that its lines lack is reported."""
    reshape_table: Callable[[Table], Table] = lambda table: table
    """Returns a table with one amount in each row."""
    is_comparable: bool = True
    """False if the format has neither cost nor tokens. Its files cover no day."""
    has_inclusive_end: bool = False
    """Whether the label `end` is the last day of a row's period."""
    may_be_monthly: bool = False
    """Whether a monthly export has the same columns, with rows dated the first of each month."""
    daily_rows_hint: str = ""
    """How to download daily rows from this source."""
    note: str = ""
    """Shown for each file. `{name}` is replaced by the file's total of that count field."""

    @property
    def has_only_model_rows(self) -> bool:
        """If False, a file without model rows may be for another account or service, so it covers no day."""
        return self.provider not in ("", *CLOUD_PROVIDERS)


def build_line(provider: str, row: Row, **fields: Any) -> BillLine:
    """Take the time, cost, model, project and key from `row`. `fields` overrides all but the time."""
    common = {name: row[name] for name in ("model", "project", "key") if name in row}
    cost = to_money(fields.pop("cost_usd", row.get("cost")) or ZERO)
    return BillLine(provider, row["timestamp"].date(), row["timestamp"].hour, cost_usd=cost, **common | fields)


def build_adjustment_line(provider: str, row: Row) -> BillLine:
    """An adjustment that raises the bill is a fee, and one that lowers it is a credit."""
    if row["cost"] > 0:
        return build_line(provider, row, model="adjustment", token_class=FEE)
    return build_line(provider, row, charge="credit")


def round_count(count: Decimal | None, multiplier: int = 1) -> int | None:
    return None if count is None else round(count * multiplier)


def build_token_lines(base: BillLine, counts: Sequence[Decimal | None], requests: Decimal | None) -> list[BillLine]:
    """Build a line for each of `TOKEN_CLASSES` with a nonzero count. Only the first line has the request count."""
    pairs = zip(TOKEN_CLASSES, counts, strict=True)
    lines = [base._replace(token_class=name, tokens=round_count(count)) for name, count in pairs if count]
    return [line._replace(requests=round_count(requests)) for line in lines[:1]] + lines[1:]
