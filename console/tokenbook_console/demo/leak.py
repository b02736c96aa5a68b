"""A simulated leak: an unmetered indexing job, detected by reconciling the fake provider's bill."""

import csv
import io
import json
from collections.abc import Sequence
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tokenbook_console.demo.billing import RATES, LedgerEntry
from tokenbook_console.demo.provider import FakeProvider
from tokenbook_console.terminal.output import format_dollars, print_line, print_table
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.lines import ZERO
from tokenbook_ledger.billing.bills.operations import OperationRequest
from tokenbook_ledger.billing.reconciliation.report import reconcile_files
from tokenbook_ledger.billing.reconciliation.results import Cause
from tokenbook_ledger.periods import DAY, to_utc_midnight
from tokenbook_ledger.storage.database import Database

_MODEL = "text-embedding-3-small"
_JOB_NAME = "nightly-index"
_REQUEST_COUNT = 8
_PAGES = ("A page of the help centre, to be indexed again tonight. " * 500,) * 32
_LINE_ITEM_KINDS = ("input", "cached input", "cache writes", "cache writes", "output")
_CSV_HEADER = "start_time,end_time,amount_value,amount_currency,quantity,quantity_unit,line_item,api_key_id"


def run_leak_scenario(db: Database, provider: FakeProvider) -> bool:
    """Return whether the reconciliation reports the leak's exact cost. The metered traffic must already be stored."""
    _run_unmetered_indexing(provider.url)
    entries = [entry for entry in provider.ledger if entry.provider == "openai"]
    expected_usd = sum((entry.cost_usd for entry in entries if entry.feature == _JOB_NAME), ZERO)
    report = reconcile_files(
        db, [Upload("openai_cost.csv", io.BytesIO(_build_cost_export(entries)))], OperationRequest("demo")
    )
    leaks = [finding for finding in report.causes if finding.cause == Cause.UNMETERED]
    reported_usd = sum((leak.usd or ZERO for leak in leaks), ZERO)

    print_line(
        f"The fake OpenAI bill is {format_dollars(report.invoiced_usd)}, and Tokenbook metered"
        f" {format_dollars(report.metered_usd)} ({report.coverage:.1%}). `tokenbook reconcile` says why:"
    )
    print_line()
    rows = [[format_dollars(finding.usd), finding.cause.replace("_", " "), finding.model] for finding in report.causes]
    print_table(["gap", "cause", "model"], rows, ["gap"], [format_dollars(report.gap_usd), "", ""])
    print_line()
    for leak in leaks:
        print_line(f"{leak.model}: {leak.detail}")
    is_exact = reported_usd == expected_usd
    outcome = (
        "Found, to the last digit." if is_exact else f"NOT FOUND: the report says {format_dollars(reported_usd, 6)}."
    )
    cost = format_dollars(expected_usd, 6)
    print_line(f"The demo planted that leak: an indexing job without a tap, which cost {cost}. {outcome}")
    return is_exact


def _run_unmetered_indexing(url: str) -> None:
    body = json.dumps({"model": _MODEL, "input": _PAGES}).encode()
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        for _ in range(_REQUEST_COUNT):
            connection.putrequest("POST", "/v1/embeddings")  # the tap would meter `connection.request`
            connection.putheader("content-length", str(len(body)))
            connection.putheader("x-demo-feature", _JOB_NAME)
            connection.endheaders(body)
            connection.getresponse().read()


def _build_cost_export(entries: Sequence[LedgerEntry]) -> bytes:
    """Build a CSV in the format of OpenAI's dashboard, grouped by line item and API key."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_CSV_HEADER.split(","))
    for entry in entries:
        day = entry.time.date()
        bucket_bounds = [int(to_utc_midnight(bound).timestamp()) for bound in (day, day + DAY)]
        key = f"key_{_JOB_NAME if entry.feature == _JOB_NAME else 'rag-app'}"
        for index, kind in enumerate(_LINE_ITEM_KINDS):
            if tokens := entry.tokens[index]:
                cost = tokens * Decimal(RATES["openai", entry.model][index]) / 1_000_000
                writer.writerow([*bucket_bounds, f"{cost:f}", "usd", tokens, "tokens", f"{entry.model}, {kind}", key])
    return output.getvalue().encode()
