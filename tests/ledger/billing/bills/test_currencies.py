from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import build_csv, parse_bill
from tokenbook_ledger.billing.bills.currencies.exchange_rates import ExchangeRate
from tokenbook_ledger.errors import UserError

EURO_RATE = "1 EUR = 1.08 USD"
AZURE_HEADER = "Date,MeterCategory,MeterName,CostInBillingCurrency,BillingCurrency,CostInUsd"
GOOGLE_HEADER = "usage_start_time,service.description,sku.description,cost,credits,currency,currency_conversion_rate"


def build_cost_sheet(columns="cost", cells="100.00", title="", footnote=""):
    return f"{title}\ndate,provider,model,{columns}\n2026-03-04,openai,gpt-4o,{cells}\n{footnote}\n"


def build_azure_row(cost, usd, category="Foundry Models", meter="gpt-4o Inp Tokens"):
    return ["2026-03-04", category, meter, cost, "EUR", usd]


def list_amounts(bill):
    return [(line.cost_usd, line.currency, line.original_cost) for line in bill.lines]


@pytest.mark.parametrize(
    ("columns", "cells", "unit"),
    [
        *(("Cost ({})", "100", unit) for unit in [*"€₩₽₺₪¥₫¤円?\ufffd", "zł", "A$", "AUD", "cents"]),
        *(("Cost {}", "100", unit) for unit in ("₩", "円", "R$", "TRY")),
        *(("cost", "{}100", unit) for unit in ("₪", "HK$", "kr")),
        *(("cost", "100 {}", unit) for unit in ("₽", "zł", "?")),
        *(("cost,currency", "100,{}", unit) for unit in ("₺", "AUD", "credits")),
    ],
)
def test_unit_that_is_not_known_to_be_us_dollars_is_rejected(unit, columns, cells):
    with pytest.raises(UserError, match=r"are in [A-Z]{3}, and|not known to be US dollars|not a number"):
        parse_bill(build_cost_sheet(columns.format(unit), cells.format(unit)))


@pytest.mark.parametrize(
    "content",
    [
        build_cost_sheet(),
        build_cost_sheet("Cost ($)"),
        build_cost_sheet("Cost (US$)"),
        build_cost_sheet("Cost (in US dollars)"),
        build_cost_sheet("cost_usd", "$100"),
        build_cost_sheet(cells="USD 100"),
        build_cost_sheet("cost,currency", "100,usd"),
        build_cost_sheet("Cost (per call),Cost (USD),Amount (tokens)", "1,100,5"),
        build_cost_sheet(title="ALL COSTS, in $"),
        build_cost_sheet("cost_usd", title="Converted from EUR"),
    ],
)
def test_us_dollars_are_not_converted(content):
    bill = parse_bill(content)
    assert (list_amounts(bill), bill.notes) == ([(100, "USD", None)], ())


@pytest.mark.parametrize(
    "content",
    [
        build_cost_sheet("Cost (€)"),
        build_cost_sheet("Cost in €"),
        build_cost_sheet("cost_eur"),
        build_cost_sheet("Amount [Euro]"),
        build_cost_sheet(cells='"100,00 €"'),
        build_cost_sheet(cells="EUR100"),
        build_cost_sheet("cost,Currency code", "100,eur"),
        build_cost_sheet(title="Costs in EUR"),
        build_cost_sheet(title="Currency,EUR"),
        build_cost_sheet("cost\n,,,EUR"),
        build_cost_sheet(footnote="All amounts are in euros"),
        build_cost_sheet(footnote="Total (€),,,100"),
    ],
)
def test_euros_need_a_rate_and_keep_their_original_amount(content):
    with pytest.raises(UserError, match=r"are in EUR, and the file has no rate\. Pass --exchange-rate '1 EUR = X USD'"):
        parse_bill(content)
    bill = parse_bill(content, exchange_rate=EURO_RATE)
    assert list_amounts(bill) == [(108, "EUR", 100)]
    assert bill.notes == (f"bill.csv: Converted 100.00 EUR to 108.00 USD at the given rate of {EURO_RATE}.",)


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ("Cost (₩)", {"exchange_rate": "1 USD = 1250 KRW"}, (Decimal("0.08"), "KRW", 100)),
        ("Cost (₽)", {"exchange_rate": "1 USD = 80 RUB"}, (Decimal("1.25"), "RUB", 100)),
        ("Cost (₺)", {"exchange_rate": "40 try = 1 usd"}, (Decimal("2.5"), "TRY", 100)),
        ("Cost (₪)", {"exchange_rate": "1 ILS = 0.3 USD"}, (30, "ILS", 100)),
        ("Cost (¥)", {"exchange_rate": "100 JPY = 0.65 USD"}, (Decimal("0.65"), "JPY", 100)),
        ("Cost (kr)", {"exchange_rate": "1 USD = 10 SEK"}, (10, "SEK", 100)),
        ("Cost ($)", {"exchange_rate": "1 USD = 1.5 AUD", "currency": "aud"}, (Decimal("66.666666666667"), "AUD", 100)),
        ("cost", {"exchange_rate": EURO_RATE, "currency": "EUR"}, (108, "EUR", 100)),
    ],
)
def test_user_rate_converts_its_currency(columns, options, expected):
    assert list_amounts(parse_bill(build_cost_sheet(columns), **options)) == [expected]


