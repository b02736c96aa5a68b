from decimal import Decimal

import pytest

from tests.ledger.billing.closing.sample_costs import make_costs, make_line, make_spend
from tokenbook_ledger.billing.closing.allocation import summarize_invoice, summarize_tenants
from tokenbook_ledger.billing.closing.invoices import build_invoices
from tokenbook_ledger.billing.closing.overrides import InvalidAmount, InvoiceOverrides, parse_amount
from tokenbook_ledger.errors import UserError

SPEND = [make_spend("acme", 100, account="prod"), make_spend("globex", 100, account="lab")]
BILLS = [make_line(100, account="prod"), make_line(300, account="lab")]


@pytest.mark.parametrize(
    ("lines", "overrides", "acme_usd", "globex_usd"),
    [
        (BILLS, InvoiceOverrides(), 100, 300),
        (BILLS, InvoiceOverrides(tax=["40"]), 110, 330),
        (BILLS, InvoiceOverrides(["420"], ["20"], ["40"]), 105, 315),
        ([*BILLS, make_line(40, day=31, charge="tax")], InvoiceOverrides(), 110, 330),
        ([make_line(-30, account="lab", charge="credit")], InvoiceOverrides(), 100, 70),
    ],
)
def test_gap_and_credits_of_one_account_stay_with_its_tenants(lines, overrides, acme_usd, globex_usd):
    tenants = summarize_tenants(build_invoices(make_costs(SPEND, lines), overrides))
    assert {row.tenant: row.total_usd for row in tenants} == {"acme": acme_usd, "globex": globex_usd}


def test_invoice_total_replaces_a_bill_under_a_wrong_account():
    costs = make_costs(SPEND, [make_line(200, account="prd")])
    tenants = summarize_tenants(build_invoices(costs, InvoiceOverrides(["200"])))
    assert {row.tenant: row.total_usd for row in tenants} == {"acme": 100, "globex": 100}


def test_only_the_tenants_and_accounts_with_unpriced_calls_have_a_lower_bound():
    spend = [*SPEND, make_spend("initech", 0, account="lab", unpriced_count=1)]
    invoices = build_invoices(make_costs(spend, BILLS), InvoiceOverrides())
    assert [row.tenant for row in summarize_tenants(invoices) if row.metered_is_partial] == ["initech"]
    assert [row.account for row in map(summarize_invoice, invoices) if row.metered_is_partial] == ["lab"]


def test_tax_above_the_invoice_total_is_rejected():
    with pytest.raises(InvalidAmount, match=r"\$40.00 is less than its tax"):
        build_invoices(make_costs(SPEND), InvoiceOverrides(invoice=["40"], tax=["440"]))


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ("1234.56", ["1234.56", " $1,234.56 ", "1.234,56", "1\N{NO-BREAK SPACE}234,56 usd", "US$ 1'234.56"]),
        ("1234", ["1234", "1,234", "1 234"]),
        ("-250.5", ["-250.5", "($250.50)", "\N{MINUS SIGN}$250,50", "$-250.50", "250.50-"]),
    ],
)
def test_amounts_are_read_as_people_type_them(expected, texts):
    assert {parse_amount(text) for text in texts} == {Decimal(expected)}


@pytest.mark.parametrize(
    "text", ["", "$", "1.234", "0,123", "1,234,56", "12.3456", "1e3", "€5", "A$5", "--5", "9" * 13]
)
def test_ambiguous_or_foreign_amounts_are_rejected(text):
    with pytest.raises(UserError, match="not an amount in US dollars and cents"):
        parse_amount(text)
