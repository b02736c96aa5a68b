import csv
import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import build_sheet, make_call, make_timestamp, run_reconciliation
from tests.support.ledger import make_usage_event, seal_rollups, store_raw_records, store_usage_events
from tokenbook_ledger.billing.closing import inputs
from tokenbook_ledger.billing.closing.overrides import InvoiceOverrides
from tokenbook_ledger.billing.closing.statements import Confirmation, close_month, load_statement, preview_month
from tokenbook_ledger.billing.closing.store import list_closed_months, list_closing_changes
from tokenbook_ledger.corrections.requests import ConfirmRetagRequest
from tokenbook_ledger.corrections.retag import retag_events
from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.pricing.timeline import TimelineEntry, append_entry, load_timeline
from tokenbook_ledger.storage.progress import ProgressRecorder

MARCH = DateRange.parse_month("2026-03")


def store_unpriced_month(db):
    """The bill has $100 for acme's priced call, and $42 for globex's unpriced call."""
    store_usage_events(db, [make_call(1, 100, tenant="acme"), make_call(1, 1, tenant="globex", model="in-house")])
    run_reconciliation(db, build_sheet((1, 100), (1, 42, "in-house")))


def test_statement_is_immutable_and_later_changes_are_adjustments(cli, db, tmp_path):
    estimated_event = make_usage_event(
        ts=make_timestamp(1), tenant="a", usage_state="missing", estimated_output_tokens=10**6
    )
    store_usage_events(db, [estimated_event, *(make_call(1, usd=10, tenant=tenant) for tenant in "abc")])
    run_reconciliation(db, build_sheet((1, 40)))
    options = "--invoice 38.50 --credits 5 --tax 3.50 --acknowledge missing_usage --reason cancelled --format json"
    closed = cli("close", "2026-03", *options.split()).parse_json()
    assert list(closed["total"].values()) == ["30", "10", "-5", "3.5", "38.5"]
    assert sorted(row["total_usd"] for row in closed["tenants"]) == ["12.83", "12.83", "12.84"]

    store_usage_events(db, [make_call(2, usd=2, tenant="b")])
    run_reconciliation(db, build_sheet((1, 41)))
    later = cli("close", "2026-03", "--format", "json").parse_json()
    assert later | {"adjustments": []} == closed
    assert [(row["tenant"], row["reason"], row["usd"]) for row in later["adjustments"]] == [
        ("b", "late events", "2"),
        (None, "bill revised", "1"),
    ]
    rows = list(csv.DictReader(cli("close", "2026-03", "--format", "csv").stdout.splitlines()))
    assert sum(Decimal(row["total_usd"] or 0) for row in rows) == Decimal("38.5")
    columns = ("line", "tenant", "cause", "ledger_adjustment_usd", "bill_adjustment_usd")
    assert [[row[name] for name in columns] for row in rows[3:]] == [
        ["ledger adjustment", "b", "late events", "2", ""],
        ["bill adjustment", "", "bill revised", "", "1"],
    ]
    assert cli("close", "2026-03", "--invoice", "99").exit_code == 2

    revenue = tmp_path / "revenue.csv"
    revenue.write_text("Tenant;Revenue\nc;1.000,00\nd;5,00\nTotal;1.005,00\n")
    table = cli("close", "2026-03", "--revenue", revenue).stdout
    assert re.search(r"(?s)\$987\.17.*\$5\.00.*\(cost without revenue\) +-\$25\.67.*\$966\.50", table)
    margins = {row.tenant: row.margin_usd for row in load_statement(db, MARCH).tenants}
    assert margins == {"a": None, "b": None, "c": Decimal("987.17"), "d": 5}
    assert [(row.month, row.total_usd) for row in list_closed_months(db)] == [("2026-03", Decimal("38.5"))]