@pytest.mark.parametrize(
    ("content", "currency", "message"),
    [
        (build_cost_sheet("Cost (£)"), None, "are in GBP, and the given rate is for EUR"),
        (build_cost_sheet("Cost (£)"), "EUR", "are in GBP, and the given rate is for EUR"),
        (build_cost_sheet(title="Costs in GBP"), "EUR", "are in GBP, and the given rate is for EUR"),
        (build_cost_sheet("Cost (kr)"), None, "marked 'kr', so they may not be in EUR"),
        (build_cost_sheet("Cost ($)"), "EUR", r"marked '\$', so they may not be in EUR"),
        (build_cost_sheet("cost_usd,currency", "100,EUR"), None, "marked 'usd' and 'EUR'"),
        (build_cost_sheet(), None, "have no currency. Pass the currency with --currency"),
        (build_cost_sheet(cells="€1\n2026-03-05,openai,gpt-4o,1"), None, "have no currency"),
    ],
)
def test_user_rate_is_not_applied_to_another_currency(content, currency, message):
    with pytest.raises(UserError, match=message):
        parse_bill(content, exchange_rate=EURO_RATE, currency=currency)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.08", "not an exchange rate"),
        ("EUR=1.08", "not an exchange rate"),
        ("1 USD = 1,380 KRW", "not an exchange rate"),
        ("1 EUR = 0.85 GBP", "USD on exactly one side"),
        ("1 USD = 1 USD", "USD on exactly one side"),
        ("1 EUE = 1.08 USD", "not a currency code"),
        ("1 EUR = 0 USD", "must be positive"),
        ("1 EUR = 108 USD", "implausible"),
        ("1 KRW = 1380 USD", "looks inverted.*'1 USD = 1380 KRW'"),
        ("1 AUD = 1.5 USD", "looks inverted"),
        ("1 USD = 1.27 GBP", "looks inverted"),
    ],
)
def test_invalid_rate_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        ExchangeRate.parse(text)


def test_rate_that_may_be_inverted_near_parity_has_a_warning():
    bill = parse_bill(build_cost_sheet("Cost (€)"), exchange_rate="1 USD = 1.08 EUR")
    assert "looks inverted" in bill.notes[-1]


def test_options_without_effect_are_reported():
    bill = parse_bill(build_cost_sheet("cost_usd"), exchange_rate=EURO_RATE, currency="EUR")
    assert list_amounts(bill) == [(100, "USD", None)]
    assert ["was not used" in bill.notes[0], "EUR was not applied" in bill.notes[1]] == [True, True]


def test_user_currency_overrides_a_title():
    assert parse_bill(build_cost_sheet(title="AMD team"), currency="USD").file_total_usd == 100


@pytest.mark.parametrize(("columns", "cells"), [("Cost (€),Cost ($)", "100,110"), ("cost_usd,cost_eur", "110,100")])
def test_dollar_column_takes_precedence_over_the_user_rate(columns, cells):
    bill = parse_bill(build_cost_sheet(columns, cells), exchange_rate=EURO_RATE)
    assert list_amounts(bill) == [(110, "EUR", 100)]
    assert "was not used" in bill.notes[-1]


def test_dollar_column_is_exact_and_converts_omitted_rows():
    rows = [build_azure_row("7.1234567890123", "8.10000007"), build_azure_row(3, "3.5", "Storage", "LRS Data Stored")]
    bill = parse_bill(build_csv(AZURE_HEADER, rows))
    assert list_amounts(bill) == [(Decimal("8.10000007"), "EUR", Decimal("7.123456789012"))]
    assert (bill.file_total_usd, dict(bill.omitted_usd_by_service)) == (Decimal("11.60000007"), {"Storage": 3.5})


@pytest.mark.parametrize("usd", ["", 0, -5])
def test_row_without_a_dollar_amount_needs_a_rate_even_in_a_group_with_one(usd):
    content = build_csv(AZURE_HEADER, [build_azure_row(10, 11), build_azure_row(100, usd)])
    with pytest.raises(UserError, match="are in EUR"):
        parse_bill(content)
    assert parse_bill(content, exchange_rate=EURO_RATE).file_total_usd == 119


def test_google_export_is_converted_at_the_rate_of_each_row():
    rows = [["2026-03-04", "Vertex AI", "Gemini 2.5 Pro Input", 300, -150, "JPY", rate] for rate in (150, 100)]
    bill = parse_bill(build_csv(GOOGLE_HEADER, rows))
    assert sorted(list_amounts(bill)) == [(-1.5, "JPY", -150), (-1, "JPY", -150), (2, "JPY", 300), (3, "JPY", 300)]


@pytest.mark.parametrize(("currency", "rate", "message"), [("", 150, "no currency"), ("JPY", 1, "no rate")])
def test_incomplete_file_rate_is_rejected(currency, rate, message):
    row = ["2026-03-04", "Vertex AI", "Gemini 2.5 Pro Input", 300, 0, currency, rate]
    with pytest.raises(UserError, match=message):
        parse_bill(build_csv(GOOGLE_HEADER, [row]))
