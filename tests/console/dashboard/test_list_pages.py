"""The lists of runs, statements and reconciliations, and the CSV files that follow their order."""

import html
import re
from datetime import timedelta
from decimal import Decimal

import pytest

from tests.console.dashboard.html_text import extract_rows, extract_text, extract_totals, parse_csv
from tests.ledger.billing.sample_bills import build_sheet, make_call, run_reconciliation
from tests.ledger.budgets.builders import make_budget, store_budgets
from tests.ledger.runs.run_shapes import Run
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_console.dashboard.pages import calls_download
from tokenbook_ledger.reporting import ordered_export

pytestmark = pytest.mark.slow

MARCH = "from=2026-03&to=2026-04"


def extract_card(markup, card_id):
    return re.search(rf'(?s)<section class="card" id="{card_id}">.*?</section>', markup)[0]


def parse_amounts(text):
    return [Decimal(amount.replace("$", "").replace(",", "")) for amount in re.findall(r"-?\$[\d,.]+", text)]


def list_figure_links(markup):
    links = re.findall(r'href="([^"]+)" data-figure="([^"]+)"', markup)
    return {html.unescape(url): Decimal(amount) for url, amount in links}


def check_figure_link(api, url, amount):
    assert Decimal(re.search(r'id="total" value="([^"]+)"', api.get(url).text)[1]) == amount, url


def store_runs(db, run_count):
    """A later run is cheaper. The last one also has a call in April."""
    times = [DEFAULT_TIMESTAMP + timedelta(minutes=index) for index in range(run_count)]
    events = [
        make_usage_event(trace_id=f"run-{index}", ts=ts, billed_input_tokens=9000 - index, tags={"agent": f"a{index}"})
        for index, ts in enumerate(times)
    ]
    store_usage_events(db, [*events, make_usage_event(trace_id=events[-1].trace_id, ts=times[0] + timedelta(days=30))])


def test_runs_are_sorted_across_pages_and_their_file_has_all_rows_in_that_order(api, db):
    store_runs(db, 23)
    query = f"{MARCH}&runs.sort=-start&runs.page=2&agent.page=5"
    page = api.get(f"/runs?{query}&min_calls=many&unit=Run+").text
    assert re.findall(r'href="/trace\?id=run-(\d+)', page) == ["2", "1", "0"]
    assert "21 to 23 of 23 runs" in page
    assert "21 to 23 of 23 agents" in page
    assert "min_calls=many was not applied." in extract_text(page)
    response = api.get(f"/runs.csv?{query}")
    assert [row["trace_id"] for row in parse_csv(response)] == [f"run-{index}" for index in range(22, -1, -1)]
    assert "tokenbook-runs_2026-03-01_to_2026-03-31.csv" in response.headers["content-disposition"]


def test_a_runs_figure_opens_all_of_its_calls_and_the_cheapest_run_can_be_first(api, db):
    store_runs(db, 3)
    links = list_figure_links(api.get(f"/runs?{MARCH}&runs.sort=cost").text)
    assert [url[-1] for url in links] == ["1", "0", "2"]
    for url, amount in links.items():
        check_figure_link(api, url, amount)


def test_a_count_in_the_notice_of_runs_opens_its_calls(api, db):
    store_usage_events(db, [make_usage_event(model="unlisted-model", trace_id=trace_id) for trace_id in ("run-1", "")])
    url = re.search(r'href="([^"]+)" data-count="1">1 call with no price<', api.get(f"/runs?{MARCH}").text)[1]
    assert extract_totals(api.get(html.unescape(url)).text)[0] == 1


def test_the_notice_of_a_run_that_crosses_the_period_links_to_the_calls_in_the_period(api, db):
    times = [DEFAULT_TIMESTAMP + timedelta(days=days) for days in (0, 30)]
    store_usage_events(db, [make_usage_event(model="unlisted-model", trace_id="run-1", ts=ts) for ts in times])
    page = api.get(f"/runs?{MARCH}").text
    url = re.search(r'2 calls with no price \(<a href="([^"]+)">open those in the period<', page)[1]
    assert extract_totals(api.get(html.unescape(url)).text)[0] == 1


def test_findings_are_paged_on_the_runs_page(api, db):
    runs = [Run(f"loop-{index}").add_calls([1000 + index] * 10) for index in range(7)]
    store_usage_events(db, [event for run in runs for event in run.events])
    next_url = re.search(r'id="findings-next-top"[^>]* href="([^"]+)"', api.get(f"/runs/findings?{MARCH}").text)[1]
    card = extract_card(api.get(html.unescape(next_url)).text, "findings")
    assert re.findall(r"id=loop-(\d)", card) == ["1", "0"]
    rows = parse_csv(api.get(f"/runs/findings.csv?{MARCH}&findings.sort=saving"))
    assert [row["trace_id"] for row in rows] == [run.events[0].trace_id for run in runs]