@pytest.mark.parametrize("invoice_options", [[], ["--invoice", "142"]])
def test_unpriced_calls_stop_the_close(cli, db, invoice_options):
    store_unpriced_month(db)
    result = cli("close", "2026-03", *invoice_options)
    assert result.exit_code == 2
    assert "unpriced: There is no price for openai in-house, in 1 call of globex" in result.stderr
    assert list_closed_months(db) == []


def test_acknowledgement_is_recorded_and_closes_only_what_was_previewed(cli, db):
    store_unpriced_month(db)
    preview = cli("close", "2026-03", "--preview").stdout
    assert "Blocker (unpriced)" in preview
    assert "/rates/price?from=2026-03&to=2026-04&provider=openai&model=in-house&back=/months/2026-03" in preview
    digest = re.search(r"Digest: (\w+)", preview)[1]
    command = ["close", "2026-03", "--acknowledge", "unpriced", "--digest", digest, "--reason", "Shared by agreement"]
    assert "changed after the preview" in cli(*command, "--tax", "1").stderr
    assert list_closed_months(db) == []

    closed = cli(*command).stdout
    assert "Acknowledged (unpriced): There is no price for openai in-house" in closed
    assert "Reason: Shared by agreement" in closed
    [change] = list_closing_changes(db, 10)
    assert (change.reason, change.new["acknowledged"]) == ("Shared by agreement", "unpriced")


def test_a_closed_month_notes_a_later_dead_letter(db):
    store_usage_events(db, [make_call(1, usd=10, tenant="a")])
    assert close_month(db, MARCH, "test", InvoiceOverrides(["10"])).notes == []
    store_raw_records(db, [b"not JSON"], first_offset=1)
    [note] = load_statement(db, MARCH).notes
    assert note.startswith("The adjustments may be incomplete: 1 record could not be read")


def test_incomplete_ledger_blocks_the_close(db):
    store_usage_events(db, [make_call(1, usd=10, tenant="a")])
    store_raw_records(db, [b"not JSON"], first_offset=1)
    ProgressRecorder(db, "usage").record_offsets(MARCH.to_period().end - timedelta(seconds=1), {0: 2}, {0: 2})
    timeline = load_timeline(db)
    append_entry(db, TimelineEntry(2, "reprice", timeline.current.id, make_timestamp(1), make_timestamp(9)))
    blockers = preview_month(db, MARCH, InvoiceOverrides(["12"])).blockers
    assert [check.name for check in blockers] == ["dead_letters", "ledger_lag", "unfinished_repricing"]
    close_month(db, MARCH, "test", InvoiceOverrides(), confirmation=Confirmation([row.name for row in blockers], "Due"))
    store_usage_events(db, [make_call(2, usd=1, tenant="a")])
    assert "is unfinished" in load_statement(db, MARCH).notes[0]


def test_a_repricing_is_an_adjustment(cli, db, tmp_path):
    store_usage_events(db, [make_call(1, usd=10, tenant="a")])
    close_month(db, MARCH, "test", InvoiceOverrides())
    card = tmp_path / "card.toml"
    card.write_text('[[discount]]\nprovider = "openai"\npercent = 10\n')
    result = cli(
        "rates", "reprice", "--card", card, "--from", "2026-03", "--to", "2026-04", "--reason", "deal", "--yes"
    )
    assert result.exit_code == 0, result.stderr
    after = load_statement(db, MARCH)
    assert after.total.total_usd == 10
    assert [(row.reason, row.usd) for row in after.adjustments] == [("re-pricing", -1)]


def test_retag_after_the_close_is_an_adjustment_of_that_name(db):
    store_usage_events(db, [make_call(1, usd=10, tenant="a"), make_call(1, usd=4, tenant="b")])
    close_month(db, MARCH, "test", InvoiceOverrides())
    fields = {"reason": "A wrong label", "revision": 1, "rate_revision": 1, "previewed_at": datetime.now(UTC)}
    request = ConfirmRetagRequest(where={"tenant": "a"}, set={"tenant": "b", "account": "prod"}, **fields)
    list(retag_events(db, request, "test"))
    store_usage_events(db, [make_call(2, usd=1, tenant="b")])
    assert [(row.tenant, row.account, row.reason, row.usd) for row in load_statement(db, MARCH).adjustments] == [
        ("b", None, "late events", 1),
        ("a", "(none)", "retag", -10),
        ("b", "prod", "retag", 10),
    ]


