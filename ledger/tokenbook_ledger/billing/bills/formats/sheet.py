"""A plain sheet of `date,provider,model,cost`, for any provider."""

import re
from collections.abc import Iterator
from decimal import Decimal

from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.files.data_rows import TOTAL_LABEL_PATTERN
from tokenbook_ledger.billing.bills.formats.layout import HALF_CENT_USD, Layout, build_line, round_count
from tokenbook_ledger.billing.bills.formats.meters import parse_meter
from tokenbook_ledger.billing.bills.lines import FEE, ZERO, BillLine, Charge
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.providers import normalize_provider_name

_CHARGES = frozendict[str, Charge]({"": "usage", "usage": "usage", FEE: "usage", "credit": "credit", "tax": "tax"})


def _get_signed_cost(row: Row) -> Decimal:
    """A credit lowers the bill, with or without a minus sign."""
    cost: Decimal = row["cost"] or ZERO
    return -abs(cost) if row["charge_type"].lower() == "credit" else cost


def _parse_row(row: Row) -> Iterator[BillLine]:
    if row["cost"] is None and not row["model"] and not row["provider"]:
        return
    if row["cost"] is None or not row["provider"]:
        raise UserError(f"A row of {row['timestamp']:%Y-%m-%d} has no {'cost' if row['provider'] else 'provider'}.")
    charge_type = row["charge_type"].lower()
    if charge_type not in _CHARGES:
        raise UserError(f"{row['charge_type']!r} is not a charge type. Write usage, fee, credit or tax.")
    if any(re.search(TOTAL_LABEL_PATTERN, row[name]) for name in ("provider", "model")):
        raise UserError(
            f"A row of {row['timestamp']:%Y-%m-%d} is a total, which could count other rows twice."
            " Delete it, or leave its model empty if it is a separate charge."
        )
    yield build_line(
        normalize_provider_name(row["provider"]),
        row,
        cost_usd=_get_signed_cost(row),
        account=row["account"],
        charge=_CHARGES[charge_type],
        token_class=FEE if charge_type == FEE else parse_meter(row["token_class"]).token_class,
        tokens=round_count(row["tokens"]),
        rounding_usd=HALF_CENT_USD * row["row_count"] if row["cost"] == round(row["cost"], 2) else ZERO,
    )


_COLUMNS = ColumnSpec(
    "time provider cost",
    "date day usage_date",
    labels={
        "provider": "provider vendor",
        "model": "model",
        "account": "account",
        "token_class": "token_class",
        "charge_type": "charge",
        "currency": "currency",
    },
    amounts={"cost": "cost cost_usd amount amount_usd"},
    counts={"tokens": "tokens"},
)
LAYOUTS = (Layout("plain sheet", _COLUMNS, _parse_row, list_row_amounts=lambda row: [_get_signed_cost(row)]),)