def test_the_calls_file_has_all_rows_in_the_screens_order(api, db, monkeypatch):
    """The file is read in pages of 3 rows, and equal costs span a page boundary."""
    monkeypatch.setattr(ordered_export, "PAGE_ROWS", 3)
    events = [make_usage_event(tenant="007", billed_input_tokens=count) for count in (5, 9, 5, 5, 7)]
    store_usage_events(db, [*events, make_usage_event(tenant="007", model="unlisted"), make_usage_event()])
    query = f"{MARCH}&tenant=007&calls.sort=-cost"
    response = api.get(f"/calls.csv?{query}")
    rows = parse_csv(response)
    assert [row["billed_input_tokens"] for row in rows] == ["9", "7", "5", "5", "5", "1000"]
    assert [row["event_id"] for row in rows] == re.findall(r'href="/calls/([\w-]{36})', api.get(f"/calls?{query}").text)
    assert {row["tenant"] for row in rows} == {"'007"}
    assert "tokenbook-calls_tenant-007_2026-03-01_to_2026-03-31.csv" in response.headers["content-disposition"]
    monkeypatch.setattr(calls_download, "MAX_SPREADSHEET_ROWS", 5)
    assert "6 rows match, and Excel opens at most 5." in api.get(f"/calls.csv?{query}").text


def test_each_page_of_a_statement_sums_to_its_total(api, db):
    store_usage_events(db, [make_call(1, f"{index + 1}.004", tenant=f"t{index:02}") for index in range(53)])
    api.post("/v1/statements/2026-03?tax=10").raise_for_status()
    store_usage_events(db, [make_call(2, 5, tenant="t00")])

    card = extract_card(api.get("/months/2026-03?tenants.page=2").text, "tenants")
    *rows, total = extract_rows(card)
    assert [row.split(" $")[0] for row in rows] == ["t02", "t01", "t00", "50 other tenants"]
    assert [sum(column) for column in zip(*map(parse_amounts, rows), strict=True)] == parse_amounts(total)
    # The ledger has changed since the close for `t00`, and so for the total.
    links = list_figure_links(card)
    assert {url[-3:]: amount for url, amount in links.items()} == {"t02": Decimal("3.004"), "t01": Decimal("2.004")}

    rows = parse_csv(api.get("/months/2026-03/statement.csv?tenants.sort=-tenant&tenants.search=t5&tenants.page=2"))
    assert [row["tenant"] for row in rows if row["line"] == "statement"] == ["t52", "t51", "t50"]


def test_each_page_of_causes_sums_to_the_gap_and_the_ledgers_figure_opens_its_calls(api, db):
    store_usage_events(db, [make_call(2, "4.00123"), make_call(9, 1)])
    run_reconciliation(db, build_sheet((2, 4), *((2, f"{index + 1}.333", f"model-{index}") for index in range(23))))

    page = api.get("/reconciliation?from=2026-03-31&to=2026-03-01&tolerance=2,5&causes.page=2").text
    assert "The dates were reversed" in page
    assert "tolerance=2,5 was not applied." in extract_text(page)
    amounts = parse_amounts(" ".join(re.findall(r'class="amount">([^<]+)', extract_card(page, "causes"))))
    assert "20 other causes" in page
    assert [sum(amounts)] == parse_amounts(re.search(r'id="gap">.*?>(\$[\d.]+)<', page)[1])
    ((url, amount),) = list_figure_links(page).items()
    assert amount == Decimal("4.00123")
    check_figure_link(api, url, amount)

    rows = parse_csv(api.get("/reconciliation/causes.csv?causes.sort=size&causes.search=model-"))
    assert [row["usd"] for row in rows] == [f"{index + 1}.333" for index in range(23)]


def test_the_files_of_rates_months_and_the_audit_log_follow_their_lists(api, db):
    store_usage_events(db, [make_usage_event(model=model) for model in ("gpt-4o", "gpt-4o-mini", "unlisted")])
    run_reconciliation(db, build_sheet((2, 4)))
    assert api.get("/audit.csv?kind=bils").status_code == 400
    rows = parse_csv(api.get(f"/rates.csv?{MARCH}&models.sort=cost&models.search=gpt"))
    assert [(row["model"], row["usd_per_million_input_tokens"]) for row in rows] == [
        ("gpt-4o-mini", "0.15"),
        ("gpt-4o", "2.5"),
    ]
    (row,) = parse_csv(api.get("/months.csv?months.search=march+2026"))
    assert (row["status"], row["cost_is_partial"]) == ("open", "true")
    (row,) = parse_csv(api.get("/audit.csv?kind=Bills+"))
    assert (row["action"], row["old"], row["new"]) == ("Bill imported", "$0.00", "$4.00")
    assert "must be one of rates" in extract_text(api.get("/audit?kind=bils").raise_for_status().text)


def test_the_budgets_file_has_the_rows_of_all_pages_in_the_screens_order(api, db):
    store_budgets(db, *(make_budget(f"team-{index:02}", tenant=f"t{index}") for index in range(27)))
    rows = parse_csv(api.get("/budgets.csv?spend.sort=-name&spend.page=2"))
    assert [row["tenant"] for row in rows] == [f"t{index}" for index in range(26, -1, -1)]
