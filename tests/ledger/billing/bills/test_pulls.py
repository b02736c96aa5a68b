import json
import threading
from datetime import date
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from tests.ledger.billing.sample_bills import to_unix_seconds
from tokenbook_ledger.billing.bills.formats.registry import LAYOUTS
from tokenbook_ledger.billing.bills.history import list_bill_history
from tokenbook_ledger.billing.bills.pulls.admin_api import AdminApi
from tokenbook_ledger.billing.bills.pulls.importer import pull_bill
from tokenbook_ledger.billing.bills.store import list_stored_bills
from tokenbook_ledger.billing.reconciliation.report import reconcile_stored
from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_ledger.periods import DateFilter
from tokenbook_stream.tasks import bill_pulls

KEY = "dummy-admin-key"
MARCH = ("--from", "2026-03-01", "--to", "2026-03-04")
DAYS = {day: f"2026-03-0{day}T00:00:00Z" for day in (1, 2)}
CLAUDE = {"model": "claude-haiku-4-5", "token_type": "output_tokens", "cost_type": "tokens"}
COUNTS = {"uncached_input_tokens": 0, "output_tokens": 50}


def build_openai_buckets(*results):
    return [
        {"start_time": to_unix_seconds(day), "end_time": to_unix_seconds(day + 1), "results": results} for day in DAYS
    ]


REPORTS = {
    "/organization/costs": build_openai_buckets(
        {"amount": {"value": 0.1, "currency": "usd"}, "line_item": "gpt-4o, output"}
    ),
    "/organization/usage/completions": build_openai_buckets(
        {"model": "gpt-4o", "num_model_requests": 1, "input_tokens": 0, "output_tokens": 50}
    ),
    "/organization/usage/embeddings": build_openai_buckets(),
    "/v1/organizations/analytics/cost": [
        {"starting_at": day, "group": CLAUDE, "cost": {"amount": "123.45", "currency": "USD"}} for day in DAYS.values()
    ],
    "/v1/organizations/analytics/usage": [
        {"starting_at": day, "group": CLAUDE, "usage": COUNTS} for day in DAYS.values()
    ],
    "/v1/organizations/cost_report": [
        {"starting_at": day, "results": [CLAUDE | {"amount": "200"}]} for day in DAYS.values()
    ],
    "/v1/organizations/usage_report/messages": [
        {"starting_at": day, "results": [CLAUDE | COUNTS]} for day in DAYS.values()
    ],
}


class AdminApiHandler(BaseHTTPRequestHandler):
    """Returns one row per page. `server.faults` has the statuses of the next responses, with None for success."""

    def do_GET(self):
        url = urlsplit(self.path)
        page, rows = int(parse_qs(url.query).get("page", ["0"])[0]), REPORTS[url.path]
        self.server.request_paths.append(self.path)
        is_authorized = self.headers["x-api-key"] == KEY or self.headers["authorization"] == f"Bearer {KEY}"
        status = (self.server.faults and self.server.faults.pop(0)) or (200 if is_authorized else 401)
        payload = {"data": rows[page : page + 1], "has_more": page + 1 < len(rows), "next_page": str(page + 1)}
        body = json.dumps(
            payload | self.server.extra_fields if status == 200 else {"error": f"Bad key: {KEY}"}
        ).encode()
        self.send_response(status)
        self.send_header("retry-after", "0")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def admin_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), AdminApiHandler) as server:
        server.faults, server.request_paths, server.extra_fields = [], [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for provider in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{provider}_ADMIN_KEY", KEY)
            monkeypatch.setenv(f"TOKENBOOK_{provider}_ADMIN_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("provider", "faults", "total"),
    [
        ("openai", [429, None, 503], "0.2"),
        ("anthropic", [], "2.469"),
        ("anthropic", [None, 410], "2.469"),
        ("anthropic", [400], "4"),
    ],
)
def test_pulls_page_retry_and_convert_units(cli, db, admin_server, provider, faults, total):
    admin_server.faults = list(faults)
    result = cli("bills", "pull", provider, *MARCH)
    assert result.exit_code == 0, result.stderr
    report = reconcile_stored(db)
    assert (report.invoiced_usd, report.invoiced_tokens, report.end) == (Decimal(total), 100, date(2026, 3, 4))


def test_days_after_data_refreshed_at_are_provisional(cli, db, admin_server):
    admin_server.extra_fields = {"data_refreshed_at": "2026-03-04T05:00:00Z"}
    cli("bills", "pull", "anthropic", *MARCH)
    assert reconcile_stored(db).provisional_days == [date(2026, 3, 3)]


@pytest.mark.parametrize("faults", [[None, None, 401], [500] * 5])
def test_a_failure_stores_nothing_and_shows_no_key(cli, db, admin_server, faults):
    admin_server.faults = list(faults)
    result = cli("bills", "pull", "openai", *MARCH)
    assert (result.exit_code, list_stored_bills(db)) == (2, [])
    assert str(faults[-1]) in result.stderr
    assert KEY not in result.stderr


def test_task_continues_after_a_failure_and_waits_between_pulls(db, admin_server, monkeypatch, caplog):
    admin_server.faults = [401]
    for task in bill_pulls.build_bill_pull_tasks(db):
        task.run()
        request_count = len(admin_server.request_paths)
        task.run()
        assert len(admin_server.request_paths) == request_count
    assert {bill.provider for bill in list_stored_bills(db)} == {"anthropic"}
    assert "401" in caplog.text
    assert KEY not in caplog.text
    monkeypatch.delenv("OPENAI_ADMIN_KEY")
    monkeypatch.delenv("ANTHROPIC_ADMIN_KEY")
    assert bill_pulls.build_bill_pull_tasks(db) == []


@pytest.mark.parametrize("key", [f"{KEY}\nx", f"{KEY}\udcff"], ids=["newline", "not UTF-8"])
def test_invalid_key_is_rejected_and_not_shown(db, admin_server, monkeypatch, key):
    monkeypatch.setenv("OPENAI_ADMIN_KEY", key)
    with pytest.raises(UserError, match="OPENAI_ADMIN_KEY must contain only printable ASCII") as raised:
        pull_bill(db, "openai", "test", DateFilter())
    assert KEY not in str(raised.value)
    assert admin_server.request_paths == []


def test_retries_use_retry_after_or_backoff_and_drop_the_client_exception(monkeypatch):
    retry_after_values, delays = ["0.25", "Wed, 01 Jan 2025 00:00:00 GMT", "3600"], []

    def handle_request(request):
        if retry_after_values:
            return httpx2.Response(429, headers={"retry-after": retry_after_values.pop(0)})
        raise httpx2.LocalProtocolError(f"Illegal header value {KEY}")

    monkeypatch.setattr("time.sleep", delays.append)
    http = httpx2.Client(base_url="http://127.0.0.1", transport=httpx2.MockTransport(handle_request))
    with pytest.raises(Unavailable, match=r"failed 5 times on /costs, last with LocalProtocolError\.$") as raised:
        AdminApi("openai", http).fetch_report(LAYOUTS[0], "/costs", {})
    assert delays == [0.25, 0, 60, 4]
    assert (raised.value.__cause__, raised.value.__context__) == (None, None)


def test_a_pull_stores_only_the_days_that_differ_from_the_last_pull(db, admin_server):
    for end_day in (3, 3, 4):
        pull_bill(db, "openai", "test", DateFilter(date(2026, 3, 1), date(2026, 3, end_day)))
    days = [(operation.first_day.day, operation.last_day.day) for operation in list_bill_history(db, 10)]
    assert days == [(3, 3), (1, 2)]
