from dataclasses import replace
from decimal import Decimal

import pytest

from tests.ledger.billing.closing.sample_costs import make_costs, make_line, make_spend
from tokenbook_ledger.billing.closing.adjustments import build_snapshot, iter_adjustments
from tokenbook_ledger.billing.closing.inputs import RetaggedSpend

SPEND = [make_spend("acme", 10, day, account="Prod") for day in (2, 3)]
BILL = make_line(12, account="Prod")
LATER_BILL = "bill imported later, less what was metered"


def list_adjustments(closed, current, invoiced=(), revision=1):
    rows = iter_adjustments(build_snapshot(closed, 1), build_snapshot(current, revision), invoiced)
    return [(row.tenant, row.reason, row.usd) for row in rows]


def make_retag(source, target, usd):
    signs = {source: -1, target: 1}
    return [RetaggedSpend(tenant, "openai", "Prod", sign * Decimal(usd), sign) for tenant, sign in signs.items()]


@pytest.mark.parametrize(
    ("lines", "invoiced", "expected"),
    [
        ([make_line(12, account="prod")], [], []),
        ([make_line(15, account="Prod")], ["openai"], [("bill revised", 3)]),
        ([BILL, make_line(11, day=3, account="Prod")], [], [(LATER_BILL, 1)]),
        ([BILL, make_line(11, day=3, account="Prod")], ["openai"], []),
        ([BILL, make_line(4, day=3, charge="tax")], [], [(LATER_BILL, 4)]),
        ([], [], [("bill removed", -2)]),
        ([], ["openai"], []),
    ],
)
def test_bill_changes_are_adjustments_unless_an_invoice_total_covered_them(lines, invoiced, expected):
    adjustments = list_adjustments(make_costs(SPEND, [BILL]), make_costs(SPEND, lines), invoiced)
    assert adjustments == [(None, *row) for row in expected]


def test_retag_is_told_apart_from_late_events_and_repricing():
    """After the close, $10 move to globex, initech gets a late call, and globex's call is re-priced to $9."""
    retag_before_close = make_retag("", "acme", 10)
    closed = replace(make_costs(SPEND), retagged=retag_before_close)
    spend = [SPEND[0], make_spend("globex", 9), make_spend("initech", 2)]
    current = replace(make_costs(spend), retagged=[*retag_before_close, *make_retag("acme", "globex", 10)])
    assert list_adjustments(closed, current, revision=2) == [
        ("globex", "re-pricing", -1),
        ("initech", "late events", 2),
        ("acme", "retag", -10),
        ("globex", "retag", 10),
    ]
