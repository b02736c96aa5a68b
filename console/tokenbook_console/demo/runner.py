"""Sends the demo's traffic through a running stack, and prints the results."""

import threading
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import tokenbook
from tokenbook_console.demo import agents, gateway_call, leak, traffic
from tokenbook_console.demo.billing import LedgerEntry
from tokenbook_console.demo.comparison import GROUP_BY, SERVICE, ComparisonRow, compare_with_bill
from tokenbook_console.demo.provider import FakeProvider
from tokenbook_console.local.stack import LocalStack
from tokenbook_console.terminal.output import format_dollars, print_line, print_table
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.progress import load_freshness

ANSWER_COUNT = 60
_COLUMNS = ["calls", "Tokenbook", "provider", "match", "missing", "partial", "our estimate", "unreported"]
_format_exact_cost = partial(format_dollars, places=8)


def run_scenarios(stack: LocalStack, directory: Path, stop: threading.Event) -> bool:
    """Return whether the ledger matches the provider's bill and reconciliation detects the injected leak."""
    db = stack.services.db
    addresses = stack.addresses
    tokenbook.init(service=SERVICE, kafka=addresses.kafka, topic=addresses.topic, journal=directory / "journal")
    with FakeProvider() as provider:
        traffic.send_traffic(provider.url, answer_count=ANSWER_COUNT, seed=1)
        agents.send_agent_runs(provider.url)
        gateway_call.send_gateway_call(stack, provider.url, directory, stop)
        bill = provider.ledger
        stack.wait(stop, lambda: tokenbook.flush(1))
        wait_until_stored(stack, stop)
        if stop.is_set():
            return False
        leak_detected = leak.run_leak_scenario(db, provider)
    print_line()
    return _print_comparison(db, bill) and leak_detected


def wait_until_stored(stack: LocalStack, stop: threading.Event) -> None:
    """Block until every record that is now in Kafka is stored, or `stop` is set."""
    sent_at = datetime.now(UTC)

    def is_stored() -> bool:
        data_through = load_freshness(stack.services.db).data_through
        return data_through is not None and data_through >= sent_at

    stack.wait(stop, is_stored)


def _print_comparison(db: Database, bill: list[LedgerEntry]) -> bool:
    """Return whether every row matches."""
    rows_by_key, total = compare_with_bill(db, bill)
    rows = [[*key, *_format_cells(row)] for key, row in rows_by_key.items()]
    print_table([*GROUP_BY, *_COLUMNS], rows, _COLUMNS, ["total", "", "", *_format_cells(total)])
    print_line()
    all_match = all(row.matches for row in rows_by_key.values())
    verdict = "They match exactly, on every line." if all_match else "THEY DO NOT MATCH."
    metered, reported = _format_exact_cost(total.metered_usd), _format_exact_cost(total.reported_usd)
    print_line(f"Tokenbook metered {metered} in {total.calls} attempts, errors and retries included.")
    print_line(f"The provider billed {reported} for the usage it reported. {verdict}")
    print_line(
        f"Cancelled streams left {total.missing_usage_calls} calls with missing usage"
        f" and {total.partial_usage_calls} with partial usage."
        f" The provider billed {format_dollars(total.unreported_usd)} more for them without reporting it;"
        f" our estimate, ~{format_dollars(total.estimated_usd)}, is kept apart."
    )
    feature, call_count = gateway_call.LABELS["feature"], rows_by_key[*gateway_call.LABELS.values()].calls
    print_line(f"{feature} is a plain HTTP request through `tokenbook gateway`. It counts as {call_count} call.")
    for row in query_usage(db, UsageQuery(["category"], {"service": [SERVICE]})).rows:
        if row["category"] != "model":
            print_line(f"Not on the provider's bill: {format_dollars(row.billed_cost_usd)} of {row['category']}.")
    return all_match


def _format_cells(row: ComparisonRow) -> list[object]:
    costs = [_format_exact_cost(row.metered_usd), _format_exact_cost(row.reported_usd), "yes" if row.matches else "NO"]
    estimated = f"~{format_dollars(row.estimated_usd)}" if row.estimated_usd else ""
    unreported = format_dollars(row.unreported_usd) if row.unreported_usd else ""
    return [row.calls, *costs, row.missing_usage_calls or "", row.partial_usage_calls or "", estimated, unreported]
