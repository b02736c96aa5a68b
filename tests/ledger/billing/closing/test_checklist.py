import pytest

from tests.ledger.billing.closing.sample_costs import make_costs, make_line, make_spend
from tokenbook_ledger.billing.closing.checklist import build_checklist, require_acknowledgement
from tokenbook_ledger.billing.closing.inputs import LedgerState
from tokenbook_ledger.billing.closing.invoices import build_invoices
from tokenbook_ledger.billing.closing.overrides import InvoiceOverrides
from tokenbook_ledger.billing.closing.results import CheckName
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.reporting.completeness import GapKind

MARCH = DateRange.parse_month("2026-03")
COMPLETE_LEDGER = LedgerState(has_month_ended=True, gap_reasons={}, unfinished_revisions=[])
ACME, BILL = make_spend("acme", 100), make_line(100)
PROD = make_spend("acme", 100, account="prod")
TWO_BILLS = [make_line(100, account="prod"), make_line(100, account="lab")]
UNPRICED = make_spend("globex", 0, flagged_model="in-house", unpriced_count=3)
MISSING_USAGE = make_spend("globex", 0, missing_usage_count=1)


def list_checks(costs, invoice=(), state=COMPLETE_LEDGER):
    return build_checklist(MARCH, state, costs, build_invoices(costs, InvoiceOverrides(list(invoice))))


@pytest.mark.parametrize(
    ("costs", "invoice", "blockers", "warnings"),
    [
        (make_costs([ACME], [BILL]), [], [], []),
        (make_costs([ACME], [make_line(102)]), [], [], []),
        (make_costs([ACME], [BILL]), ["400"], [], ["gap"]),
        (make_costs([ACME], [BILL]), ["1000"], ["invoice_mismatch"], ["gap"]),
        (make_costs([make_spend("acme", 1000)]), ["10"], ["invoice_mismatch"], ["gap"]),
        (make_costs([PROD], TWO_BILLS), [], ["duplicate_bill"], ["gap"]),
        (make_costs([PROD], TWO_BILLS), ["100"], ["duplicate_bill"], ["gap", "gap"]),
        (make_costs([PROD, make_spend("globex", 100, account="lab")], TWO_BILLS), [], [], []),
        (make_costs([ACME]), [], [], ["no_bill"]),
        (make_costs([ACME, UNPRICED], [make_line(142)]), [], ["unpriced"], ["gap"]),
        (make_costs([ACME, UNPRICED]), ["101"], ["unpriced"], []),
        (make_costs([ACME, MISSING_USAGE], [make_line("100.01")]), [], ["missing_usage"], []),
        (make_costs([ACME, MISSING_USAGE]), ["101"], ["missing_usage"], []),
        (make_costs([ACME, MISSING_USAGE], [BILL]), [], [], ["missing_usage"]),
        (make_costs([ACME, make_spend("globex", 5, day=3)], [BILL]), [], ["unbilled_days"], []),
        (make_costs([ACME, make_spend("globex", 5, day=3)], [BILL]), ["105"], [], []),
        (make_costs([ACME], [BILL], is_provisional=True), [], ["provisional_bill"], []),
        (make_costs([ACME], [BILL], is_provisional=True), ["100"], [], []),
        (make_costs([ACME], [make_line(100, account="prd")]), [], ["double_count"], ["no_bill", "gap"]),
        (make_costs([ACME], [make_line(100, day=31)]), [], ["double_count", "unbilled_days"], ["gap"]),
        (make_costs([ACME], [make_line(100, day=31)]), ["100"], [], []),
        (make_costs([make_spend("", 100, approximate_count=1)], [BILL]), [], [], ["approximate_price", "untagged"]),
        (make_costs([]), [], ["nothing_to_close"], []),
    ],
)
def test_blockers_and_warnings(costs, invoice, blockers, warnings):
    expected = [(name, "blocker") for name in blockers] + [(name, "warning") for name in warnings]
    assert [(check.name, check.severity) for check in list_checks(costs, invoice)] == expected


@pytest.mark.parametrize("kind", GapKind.__value__.__args__)
def test_every_ingestion_gap_blocks_until_it_is_acknowledged_with_a_reason(kind):
    checks = list_checks(make_costs([ACME]), ["100"], LedgerState(True, {kind: "a reason"}, []))
    with pytest.raises(UserError, match=f"pass --acknowledge {kind} --reason"):
        require_acknowledgement(checks, [CheckName.UNPRICED], "Agreed")
    with pytest.raises(UserError, match="needs a reason"):
        require_acknowledgement(checks, [kind], "")
    require_acknowledgement(checks, [kind], "Agreed")


def test_month_that_has_not_ended_cannot_be_acknowledged():
    checks = list_checks(make_costs([ACME], [BILL]), state=LedgerState(False, {}, []))
    with pytest.raises(UserError, match="2026-03 has not ended"):
        require_acknowledgement(checks, list(CheckName), "Agreed")


def test_unpriced_models_beyond_the_limit_share_one_item():
    spend = [make_spend(f"tenant-{index}", 0, flagged_model=f"m{index}", unpriced_count=1) for index in range(27)]
    *listed, remainder = list_checks(make_costs(spend))
    assert len(listed) == 20
    assert "for 7 more models, in 7 calls of " in remainder.summary
    assert " and 2 more tenants." in remainder.summary