def test_a_tenant_pays_only_for_the_providers_it_used(db):
    store_usage_events(
        db,
        [
            make_call(1, usd=10, tenant="a"),
            make_usage_event(ts=make_timestamp(1), tenant="b", provider="pinecone", reported_cost_usd=4),
        ],
    )
    run_reconciliation(db, build_sheet((1, 20)) + "2026-03-01,anthropic,claude,7\n")
    with pytest.raises(UserError, match="anthropic, openai, pinecone"):
        close_month(db, MARCH, "test", InvoiceOverrides(["31"]))
    preview = preview_month(db, MARCH, InvoiceOverrides())
    assert {row.tenant: row.total_usd for row in preview.tenants} == {"a": 20, "": 7, "b": 4}
    assert list_closed_months(db) == []


def test_a_month_that_has_not_ended_stays_open(db):
    with pytest.raises(UserError, match="has not ended"):
        close_month(db, DateRange.parse_month(f"{datetime.now(UTC):%Y-%m}"), "test", InvoiceOverrides())


def test_revenue_matches_tenants_case_insensitively(db):
    store_usage_events(db, [make_call(1, usd=10, tenant="acme")])
    [row] = close_month(db, MARCH, "test", InvoiceOverrides(), {"ACME": Decimal(25)}).tenants
    assert (row.tenant, row.margin_usd) == ("acme", 15)
    close_month(db, MARCH, "finance", InvoiceOverrides(), {"acme": Decimal("30.5"), "globex": Decimal(1)})
    assert [(change.actor, change.old, change.new) for change in list_closing_changes(db, 3)] == [
        ("finance", {"revenue": "$25.00"}, {"revenue": "$31.50"}),
        ("test", {}, {"revenue": "$25.00"}),
        ("test", {"status": "open"}, {"status": "closed", "total": "$10.00"}),
    ]


def test_calls_through_a_gateway_are_on_the_bill_of_the_provider_behind_it(cli, db, tmp_path):
    card = tmp_path / "card.toml"
    card.write_text('[[alias]]\nprovider = "gateway.example"\nto_provider = "openai"\n')
    store_usage_events(db, [make_call(2, usd=10, tenant="a", provider="gateway.example")])
    assert cli("rates", "apply", card, "--reason", "a gateway").exit_code == 0
    assert cli("rates", "reprice", "--unpriced", "--yes", "--reason", "a gateway").exit_code == 0
    assert run_reconciliation(db, build_sheet((2, 10))).gap_usd == 0
    assert db.query_rows("SELECT invoiced_usd, metered_usd FROM reconciliation_gaps") == [
        {"invoiced_usd": 10, "metered_usd": 10}
    ]
    closed = close_month(db, MARCH, "test", InvoiceOverrides())
    assert [(row.provider, row.total_usd) for row in closed.invoices] == [("openai", 10)]


def test_document_stored_by_an_earlier_release_is_loaded(db):
    amounts = {"metered_usd": "10", "unexplained_usd": "2.5", "credits_usd": "0", "tax_usd": "0", "total_usd": "12.5"}
    public_fields = {
        "month": "2026-03",
        "closed_at": "2026-04-02T08:00:00Z",
        "closed_by": "admin",
        "total": amounts,
        "tenants": [{"tenant": "a"} | amounts],
        "invoices": [{"provider": "openai", "account": "", "basis": "invoice"} | amounts],
        "notes": [],
    }
    snapshot = {
        "metered": [["a", "openai", "10", 1000001]],
        "daily": [["openai", "(none)", "2026-03-01", "10"]],
        "bills": [["openai", "", "2026-03-01", "11"]],
        "provisional": [["openai", "2026-03-01"]],
        "revision": 1,
    }
    document = public_fields | {"typed": {"invoice": ["12.50"], "credits": [], "tax": []}, "snapshot": snapshot}
    db.insert_rows("closed_months", [{"month": MARCH.start, "document": json.dumps(document), "actor": "admin"}])
    store_usage_events(db, [make_call(1, usd=10, tenant="a")])
    run_reconciliation(db, build_sheet((1, 12)))
    statement = close_month(db, MARCH, "test", InvoiceOverrides(["12.50"]))
    assert statement.model_dump(mode="json") == public_fields | {
        **{name: [public_fields[name][0] | {"metered_is_partial": False}] for name in ("tenants", "invoices")},
        "checklist": [],
        "reason": "",
        "digest": "",
        "adjustments": [],
    }


def test_a_route_that_starts_within_a_sealed_day_divides_its_calls_between_two_bills(cli, db, tmp_path):
    card = tmp_path / "card.toml"
    card.write_text('[[alias]]\nprovider = "gateway.example"\nto_provider = "openai"\nfrom = 2026-03-02T12:00:00Z\n')
    costs_by_hour = {11: 3, 12: 10}
    events = [
        make_usage_event(ts=datetime(2026, 3, 2, hour, tzinfo=UTC), provider="gateway.example", reported_cost_usd=usd)
        for hour, usd in costs_by_hour.items()
    ]
    store_usage_events(db, events)
    assert cli("rates", "apply", card, "--reason", "a gateway").exit_code == 0
    seal_rollups(db, "hourly", "model_hours", "tariff_hours", "tenant_days")

    assert run_reconciliation(db, build_sheet((2, 10))).metered_usd == 10
    invoices = preview_month(db, MARCH, InvoiceOverrides()).invoices
    assert [(row.provider, row.metered_usd) for row in invoices] == [("gateway.example", 3), ("openai", 10)]


def test_seals_and_late_events_keep_each_tenant_on_the_invoice_that_covers_its_days(db):
    def query_totals():
        statement = preview_month(db, MARCH, InvoiceOverrides())
        return {row.tenant: row.total_usd for row in statement.tenants}, [row.basis for row in statement.invoices]

    calls = [(1, 10, "a"), (2, 20, "b"), (3, 30, "a"), (4, 40, "b")]
    store_usage_events(db, [make_call(day, usd, tenant=tenant) for day, usd, tenant in calls])
    run_reconciliation(db, build_sheet((2, 70), (3, 80)))
    seal_rollups(db, "hourly", "model_hours", "tenant_days")
    assert query_totals() == ({"a": 80, "b": 120}, ["bill and metered"])

    store_usage_events(db, [make_call(3, 100, tenant="c")])
    assert query_totals() == ({"a": 40, "b": 60, "c": 100}, ["bill and metered"])


def test_a_statement_does_not_depend_on_the_date_format_of_the_server(db, monkeypatch):
    store_usage_events(db, [make_call(2, 100, tenant="a")])
    run_reconciliation(db, build_sheet((2, 100)))
    monkeypatch.setattr(inputs, "_SPEND_SQL", f"{inputs._SPEND_SQL} SETTINGS output_format_arrow_date_as_uint16 = 1")
    assert preview_month(db, MARCH, InvoiceOverrides()).total.total_usd == 100


def test_a_statement_fails_instead_of_omitting_spend_that_has_no_biller(db):
    store_usage_events(db, [make_call(2, 100, tenant="a")])
    seal_rollups(db, "model_hours")
    db.insert_select(
        "INSERT INTO usage_raw SELECT * REPLACE (generateUUIDv4() AS event_id, 'new' AS account) FROM usage_raw"
    )
    with pytest.raises(Unavailable, match="a write is unfinished"):
        preview_month(db, MARCH, InvoiceOverrides())
